"""The processors with which a bundle answers: plain ones where its build proved them, and otherwise transformers'."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.errors import InputError
from pipeline.recipes.huggingface.runtime.processor_files import assert_has_tokenizer
from pipeline.recipes.huggingface.runtime.processors.carried import TOKENIZER_FILE, PlainProcessors
from pipeline.recipes.huggingface.runtime.processors.sound import FeatureExtractor
from pipeline.recipes.huggingface.runtime.processors.tokenizer import PlainTokenizer, Tokenizer
from pipeline.recipes.huggingface.runtime.sentence_settings import settings_in

if TYPE_CHECKING:
    import transformers

_FOR_TEXT_AND_SOUND = (
    "Run `pip install transformers`, which needs no torch for this. A bundle of an earlier release may do without it "
    "once it is built again."
)


def load_tokenizer(folder: Path, plain: PlainProcessors) -> Tokenizer:
    if plain.tokenizer:
        return PlainTokenizer((folder / TOKENIZER_FILE).read_text("utf-8"), plain.tokenizer)
    assert_has_tokenizer(folder)
    with needing("tokenizer", _FOR_TEXT_AND_SOUND):
        from pipeline.recipes.huggingface.runtime import library_files
        from pipeline.recipes.huggingface.runtime.processors.library import LibraryTokenizer

        return LibraryTokenizer(library_files.tokenizer(folder), settings_in(folder))


def load_extractor(folder: Path, plain: PlainProcessors) -> FeatureExtractor:
    extractor = plain.waveform or plain.log_mel
    if extractor:
        return extractor
    with needing("feature extractor", _FOR_TEXT_AND_SOUND):
        from pipeline.recipes.huggingface.runtime import library_files
        from pipeline.recipes.huggingface.runtime.processors.library import LibraryExtractor

        return LibraryExtractor(library_files.load("AutoFeatureExtractor", folder))


def load_image_processor(folder: Path) -> transformers.BaseImageProcessor:
    with needing("image processor", "Run `pip install transformers torch pillow`."):
        import torch  # noqa: F401  Without it, transformers would fail only at the first image.

        from pipeline.recipes.huggingface.runtime import library_files

        return library_files.load("AutoImageProcessor", folder)


@contextlib.contextmanager
def needing(processor: str, remedy: str) -> Iterator[None]:
    """Turn an `ImportError` into an `InputError` that names what needs the library."""
    try:
        yield
    except ImportError as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"only transformers can run this bundle's {processor}: {cause}", remedy) from error
