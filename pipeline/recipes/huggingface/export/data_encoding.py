"""Users' texts, images and sounds as a transformers model's inputs, through its own processors."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from pipeline.contract.metadata import Metadata
from pipeline.data import Unfit, columns, tensors
from pipeline.data.layout import Layout, Row, fitting, layout_of, resized, stacked
from pipeline.data.table_columns import columns_of, table_of
from pipeline.errors import InputError
from pipeline.family.subject import Subject
from pipeline.recipes.huggingface.export.pictures.data_encoding import encoded
from pipeline.recipes.huggingface.export.samples import processor_in, sampler
from pipeline.recipes.huggingface.runtime.model_files import AUDIO, inputs_of
from pipeline.recipes.huggingface.runtime.pictures.layout import PICTURES, layout_in

_DECODER = "decoder_input_ids"
#: The most tokens of the model's own answer, for an example that has no target.
_ANSWER_TOKENS = 32
_TRANSCRIPTS = ("text", "transcription", "transcript", "sentence", "caption")


def encoder(
    whole: Subject, processor: Callable[[str], Any], *, has_cache: bool = True
) -> Callable[..., dict[str, object]]:
    """`Subject.encode`. It loads a processor only once an example needs it."""
    encode = _Encoder(whole.model, functools.cache(processor), has_cache)
    layout = functools.cache(lambda ranges: layout_of(whole, dict(ranges)))
    return lambda examples, ranges: encode(layout(tuple(ranges.items())), examples)


def carried_subject(folder: Path, metadata: Metadata, model: transformers.PreTrainedModel) -> Subject:
    """`bundle.model()` with the processors that its bundle carries."""
    takes = inputs_of(metadata) | {_DECODER}
    is_pair = "encoder" in metadata.components
    made_up, axes = sampler(model, [folder], is_pair, trust=False)

    def sample(batch_size: int, **sizes: int) -> dict[str, object]:
        return {name: value for name, value in made_up(batch_size, **sizes).items() if name in takes}

    # The folder lasts only for this call.
    if PICTURES in metadata.described_wiring:
        loaded = processor_in([folder], model, False, "AutoProcessor")
        encode = functools.partial(encoded, model, layout_in(metadata.described_wiring), lambda: loaded)
        return Subject(model, sample, axes, run=lambda inputs: model(**inputs, use_cache=False), encode=encode)
    kinds = {"input_ids": "AutoTokenizer", "pixel_values": "AutoImageProcessor"} | dict.fromkeys(
        AUDIO, "AutoFeatureExtractor"
    )
    needed = {kinds[name] for name in takes & kinds.keys()} | ({"AutoTokenizer"} if is_pair else set())
    processors = {auto: processor_in([folder], model, False, auto) for auto in needed}
    has_cache = metadata.wiring.kind == "cached"
    options = {"use_cache": False} if has_cache else {}
    whole = Subject(model, sample, axes, run=lambda inputs: model(**inputs, **options))
    return replace(whole, encode=encoder(whole, processors.get, has_cache=has_cache))


@dataclass(frozen=True)
class _Encoder:
    model: transformers.PreTrainedModel
    #: Loads a processor, by the name of its class in transformers. `None` if the model's folder has none.
    processor: Callable[[str], Any]
    #: Whether it can generate with a KV cache. A bundle that was built without one cannot.
    has_cache: bool
    _answers: dict[bytes, Tensor] = field(default_factory=dict)

    def __call__(self, layout: Layout, examples: Sequence[object]) -> dict[str, object]:
        rows = [self._row(example, layout) for example in examples]
        if _DECODER in layout.shapes:
            # No mask hides the decoder's padding, which would count as answers.
            count = min(len(row[_DECODER]) for row in rows)
            rows = [row | {_DECODER: row[_DECODER][:count]} for row in rows]
        return stacked(rows, layout, dict.fromkeys(("input_ids", _DECODER), self._pad))

    @functools.cached_property
    def _pad(self) -> int:
        config = self.model.config.get_text_config()
        pad = getattr(config, "pad_token_id", None)
        return pad if isinstance(pad, int) and 0 <= pad < getattr(config, "vocab_size", 0) else 0

    def _needed(self, auto: str) -> Any:
        if (processor := self.processor(auto)) is None:
            raise InputError(
                f"{auto} finds nothing to load beside the model, and the data needs it.",
                "Save it into the model's folder, or give a FILE.py:FUNCTION that gives the model's inputs.",
            )
        return processor

    def _row(self, example: object, layout: Layout) -> Row:
        takes = layout.shapes
        row = tensors.named(example, layout)
        if not columns.has_names(example) and any(_is_raw(name, tensor) for name, tensor in row.items()):
            row = {}
        if "pixel_values" in takes and "pixel_values" not in row:
            image = columns.image_of(example)
            row = _first(self._needed("AutoImageProcessor")(images=[image], return_tensors="pt")) | row
        if any(name in takes and name not in row for name in AUDIO):
            row = self._sound(example, layout) | row
        if "input_ids" in takes and "input_ids" not in row:
            row = self._tokens(example, layout) | row
        row = tensors.with_implied(row, layout)
        if _DECODER in takes and _DECODER not in row:
            row[_DECODER] = self._target(example, {name: row[name] for name in takes if name in row}, layout)
        return tensors.complete(row, layout)

    def _tokens(self, example: object, layout: Layout) -> Row:
        given = columns_of(example)
        shape = layout.row_shape("input_ids")
        sizes = layout.sizes(shape[-1])
        options = {"truncation": True, "max_length": sizes.max, "return_tensors": "pt"}
        if isinstance(chat := given.get("messages"), list):
            made = self._needed("AutoTokenizer").apply_chat_template(chat, return_dict=True, **options)
            return self._padded(_first(made), sizes.min)
        is_tower = "pixel_values" in layout.shapes
        generates = _DECODER in layout.shapes or self.model.can_generate()
        if is_tower and given.keys() == {"image", "label"} and not table_of(example).text:
            texts = [str(given["label"]).replace("_", " ")]
        else:
            texts = columns.texts_of(example, columns.TARGETS if generates else ())
        tokenizer = self._needed("AutoTokenizer")
        if len(shape) == 2:
            if not isinstance(choices := given.get("choices"), list):
                raise Unfit("it has no list named choices, which the model takes")
            return dict(tokenizer([texts[0]] * len(choices), choices, padding=True, **options))
        if generates and _DECODER not in layout.shapes:
            texts = ["\n".join(filter(None, [*texts, columns.target_of(example, columns.TARGETS)]))]
        row = _first(tokenizer(*texts, **options))
        if not len(row["input_ids"]):
            raise Unfit("its text has no tokens")
        # A tower with no mask may pool its last position, and is then trained on texts of its full length.
        return self._padded(row, sizes.max if is_tower and "attention_mask" not in row else sizes.min)

    def _padded(self, row: Row, length: int) -> Row:
        row, length = {"attention_mask": torch.ones_like(row["input_ids"])} | row, max(length, len(row["input_ids"]))
        return {name: resized(tensor, [length], self._pad * (name == "input_ids")) for name, tensor in row.items()}

    def _sound(self, example: object, layout: Layout) -> Row:
        extractor = self._needed("AutoFeatureExtractor")
        sound = columns.sound_of(example, extractor.sampling_rate)
        if sizes := layout.ranges.get("audio_len"):
            length = fitting(len(sound), sizes)
            sound = np.pad(sound[:length], (0, max(length - len(sound), 0)))
        return _first(extractor([sound], sampling_rate=extractor.sampling_rate, return_tensors="pt"))

    def _target(self, example: object, source: Row, layout: Layout) -> Tensor:
        """The decoder's tokens: the example's target, or else the model's own greedy answer."""
        names = (*columns.TARGETS, *(() if "input_ids" in source else _TRANSCRIPTS))
        settings = (getattr(self.model, "generation_config", None), self.model.config)
        starts = (
            getattr(config, key, None) for key in ("decoder_start_token_id", "bos_token_id") for config in settings
        )
        start = next((token for token in starts if isinstance(token, int)), self._pad)
        if target := columns.target_of(example, names):
            tokenizer = self._needed("AutoTokenizer")
            ids = tokenizer(text_target=target, verbose=False)["input_ids"]
            return torch.tensor(ids if ids[:1] == [start] else [start, *ids])[:-1]
        if not self.model.can_generate():
            raise Unfit("it has no column named target, which the model's decoder takes")
        key = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in source.values())).digest()
        if key not in self._answers:
            self._answers[key] = self._answer(source, layout)
        return self._answers[key]

    def _answer(self, source: Row, layout: Layout) -> Tensor:
        shapes = {name: layout.shapes[name] for name in source}
        inputs = stacked([source], Layout(layout.samples, shapes, layout.ranges), {"input_ids": self._pad})
        # Whisper's prompt, the longest, has four tokens.
        count = max(min(layout.sizes(layout.shapes[_DECODER][-1]).max - 4, _ANSWER_TOKENS), 1)
        options = {"do_sample": False, "num_beams": 1, "max_new_tokens": count, "use_cache": self.has_cache}
        with contextlib.ExitStack() as stack:
            # It would warn of the checkpoint's own settings once for each example.
            stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
            transformers.logging.set_verbosity_error()
            inputs = {name: tensor.to(self.model.device) for name, tensor in inputs.items()}
            result = self.model.generate(**inputs, **options, return_dict_in_generate=True)
        return result["sequences"][0, :-1].cpu()


def _is_raw(name: str, tensor: Tensor) -> bool:
    """Whether a tensor with no name is an image or a sound that the processor has yet to see."""
    return tensor.ndim == 1 if name in AUDIO else name == "pixel_values" and tensor.dtype == torch.uint8


def _first(made: Mapping[str, object]) -> Row:
    return {name: batch[0] for name, batch in made.items() if isinstance(batch, Tensor)}
