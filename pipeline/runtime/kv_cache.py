"""The KV cache of one generation. It lies where its engine runs, has one of a few sizes, and is written in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from pipeline.backends import arrays
from pipeline.backends.arrays import Array, Shaped, Tensor
from pipeline.backends.host_cache import token_axis
from pipeline.contract.kv_cache import CROSS, LOGITS_AT, NEW, PAST, PAST_LENGTH, PAST_MASK, TOKEN_INPUTS
from pipeline.contract.tensors import Shape
from pipeline.errors import InputError
from pipeline.runtime import values
from pipeline.runtime.component import LoadedComponent

if TYPE_CHECKING:
    import torch

#: The sizes are this and its doubles. Each costs one copy of the cache, and one capture of a CUDA graph.
_LEAST_SLOTS = 128


@dataclass(frozen=True)
class _Piece:
    """As many rows as the engine takes at once."""

    tensors: dict[str, Shaped]
    #: For a tensor that grows: memory for its greatest size, in which it lies at every size.
    reserved: dict[str, Shaped] = field(default_factory=dict)


class KvCache:
    """One thread at a time may use it. Any number of them may share a component.

    Args:
        component: One with `token_axes`.
        mask: Of the tokens so far, as `[rows, tokens]`. At the start it has no columns.
        contents: By the names of the inputs: the keys and values of those tokens, if there are any, and those of a
            cross-attention.

    Attributes:
        mask: Of the tokens that it holds.

    Raises:
        InputError: The bundle is closed, or the contents do not fit the component.
    """

    def __init__(self, component: LoadedComponent, mask: Array, contents: Mapping[str, Tensor]) -> None:
        metadata = component._metadata
        assert component._spec.token_axes and metadata.wiring.in_place
        self.component = component
        self.mask = mask.copy()
        self._spec = component._spec
        self._runner = component._open_cache_runner()
        self._layout = metadata.wiring.in_place
        self._most_tokens = metadata.axes[component._spec.token_axes[0]].max
        self._batch_sizes = metadata.batch_sizes if metadata.any_batch else None
        self._growing = [tensor.name for tensor in self._spec.inputs if tensor.name.startswith((PAST, PAST_MASK))]
        #: Whether a call that failed may have left something in the free slots.
        self._is_soiled = False
        held = {**self._no_tokens(len(mask)), **self._as_inputs(contents), PAST_MASK: mask}
        self._groups = self._groups_of(len(mask))
        self._pieces: list[_Piece] = []
        for rows in self._groups:
            piece = {name: array[rows] for name, array in held.items()}
            self._check({name: array.shape for name, array in piece.items()})
            self._pieces.append(_Piece({name: self._runner.place(array) for name, array in piece.items()}))

    @property
    def length(self) -> int:
        return self.mask.shape[1]

    def tokens_in(self, name: str) -> int:
        """How many tokens it holds for an input. Those of a cross-attention are the encoder's."""
        return self._pieces[0].tensors[name].shape[2] if name.startswith(CROSS) else self.length

    def extend(self, inputs: Mapping[str, Array], logits_at: Array) -> Array:
        """Take in new tokens. If this raises, the cache is as it was.

        Args:
            inputs: The component's inputs that the cache does not supply, with a row for each of its own.
            logits_at: The places among the new tokens whose logits are wanted.

        Returns:
            The logits in fp32, as `[rows, places, vocabulary]`.

        Raises:
            InputError: As for a component's `run`. Or the tokens would be more than the bundle has room for.
            StageError: The engine failed.
        """
        self.component._open_engine()
        floats = {name: array for name, array in inputs.items() if array.dtype.kind == "f"}
        inputs = {**inputs, **self._as_inputs(floats)}
        self._assert_fit(inputs)
        self._undo_failure()
        self._is_soiled = True
        logits = []
        for index, rows in enumerate(self._groups):
            logits.append(self._extend_piece(index, {name: array[rows] for name, array in inputs.items()}, logits_at))
        self._is_soiled = False
        self.mask = np.concatenate([self.mask, inputs["attention_mask"]], 1)
        joined = logits[0] if len(logits) == 1 else np.concatenate(logits)
        return arrays.cast(joined[: len(self.mask)], "float32")

    def select_rows(self, parents: Sequence[int]) -> None:
        """Make each row a copy of an old one, as beams need it. Their number may change."""
        if list(parents) == list(range(len(self.mask))):
            return
        self._undo_failure()
        mask = self.mask[list(parents)]
        groups = self._groups_of(len(parents))
        pieces = []
        for rows in groups:
            piece = {}
            for name, old in self._pieces[0].tensors.items():
                piece[name] = self._runner.zeros((len(rows), *old.shape[1:]), arrays.dtype_name(old))
                for place, row in enumerate(rows):
                    index, source_row = divmod(parents[row] % len(self.mask), len(self._groups[0]))
                    self._runner.copy_row(piece[name], place, self._pieces[index].tensors[name], source_row)
            pieces.append(_Piece(piece))
        self.mask = mask
        self._groups = groups
        self._pieces = pieces

    def read(self, name: str) -> torch.Tensor:
        """For a caller with torch: a copy on the host of what it holds for an input, without the free slots."""
        parts = [self._runner.fetch(piece.tensors[name]) for piece in self._pieces]
        if not name.startswith(CROSS):
            parts = [part[:, :, : self.length] for part in parts]
        return arrays.to_tensor(np.concatenate(parts)[: len(self.mask)])

    def _undo_failure(self) -> None:
        """Drop what a failed call wrote. It may also have grown some pieces and not the others."""
        if self._is_soiled:
            for piece in self._pieces:
                self._lay_out(piece, self.length, self.length)
            self._is_soiled = False

    def _extend_piece(self, index: int, inputs: Mapping[str, Array], logits_at: Array) -> Array:
        count = inputs["input_ids"].shape[1]
        chunk = self._layout.chunk or count
        if count <= chunk:
            return self._step(index, inputs, self.length, logits_at)
        parts = []
        for start in range(0, count, chunk):
            tokens = {name: inputs[name][:, start : start + chunk] for name in TOKEN_INPUTS if name in inputs}
            places = logits_at[logits_at // chunk == start // chunk] - start
            parts.append(self._step(index, {**inputs, **tokens}, self.length + start, places))
        # The chunks have given their logits in their own order.
        order = np.argsort(logits_at // chunk, kind="stable")
        return np.concatenate(parts, 1)[:, np.argsort(order)]

    def _step(self, index: int, inputs: Mapping[str, Array], length: int, logits_at: Array) -> Array:
        """One call of the engine, on a piece that holds `length` tokens."""
        rows, count = inputs["input_ids"].shape
        piece = self._pieces[index]
        self._resize(piece, self._slots_for(length, count), length)
        feed = {name: np.ascontiguousarray(array) for name, array in inputs.items()}
        if PAST_LENGTH in self.component._tensors:
            feed[PAST_LENGTH] = np.full(rows, length, np.int64)
        if LOGITS_AT in self.component._tensors:
            # An engine gives the logits of one token at least.
            feed[LOGITS_AT] = np.tile(logits_at if len(logits_at) else np.array([count - 1], np.int64), (rows, 1))
        self._check({name: tensor.shape for name, tensor in {**feed, **piece.tensors}.items()})
        continued = {NEW + name.removeprefix(PAST): name for name in self._growing if name != PAST_MASK}
        with self._runner.step(feed, piece.tensors, continued.keys()) as (outputs, new):
            self._resize(piece, self._slots_for(length + count, 1), length)
            # Their place moves with each token, so no CUDA graph holds these copies.
            for output, name in continued.items():
                self._runner.copy_tokens(piece.tensors[name], new[output], length, count)
        self._runner.copy_tokens(piece.tensors[PAST_MASK], self._runner.place(feed["attention_mask"]), length, count)
        values.check_outputs(self._spec, self.component._checks.watched, feed, outputs)
        return outputs["logits"][:, : len(logits_at)] if LOGITS_AT in feed else outputs["logits"][:, logits_at]

    def _slots_for(self, length: int, coming: int) -> int:
        """The size of a cache of `length` tokens. With the coming ones, its slots must be within the engine's range."""
        if not length or self._layout.free_slots == "none":
            return length
        return max(length, min(max(_LEAST_SLOTS, 1 << (length - 1).bit_length()), self._most_tokens - coming))

    def _resize(self, piece: _Piece, slots: int, length: int) -> None:
        if piece.tensors[PAST_MASK].shape[1] != slots:
            self._lay_out(piece, slots, length)

    def _lay_out(self, piece: _Piece, slots: int, length: int) -> None:
        """Keep the first `length` tokens. Free slots hold zeros: a mask does not hide NaN."""
        for name in self._growing:
            shape = piece.tensors[name].shape
            dtype = arrays.dtype_name(piece.tensors[name])
            greatest = _with_tokens(shape, self._most_tokens)
            if name not in piece.reserved:
                piece.reserved[name] = self._runner.zeros(greatest, dtype)
            # The tokens step aside, one tensor at a time. So an interruption at any point loses none of them.
            self._move(piece, name, self._runner.zeros(greatest, dtype), length)
            self._move(piece, name, self._runner.zeros(_with_tokens(shape, slots), dtype, piece.reserved[name]), length)

    def _move(self, piece: _Piece, name: str, target: Shaped, length: int) -> None:
        self._runner.copy_tokens(target, piece.tensors[name], 0, length)
        piece.tensors[name] = target

    def _as_inputs(self, contents: Mapping[str, Tensor]) -> dict[str, Array]:
        cast = {}
        for name, array in contents.items():
            if name not in self.component._tensors or len(array) != len(self.mask):
                raise InputError(
                    f"{self._spec.name} takes no '{name}' of {len(array)} rows beside {len(self.mask)} rows of tokens.",
                    "Pass this model's cache of these same rows.",
                )
            place = f"{self._spec.name}: the input '{name}'"
            cast[name] = values.cast_floats(arrays.to_numpy(array), self.component._tensors[name].dtype, place)
        return cast

    def _no_tokens(self, rows: int) -> dict[str, Array]:
        empty = {}
        for tensor in self._spec.inputs:
            if tensor.name.startswith(PAST):
                _, heads, _, width = tensor.shape
                empty[tensor.name] = np.zeros((rows, int(heads), 0, int(width)), arrays.numpy_dtype(tensor.dtype))
        return empty

    def _groups_of(self, count: int) -> list[list[int]]:
        """The rows of each piece. A piece that is too short for the engine is filled up with its last row."""
        if self._batch_sizes is None or not count:
            return [list(range(count))]
        groups = []
        for start in range(0, count, self._batch_sizes[-1]):
            rows = list(range(start, min(start + self._batch_sizes[-1], count)))
            groups.append(rows + rows[-1:] * (self._batch_sizes[0] - len(rows)))
        return groups

    def _assert_fit(self, inputs: Mapping[str, Array]) -> None:
        """Before the first chunk, and with the number of tokens in place of the number of slots."""
        tensors = self.component._tensors
        takes = [name for name in tensors if name not in (*self._pieces[0].tensors, PAST_LENGTH, LOGITS_AT)]
        if inputs.keys() != set(takes):
            raise InputError(f"{self._spec.name} takes {', '.join(takes)}, but was given {', '.join(inputs)}.")
        rows = len(self._groups[0])
        shapes: dict[str, Shape] = {PAST_MASK: (rows, self.length)}
        for name, array in inputs.items():
            self.component._rules.check_dtype(tensors[name], arrays.dtype_name(array))
            if len(array) != len(self.mask):
                raise InputError(
                    f"{self._spec.name}: '{name}' has {len(array)} rows, but the cache has {len(self.mask)}.",
                    "Pass the cache of these same rows.",
                )
            shapes[name] = (rows, *array.shape[1:])
        self._check(shapes)
        is_divided = len(self._groups) > 1
        if is_divided and self._layout.ties_rows and "position_ids" in inputs and np.ptp(inputs["position_ids"].max(1)):
            raise InputError(
                f"{self._spec.name} takes {rows} of these {len(self.mask)} rows at once, but they differ in length, "
                "and the longest chooses the rotary frequencies of all.",
                f"Build with --batch-size {len(self.mask)}, or give fewer rows.",
            )
        ranges = self.component._checks.index_ranges
        values.check_indices(self._spec.name, {name: ranges[name] for name in inputs if name in ranges}, inputs)

    def _check(self, shapes: Mapping[str, Shape]) -> None:
        self.component._rules.check_shapes(tuple([shapes.get(name) for name in self.component._tensors]))


def _with_tokens(shape: Shape, tokens: int) -> Shape:
    axis = token_axis(shape)
    return (*shape[:axis], tokens, *shape[axis + 1 :])
