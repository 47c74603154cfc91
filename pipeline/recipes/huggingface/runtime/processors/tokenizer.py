"""A tokenizer of transformers, from `tokenizer.json` and the few settings that its Python class adds."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import tokenizers

from pipeline.recipes.huggingface.runtime.processors.chat_template import chat_prompt, unusable_template

#: What `clean_up_tokenization_spaces` takes the spaces out of, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@dataclass(frozen=True)
class TokenizerSettings:
    """What a loaded tokenizer of transformers knows besides `tokenizer.json`.

    Attributes:
        input_names: The inputs that it gives a model.
        special_tokens: Their texts by role, such as `mask_token`.
        special_ids: The ids of those, and of any other special tokens.
        chat_templates: By name. The usual one is `default`.
        prompt: What sentence-transformers puts before a text.
        cut_at: The count of tokens at which sentence-transformers cuts a text. No other text is cut.
        language_codes: For Whisper, each language's code by its English name.
    """

    input_names: Sequence[str]
    special_tokens: Mapping[str, str]
    special_ids: Sequence[int]
    unk_token_id: int | None
    mask_token_id: int | None
    pad_token_id: int | None
    padding_side: str
    truncation_side: str
    split_special_tokens: bool
    clean_up_spaces: bool
    chat_templates: Mapping[str, str]
    prompt: str
    cut_at: int | None
    language_codes: Mapping[str, str]


@dataclass(frozen=True)
class Encoding:
    """A text or a pair as tokens.

    Attributes:
        inputs: One row of each of the model's inputs.
        sequences: For each token, 0 or 1 for the text that it is from, and `None` for one that was put around them.
        offsets: Where each token lies in its text. Like `sequences`, empty if the tokenizer does not tell.
    """

    inputs: Mapping[str, Sequence[int]] = field(repr=False)
    sequences: Sequence[int | None] = ()
    offsets: Sequence[tuple[int, int]] = ()

    @property
    def ids(self) -> Sequence[int]:
        return self.inputs["input_ids"]


class Tokenizer(Protocol):
    @property
    def settings(self) -> TokenizerSettings: ...

    def encode(self, text: str, pair: str | None = None, *, cut_at: int | None = None) -> Encoding:
        """With the prompt, and the special tokens around."""

    def encode_chat(self, text: str) -> Encoding:
        """As a user's message, which the model is to reply to."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text for a reader, with no special tokens."""

    def spell(self, ids: Sequence[int]) -> str:
        """The text of every token."""

    def token(self, index: int) -> str | None:
        """An entry of the vocabulary."""


class PlainTokenizer:
    """A `Tokenizer` that needs the `tokenizers` library alone."""

    def __init__(self, definition: str, settings: TokenizerSettings) -> None:
        self.settings = settings
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.encode_special_tokens = settings.split_special_tokens
        # The length at which it truncates is a state of the backend.
        self._encoding = threading.Lock()

    def encode(self, text: str, pair: str | None = None, *, cut_at: int | None = None) -> Encoding:
        return self._encoded(self.settings.prompt + text, pair, cut_at, add_special_tokens=True)

    def encode_chat(self, text: str) -> Encoding:
        templates = self.settings.chat_templates
        if "default" not in templates:
            raise unusable_template(f"it has only {', '.join(templates)}.")
        return self.encode_bare(chat_prompt(templates["default"], text, self.settings.special_tokens))

    def encode_bare(self, text: str) -> Encoding:
        """With no token put around it."""
        return self._encoded(text, None, None, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode(list(ids), skip_special_tokens=True)
        return without_stray_spaces(text) if self.settings.clean_up_spaces else text

    def spell(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def token(self, index: int) -> str | None:
        token: str | None = self._backend.id_to_token(index)
        return token

    def _encoded(self, text: str, pair: str | None, cut_at: int | None, *, add_special_tokens: bool) -> Encoding:
        with self._encoding:
            if cut_at is None:
                self._backend.no_truncation()
            else:
                self._backend.enable_truncation(cut_at, direction=self.settings.truncation_side)
            found = self._backend.encode(text, pair, add_special_tokens=add_special_tokens)
        inputs = {"input_ids": found.ids}
        if "token_type_ids" in self.settings.input_names:
            inputs["token_type_ids"] = found.type_ids
        if "attention_mask" in self.settings.input_names:
            inputs["attention_mask"] = found.attention_mask
        return Encoding(inputs, found.sequence_ids, found.offsets)


def without_stray_spaces(text: str) -> str:
    """Join punctuation and English contractions to the word before them."""
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text
