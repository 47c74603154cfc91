"""Refusing a dtype or a shape that an engine or a program was not proven for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pipeline.contract.metadata import BATCH
from pipeline.contract.profiles import AxisRange, out_of_proportion, overfull
from pipeline.contract.tensors import Shape, TensorSpec, format_shape
from pipeline.errors import InputError

#: So many sets of shapes are remembered as sound.
_REMEMBERED = 1024


class InputRules:
    """The dtypes and shapes that some inputs may have together.

    Args:
        tensors: The inputs.
        ranges: Those of their axes.
        batch: The usual batch size.
        component: Whose inputs they are. Without one, they are the whole model's.
    """

    def __init__(
        self, tensors: Sequence[TensorSpec], ranges: Mapping[str, AxisRange], batch: int, component: str | None = None
    ) -> None:
        self._tensors = tensors
        self._ranges = ranges
        self._batch = batch
        self._prefix = f"{component}: " if component else ""
        self._taker = "the engine" if component else "the model"
        self._sound: dict[tuple[Shape | None, ...], Mapping[str, int]] = {}

    def check_dtype(self, tensor: TensorSpec, dtype: str) -> None:
        if dtype != tensor.dtype:
            raise InputError(
                f"{self._prefix}the input '{tensor.name}' has dtype {dtype}, but {self._taker} takes {tensor.dtype}.",
                "Cast it first.",
            )

    def check_shapes(self, shapes: tuple[Shape | None, ...]) -> Mapping[str, int]:
        """Return the size of each axis. `shapes` has one entry for each input, which is `None` if it is left out."""
        sizes = self._sound.get(shapes)
        if sizes is None:
            sizes = self._sizes_of(shapes)
            if len(self._sound) >= _REMEMBERED:
                self._sound.clear()
            self._sound[shapes] = sizes
        return sizes

    def _sizes_of(self, shapes: Sequence[Shape | None]) -> dict[str, int]:
        first_uses: dict[str, tuple[int, str]] = {}
        for tensor, shape in zip(self._tensors, shapes, strict=True):
            if shape is not None:
                self._check_shape(tensor, shape, first_uses)
        sizes = {axis: size for axis, (size, _) in first_uses.items()}
        if axis := overfull(self._ranges, sizes):
            after = str(self._ranges[axis].after)
            raise InputError(
                f"{self._prefix}{after} is {sizes[after]} and {axis} is {sizes[axis]}, but together they may be "
                f"{self._ranges[axis].max} at most.",
                f"Build with a higher axes.{axis}.max.",
            )
        if edges := out_of_proportion(self._ranges, sizes):
            short, long = edges
            raise InputError(
                f"{self._prefix}{long} is {sizes[long]} and {short} is {sizes[short]}, but one may be at most "
                f"{self._ranges[long].aspect_ratio} times the other.",
                f"Crop the photo, or build with its size as axes.{long}.opt and axes.{short}.opt.",
            )
        return sizes

    def _check_shape(self, tensor: TensorSpec, shape: Shape, first_uses: dict[str, tuple[int, str]]) -> None:
        """`first_uses` gathers each axis's first size in the call, and the tensor that had it."""

        def refusal(detail: str = "", remedy: str = "") -> InputError:
            both = f"has shape {format_shape(shape)}, but {self._taker} takes {format_shape(tensor.shape)}"
            return InputError(f"{self._prefix}the input '{tensor.name}' {both}{detail}.", remedy)

        if len(shape) != len(tensor.shape):
            raise refusal()
        for index, (size, wanted) in enumerate(zip(shape, tensor.shape, strict=True)):
            if isinstance(wanted, int):
                if size != wanted and index == 0 and wanted == self._batch:
                    detail = f": it was built for batch_size={self._batch}, not {size}"
                    raise refusal(detail, f"Build with --batch-size {size}.")
                if size != wanted:
                    raise refusal()
                continue
            if not self._ranges[wanted].holds(size):
                setting = "--batch-size" if wanted == BATCH else "range under `axes`"
                raise refusal(f": {wanted} is {size}, outside {self._ranges[wanted]}", f"Build with a wider {setting}.")
            first_size, first_tensor = first_uses.setdefault(wanted, (size, tensor.name))
            if first_size != size:
                raise refusal(f": {wanted} is {size} here, but {first_size} in '{first_tensor}'")
