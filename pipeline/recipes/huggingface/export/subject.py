"""A transformers model as a subject: its samples, its components, and what its bundle carries."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.tokenization_utils_base import LARGE_INTEGER

from pipeline.errors import InputError, listing
from pipeline.export.reference import replay
from pipeline.export.rows import answers_rows_alone
from pipeline.family.recording import Recording
from pipeline.family.source import Source
from pipeline.family.subject import Axis, Part, Subject
from pipeline.loading import user_functions, user_steps
from pipeline.recipes.huggingface.export.data_encoding import encoder
from pipeline.recipes.huggingface.export.modalities import assert_none_left_out, sees_through_tokens
from pipeline.recipes.huggingface.export.plain_processors import plain_processor_files
from pipeline.recipes.huggingface.export.pretrained import load_pretrained
from pipeline.recipes.huggingface.export.rotary import make_rotary_pure
from pipeline.recipes.huggingface.export.samples import Sample, processor_in, sampler
from pipeline.recipes.huggingface.export.sentence_modules import add_embedding
from pipeline.recipes.huggingface.locate import folders_of, given_folder
from pipeline.recipes.huggingface.runtime import causal, masks, model_files, sentence_settings, tasks, towers
from pipeline.recipes.huggingface.runtime.processor_files import processor_files
from pipeline.recipes.huggingface.runtime.seq2seq import Decoder
from pipeline.wiring import structure
from pipeline.wiring.calls import without_kv_cache

_FOR_ALL_INPUTS = (
    "Write a config whose model.sample gives all of its inputs, or name the submodules to build in `components`. "
    "For text alone, save its language model with its head, and build that."
)


def load(source: Source) -> Subject:
    if not source.kv_cache:
        return _subject(source)
    if source.model.sample or source.config.components:
        raise InputError("kv_cache makes its own samples and components.", "Remove model.sample and `components`.")
    from pipeline.recipes.huggingface.export.kv_cache_parts import with_kv_cache

    cached = with_kv_cache(_subject(source), source.config.axes)
    if not sees_through_tokens(cached.model):
        return cached
    from pipeline.recipes.huggingface.export.pictures.subject import with_pictures

    return with_pictures(cached, functools.partial(_processor, cached.model, source), source.config.axes)


def _subject(source: Source) -> Subject:
    transformers.utils.logging.disable_progress_bar()
    model, missing = load_pretrained(source)
    make_rotary_pure(model)
    listed = source.config.components
    settings = sentence_settings.settings_in(given_folder(source))
    folders = folders_of(source)
    tokenizer = None
    if _has_text(model):
        tokenizer = processor_in(folders, model, source.model.trust_remote_code, "AutoTokenizer")
    files = processor_files(folders, tokenizer)
    if source.model.sample:
        sample = user_functions.resolve("sample", source.model.sample)
        axes = user_functions.axes_of_sample(sample, source)
    elif prepared := user_steps.sample_of_preprocess(source.config, model):
        sample = prepared
        axes = {}
    else:
        sample, axes = sampler(model, folders, _is_seq2seq(model), source.model.trust_remote_code)
    files |= model_files.files_of(model, keeps_forward=listed == list(towers.METHODS))
    if settings and not listed:
        add_embedding(model, given_folder(source), settings, tokenizer)
    if settings:
        files[sentence_settings.FILE] = settings.to_bytes()
    extractor = _processor(model, source, "AutoFeatureExtractor") if _hears(model) else None
    files |= plain_processor_files(files, tokenizer, extractor, settings, model.config)
    if not source.model.sample and listed in ([], ["encoder", "decoder"]):
        inputs = sample(1, **{name: axis.opt for name, axis in axes.items()})
        assert_none_left_out(model, inputs, _FOR_ALL_INPUTS, has_cache=source.kv_cache)
    if missing and not _runs_without(model, missing, sample, axes):
        raise InputError(
            f"{source.model.path} lacks weights that {type(model).__name__} needs, which would be left random: "
            f"{listing(missing)}.",
            "Use a checkpoint that was saved with this head, or correct `architectures` in config.json.",
        )
    readings = tasks.readings_of(model, tasks.stated_activation(model.config, settings))
    whole = Subject(model.eval(), sample, axes, files=files, readings=readings, unread_weights=missing)
    whole = dataclasses.replace(whole, labels=tasks.labels_of(model.config))
    if source.config.end_to_end:
        # These import the exporter and the image processors, which no other model should wait for.
        from pipeline.recipes.huggingface.export.end_to_end.steps import with_own_steps

        whole = with_own_steps(whole, _processor(model, source, "AutoImageProcessor"), source.config)
    subject = _divided(whole, source)
    return dataclasses.replace(
        subject,
        describe=functools.partial(_describe, subject, _of_tokenizer(tokenizer)),
        encode=encoder(whole, functools.partial(_processor, model, source)),
    )


def _has_text(model: transformers.PreTrainedModel) -> bool:
    """Whether it takes tokens or gives them."""
    takes = inspect.signature(model.forward).parameters
    return "input_ids" in takes or model.can_generate() or _is_seq2seq(model) or tasks.task_of(model) == "CTC"


def _hears(model: transformers.PreTrainedModel) -> bool:
    return model.main_input_name in model_files.AUDIO


def _of_tokenizer(tokenizer: transformers.PreTrainedTokenizerBase) -> dict[str, object]:
    """The metadata on it. transformers marks a tokenizer with no limit by a huge one."""
    if tokenizer is None:
        return {}
    most = tokenizer.model_max_length
    return {"tokenizer": {"max_length": int(most) if most < LARGE_INTEGER else None}}


def _processor(model: transformers.PreTrainedModel, source: Source, auto: str) -> Any:
    return processor_in(folders_of(source), model, source.model.trust_remote_code, auto)


def _divided(whole: Subject, source: Source) -> Subject:
    model: transformers.PreTrainedModel = whole.model
    listed = source.config.components
    is_own = not source.model.sample
    if _is_seq2seq(model) and listed in ([], ["encoder", "decoder"]):
        encoder = model.get_encoder()
        parts = {"encoder": Part(encoder), "decoder": Part(Decoder(model), unused=[encoder])}
        wiring = {"kind": "seq2seq", "masks_text": is_own and model.main_input_name == "input_ids"}
        wiring |= {"ignores_mask": True} if is_own and _ignores_mask(whole) else {}
        wiring |= _hidden_token(whole) if wiring["masks_text"] else {}
        return dataclasses.replace(whole, parts=parts, wiring=wiring)
    if listed == list(towers.METHODS) and all(hasattr(model, method) for method in towers.METHODS.values()):
        others = {"text": "vision_model", "vision": "text_model"}
        parts = {
            name: Part(towers.Tower(model, name), unused=[getattr(model, other)] if hasattr(model, other) else [])
            for name, other in others.items()
        }
        return dataclasses.replace(whole, parts=parts, wiring={"kind": "towers"})
    is_decoder = is_own and not listed and list(whole.axes) == ["seq_len"] and model.can_generate()
    if is_decoder and causal.can_restate(model, whole.sample(2, seq_len=4)):
        wiring = {"kind": "causal", "paths": {"model": ""}, **_hidden_token(whole)}
        return dataclasses.replace(whole, parts={"model": Part(model)}, wiring=wiring)
    return whole


def _hidden_token(whole: Subject) -> dict[str, int]:
    token = masks.hidden_token(whole.model, whole.sample(1, **dict.fromkeys(whole.axes, 4)))
    return {} if token is None else {masks.HIDDEN_TOKEN: token}


def _describe(subject: Subject, known: Mapping[str, object], usual: Recording, *_: object) -> dict[str, object]:
    def features(inputs: Mapping[str, Any]) -> list[object]:
        calls = ((part.module, usual.calls[name][0]) for name, part in subject.parts.items())
        return [replay(tower, call.arguments, inputs) for tower, call in calls]

    # A model with towers compares each row with every other, but does so outside its engines.
    alone = dataclasses.replace(subject, run=features) if subject.wiring.get("kind") == "towers" else subject
    sizes = {name: min(axis.opt, usual.sizes[name]) for name, axis in subject.axes.items()}
    return {**known, "any_batch": True} if answers_rows_alone(alone, sizes) else dict(known)


def _is_seq2seq(model: transformers.PreTrainedModel) -> bool:
    """Whether the decoder's tokens are an input. A classifier over an encoder-decoder makes its own."""
    takes = inspect.signature(model.forward).parameters
    return {"decoder_input_ids", "encoder_outputs"} <= set(takes) and (
        model.can_generate() or model.base_model is model
    )


def _ignores_mask(whole: Subject) -> bool:
    """Whether it takes a mask of its fixed frames of sound, and never reads it. The speech pipeline passes one."""
    model: transformers.PreTrainedModel = whole.model
    if model.main_input_name != "input_features" or "audio_len" in whole.axes:
        return False
    inputs = whole.sample(1, **dict.fromkeys(whole.axes, 2))
    mask = torch.ones_like(inputs["input_features"][:, 0], dtype=torch.int64)
    mask[:, 1:] = 0
    with torch.no_grad(), without_kv_cache(model):
        return "attention_mask" not in inputs and torch.equal(
            model(**inputs)[0], model(**inputs, attention_mask=mask)[0]
        )


def _runs_without(
    model: transformers.PreTrainedModel, missing: list[str], sample: Sample, axes: Mapping[str, Axis]
) -> bool:
    """Whether these weights serve training alone, as wav2vec2's mask does."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if not all(name in parameters for name in missing):
        return False
    with torch.no_grad(), without_kv_cache(model):
        result = model.eval()(**sample(1, **{name: axis.opt for name, axis in axes.items()}))
    return not any(tensor.isnan().any() for tensor in structure.flatten_result(result)[0].values())
