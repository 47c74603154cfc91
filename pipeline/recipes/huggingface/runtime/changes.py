"""What changed for the callers of a transformers model, by its bundles' files. This imports no transformers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.contract.tensors import TensorSpec
from pipeline.family.changes import CarriedFiles, Finding, compare_labels, compare_settings, differ, quoted
from pipeline.recipes.huggingface.runtime.model_config import ModelConfig, read_config
from pipeline.recipes.huggingface.runtime.processor_changes import compare_processors
from pipeline.recipes.huggingface.runtime.tokenizer_changes import compare_tokenizers
from pipeline.runtime.model_files import most_tokens

#: The heads that answer in tokens. Their config may still hold the labels of an earlier head.
_TOKEN_HEADS = ("MaskedLM", "CausalLM", "LMHeadModel", "ConditionalGeneration", "CTC")
#: What a caller who generates puts before a text or stops at, and what decides the language of the answer.
_OF_GENERATION = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id"),
    *("language", "task"),
)
_GENERATION_DEFAULTS = {"forced_bos_token_id": None, "language": None}
_SENTENCE_SETTINGS = "sentence_settings.json"
#: How a bundle that carries no such file embeds a text.
_SENTENCE_DEFAULTS = {"do_lower_case": False, "default_prompt": "", "include_prompt": True}
#: For each input that indexes a table, the config's key for the table's length.
_TABLES = {"input_ids": "vocab_size", "token_type_ids": "type_vocab_size"}


def compare_meaning(old: CarriedFiles, new: CarriedFiles) -> Iterator[Finding]:
    """Compare the labels, the tokenizers, the processors and the limits on a text."""
    if _has_labels(old) and _has_labels(new):
        yield from compare_labels(_config(old).labels, _config(new).labels)
        yield from differ("labels", "the scores' activation", _activation(old), _activation(new), True)
    if _has_tokenizer(old):
        yield from compare_tokenizers(old, new)
    yield from compare_settings("vocabulary", "the model", _special_ids(old), _special_ids(new), _GENERATION_DEFAULTS)
    yield from compare_processors(old, new)
    yield from _compare_sentence_settings(old.json(_SENTENCE_SETTINGS), new.json(_SENTENCE_SETTINGS))
    yield from _compare_limits(old, new)


def inputs_of(files: CarriedFiles) -> dict[str, TensorSpec]:
    return {tensor.name: tensor for spec in files.metadata.components.values() for tensor in spec.inputs}


def _outputs(files: CarriedFiles) -> dict[str, TensorSpec]:
    return {tensor.name: tensor for spec in files.metadata.components.values() for tensor in spec.outputs}


def _config(files: CarriedFiles) -> ModelConfig:
    return read_config(ModelConfig, files.json("config.json"), "config.json")


def _activation(files: CarriedFiles) -> str | None:
    return _config(files).activation(files.json(_SENTENCE_SETTINGS).get("activation"))


def _has_labels(files: CarriedFiles) -> bool:
    outputs = _outputs(files)
    is_headless = "last_hidden_state" in outputs and not any("logits" in name for name in outputs)
    return not (is_headless or _config(files).architecture.endswith(_TOKEN_HEADS))


def _has_tokenizer(files: CarriedFiles) -> bool:
    """A file named vocab.txt beside a model of images is no tokenizer."""
    takes_tokens = any(name.endswith("input_ids") for name in inputs_of(files))
    return takes_tokens or "tokenizer_config.json" in files or _config(files).architecture.endswith(_TOKEN_HEADS)


def _special_ids(files: CarriedFiles) -> dict[str, object]:
    """A model that generates reads them from its generation config."""
    name = "generation_config.json" if "generation_config.json" in files else "config.json"
    stated = files.json(name)
    settings = {key: stated[key] for key in _OF_GENERATION if stated.get(key) is not None}
    ends = settings.get("eos_token_id")
    if ends is not None:
        settings["eos_token_id"] = sorted(set(ends)) if isinstance(ends, list) else [ends]
    return settings


def _compare_sentence_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Finding]:
    new_prompts = new.get("prompts", {})
    for name, prompt in old.get("prompts", {}).items():
        yield from differ("preprocessing", f"the prompt {quoted(name)}", prompt, new_prompts.get(name), True)
    compared_elsewhere = ("prompts", "activation", "model_max_length", "padding_side", "truncation_side")
    before, after = (
        {key: value for key, value in settings.items() if key not in compared_elsewhere and value is not None}
        for settings in (old, new)
    )
    yield from compare_settings("preprocessing", "the embedder", before, after, _SENTENCE_DEFAULTS)


def _compare_limits(old: CarriedFiles, new: CarriedFiles) -> Iterator[Finding]:
    was = _most_tokens(old)
    now = _most_tokens(new)
    if was is not None and now is not None:
        yield from differ("inputs", "the most tokens that are read of a text", was, now, now < was)
    if any(spec.index_ranges for spec in old.metadata.components.values()):
        return
    # Release e271ace recorded no valid indices, but its config gives the lengths of the tables.
    before = _text_config(old)
    after = _text_config(new)
    for name, key in _TABLES.items():
        if name in inputs_of(old) and before.get(key) and after.get(key):
            ranges = f"0..{before[key] - 1}", f"0..{after[key] - 1}"
            yield from differ("inputs", f"valid values of {name}", *ranges, after[key] < before[key])


def _text_config(files: CarriedFiles) -> Mapping[str, Any]:
    config = files.json("config.json")
    return config.get("text_config") or config


def _most_tokens(files: CarriedFiles) -> int | None:
    """The least of the engine's limit and the tokenizer's. `None` for a model that takes no text."""
    length = most_tokens(files.metadata)
    if length is None:
        return None
    config = files.json("tokenizer_config.json")
    stated = files.json(_SENTENCE_SETTINGS).get("model_max_length") or config.get("model_max_length")
    return int(min(length, stated or config.get("max_len") or length))
