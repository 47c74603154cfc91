"""The answer of a model that takes pictures beside its text."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from PIL import Image

from pipeline.checkpoints.model_folder import read_json
from pipeline.contract.metadata import Metadata
from pipeline.errors import InputError
from pipeline.family.protocol import Answer, ComponentRun, Question
from pipeline.recipes.huggingface.runtime.answering import processors
from pipeline.recipes.huggingface.runtime.answering.generation import generated
from pipeline.recipes.huggingface.runtime.engines import Arrays, Engines
from pipeline.recipes.huggingface.runtime.generating import settings as generation_settings
from pipeline.recipes.huggingface.runtime.generating.settings import GenerationSettings
from pipeline.recipes.huggingface.runtime.pictures.layout import PICTURE_LEN, PictureLayout, layout_in
from pipeline.recipes.huggingface.runtime.pictures.prompts import needs_text, plain_inputs, plain_pictures_in
from pipeline.recipes.huggingface.runtime.pictures.vision_inputs import vision_inputs
from pipeline.recipes.huggingface.runtime.processor_files import PROCESSOR_FILES, SAVE_IT, folder_with
from pipeline.recipes.huggingface.runtime.processors.carried import plain_processors_in
from pipeline.recipes.huggingface.runtime.processors.tokenizer import PlainTokenizer
from pipeline.runtime.images import read_as_transformers_does

_Inputs = Callable[[str | None, Sequence[Image.Image]], Arrays]


class PictureAnswerer:
    """A bundle's engines with its processor, which is loaded once. Call it with a `Question`."""

    def __init__(self, folder: Path, metadata: Metadata, runs: Mapping[str, ComponentRun]) -> None:
        self._engines = Engines(metadata, runs)
        self._layout = layout_in(metadata.described_wiring)
        self._settings = GenerationSettings.from_json(read_json(folder / generation_settings.FILE))
        self._tokenizer = processors.load_tokenizer(folder, plain_processors_in(folder))
        plain = plain_pictures_in(folder)
        self._inputs: _Inputs
        if plain and isinstance(self._tokenizer, PlainTokenizer):
            self._inputs = functools.partial(plain_inputs, plain, self._layout, self._tokenizer)
        else:
            self._inputs = _through_library(folder, self._engines, self._layout)

    def __call__(self, question: Question) -> Answer:
        """`text` and `finish_reason`.

        Raises:
            InputError: The question is not one text with any number of pictures, or does not fit in the engines.
        """
        if question.text_pair is not None or question.audio or question.language or question.timestamps:
            raise needs_text()
        if question.text is not None and not question.text.strip():
            raise InputError("the text is empty.", "Give --text some words.")
        paths = [question.image, *question.more_images] if question.image else []
        inputs = self._inputs(question.text, [read_as_transformers_does(path) for path in paths])
        self._assert_fit(paths, inputs)
        return generated(self._engines, self._tokenizer, self._settings, inputs, question.max_new_tokens)

    def _assert_fit(self, paths: Sequence[Path], inputs: Arrays) -> None:
        most = self._engines.longest(PICTURE_LEN)
        if most is None:
            return
        calls = vision_inputs(self._layout, inputs)
        for index, call in enumerate(calls):
            tokens = call["pixel_values"].shape[1]
            if tokens > most:
                name = paths[index] if len(calls) == len(paths) else "a part of a picture"
                raise InputError(
                    f"{name} becomes {tokens} tokens, and this bundle takes pictures of up to {most}.",
                    "Scale it down, or build with a higher axes.seq_len.max.",
                )


def _through_library(folder: Path, engines: Engines, layout: PictureLayout) -> _Inputs:
    if not folder_with([folder], PROCESSOR_FILES):
        raise InputError("this bundle carries no processor for its pictures.", SAVE_IT)
    with processors.needing("processor", "Run `pip install transformers torch torchvision`."):
        from pipeline.recipes.huggingface.runtime import library_files
        from pipeline.recipes.huggingface.runtime.model_files import empty_model
        from pipeline.recipes.huggingface.runtime.pictures.library_prompts import library_inputs, with_arranged_features

        processor = library_files.load("AutoProcessor", folder)
    model = empty_model(folder, engines.metadata)

    def inputs(text: str | None, pictures: Sequence[Image.Image]) -> Arrays:
        return with_arranged_features(model, layout, engines, library_inputs(processor, model, layout, text, pictures))

    return inputs
