"""A component, as the metadata describes it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.contract.documents import digest_of
from pipeline.contract.files import assert_plain_name
from pipeline.contract.formats import FORMATS
from pipeline.contract.tensors import TensorSpec, read_outputs

#: Where an assertion fails in a graph that gives no floats, its first output of integers holds this in place of NaN.
FAILED_INTEGER = -(2**31)
_HIDDEN = "a text with the digest "


@dataclass(frozen=True)
class ComponentSpec:
    name: str
    onnx: str
    engine: str
    precision: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    #: The file of reference samples. Like the fields below, absent where another exporter wrote the graph.
    samples: str | None = None
    weights_digest: str | None = None
    #: How Python calls it: templates of its `arguments` and `result`, and its outputs' `dtypes` in the fp32 model.
    call: Mapping[str, Any] | None = None
    #: Its format, if it is quantized.
    quantization: str | None = None
    #: Whether each block of a product's input is rounded to INT8, though its format is for weights alone.
    rounds_inputs: bool | None = None
    #: The paths of the submodules that compute in fp32, whatever its precision.
    wide: tuple[str, ...] | None = None
    #: For each input that indexes a table, the least and the greatest index that PyTorch takes.
    index_ranges: Mapping[str, tuple[int, int]] | None = None
    #: The model's own checks of its inputs' values, in words. Where one fails, the graph gives NaN.
    assertions: tuple[str, ...] | None = None
    #: If its KV cache is written in place: the axis of the new tokens, and any other that is 1 in a step of generation.
    token_axes: tuple[str, ...] | None = None

    @property
    def rounds_activations(self) -> bool:
        return bool(self.rounds_inputs) or (
            self.quantization in FORMATS and FORMATS[self.quantization].rounds_activations
        )

    def unrounded(self) -> ComponentSpec:
        """The same component, as exact as it is where no activation is quantized."""
        return replace(self, quantization=None, rounds_inputs=None)

    def in_fp32(self) -> ComponentSpec:
        """The same component, had it been exported in fp32 and not quantized."""
        inputs, outputs = (
            tuple(replace(tensor, dtype="float32") if "float" in tensor.dtype else tensor for tensor in tensors)
            for tensors in (self.inputs, self.outputs)
        )
        return replace(self.unrounded(), precision="fp32", inputs=inputs, outputs=outputs, wide=None)

    def published(self) -> ComponentSpec:
        """The component as its metadata has it, with no text that the sample gave as an argument."""
        if self.call is None or "arguments" not in self.call:
            return self
        return replace(self, call={**self.call, "arguments": with_texts_hidden(self.call["arguments"])})

    def to_json(self) -> dict[str, object]:
        fields = {key: value for key, value in vars(self).items() if key != "name" and value is not None}
        return fields | {side: [tensor.to_json() for tensor in fields[side]] for side in ("inputs", "outputs")}

    @classmethod
    def from_json(cls, name: str, data: Mapping[str, Any]) -> ComponentSpec:
        samples = data.get("samples")
        index_ranges = {key: (int(ends[0]), int(ends[1])) for key, ends in data.get("index_ranges", {}).items()}
        return cls(
            name=assert_plain_name(name),
            onnx=assert_plain_name(data["onnx"]),
            engine=assert_plain_name(data["engine"]),
            precision=data["precision"],
            inputs=tuple(map(TensorSpec.from_json, data["inputs"])),
            outputs=read_outputs(data["outputs"]),
            samples=None if samples is None else assert_plain_name(samples),
            weights_digest=data.get("weights_digest"),
            call=data.get("call"),
            quantization=data.get("quantization"),
            rounds_inputs=bool(data.get("rounds_inputs")) or None,
            wide=tuple(data.get("wide", ())) or None,
            index_ranges=index_ranges or None,
            assertions=tuple(map(str, data.get("assertions", ()))) or None,
            token_axes=tuple(map(str, data.get("token_axes", ()))) or None,
        )


def with_texts_hidden(template: Any) -> Any:
    """A template of arguments with a digest for each constant text. A call is compared with it, and never needs it."""
    if isinstance(template, list | tuple):
        return [with_texts_hidden(item) for item in template]
    if not isinstance(template, dict):
        return template
    text = template.get("constant")
    if isinstance(text, str) and not text.startswith(_HIDDEN):
        return {"constant": _HIDDEN + digest_of(text)[:16]}
    return {key: with_texts_hidden(value) for key, value in template.items()}


@contextlib.contextmanager
def well_formed(part: str) -> Iterator[None]:
    """Turn what indexing into JSON of the wrong form raises into a `ValueError`."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{part} lacks the key {error}") from error
    except (AttributeError, IndexError, TypeError) as error:
        raise ValueError(f"{part} is malformed ({error})") from error
