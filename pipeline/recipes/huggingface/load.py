"""Loading a transformers model, and dividing it into components."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from pipeline.errors import InputError, listing, summary
from pipeline.export.subject import Axis, Part, Subject
from pipeline.recipes import checkpoints, references
from pipeline.recipes.huggingface import causal
from pipeline.recipes.huggingface.folder import readable
from pipeline.recipes.huggingface.inputs import Sample, sampler
from pipeline.recipes.huggingface.locate import ADAPTER_CONFIG, folder_of
from pipeline.recipes.huggingface.seq2seq import Decoder
from pipeline.recipes.source import Source
from pipeline.recipes.weights import load_weights
from pipeline.wiring import structure
from pipeline.wiring.calls import without_kv_cache

logger = logging.getLogger(__name__)


def load(source: Source) -> Subject:
    if not source.kv_cache:
        return _subject(source)
    if source.model.sample or source.config.components:
        raise InputError("kv_cache makes its own samples and components.\nRemove model.sample and `components`.")
    from pipeline.recipes.huggingface.cached_parts import with_kv_cache

    return with_kv_cache(_subject(source))


def _subject(source: Source) -> Subject:
    assert source.folder is not None
    transformers.utils.logging.disable_progress_bar()
    model, missing = _load_weights(source)
    with readable(source.folder) as root, readable(folder_of(source)) as folder:
        two_parts = _is_seq2seq(model)
        if source.model.sample:
            sample = references.resolve("sample", source.model.sample)
            axes = references.axes_of_sample(sample, source)
        else:
            sample, axes = sampler(model, (folder, root), two_parts, source.model.trust_remote_code)
    if missing and not _runs_without(model, missing, sample, axes):
        raise InputError(
            f"{source.model.path} lacks weights that {type(model).__name__} needs, which would be left random: "
            f"{listing(missing)}.\n"
            "Use a checkpoint that was saved with this head, or correct `architectures` in config.json."
        )
    is_plain = not (two_parts or source.model.sample or source.config.components)
    if (
        is_plain
        and list(axes) == ["seq_len"]
        and model.can_generate()
        and causal.can_restate(model.eval(), sample(2, seq_len=4))
    ):
        wiring = {"kind": "causal", "paths": {"model": ""}}
        return Subject(model, sample, axes, parts={"model": Part(model)}, wiring=wiring)
    if not two_parts or source.config.components not in ([], ["encoder", "decoder"]):
        return Subject(model, sample, axes)
    encoder = model.get_encoder()
    parts = {"encoder": Part(encoder), "decoder": Part(Decoder(model), unused=[encoder])}
    masks_text = not source.model.sample and model.main_input_name == "input_ids"
    return Subject(model, sample, axes, parts=parts, wiring={"kind": "seq2seq", "masks_text": masks_text})


def _is_seq2seq(model: Any) -> bool:
    """Whether the decoder's tokens are an input. A classifier over an encoder-decoder makes its own."""
    takes = inspect.signature(model.forward).parameters
    return {"decoder_input_ids", "encoder_outputs"} <= set(takes) and (
        model.can_generate() or model.base_model is model
    )


def _load_weights(source: Source) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that no file has. Such parameters are left NaN, so any use shows."""
    # Where peft is installed, transformers would add the adapter unmerged, and say nothing of the base's weights.
    with readable(folder_of(source), without=[ADAPTER_CONFIG]) as folder:
        model, missing = _load_model(source, str(folder))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in missing:
            parameter.detach().fill_(torch.nan)
    if weights := source.files.get("other weights"):
        load_weights(model, weights)
        missing = []
    if "adapter weights" in source.files:
        from pipeline.recipes.huggingface.adapter import merged

        with readable(folder_of(source)) as folder:
            model = merged(model, folder)
    given = {
        name
        for name, each in model.named_parameters(remove_duplicate=False)
        if name in missing and not each.isnan().any()
    }
    return model, [name for name in missing if name not in given]


def _load_model(source: Source, folder: str) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its checkpoint lacks."""
    trust = source.model.trust_remote_code
    options = {"local_files_only": not trust, "trust_remote_code": trust, **source.model.args}
    options |= {"dtype": torch.float32, "output_loading_info": True, "subfolder": ""}
    kind = _model_class(source)
    try:
        model, found = kind.from_pretrained(folder, **options)
        # Checkpoints that were trained without the pooler still name a class that has one.
        if found["missing_keys"] and all(name.startswith("pooler.") for name in found["missing_keys"]):
            model, found = kind.from_pretrained(folder, add_pooling_layer=False, **options)
    except ImportError as error:
        raise InputError(
            f"the model needs a package that is not installed: {' '.join(str(error).split())[:400]}"
        ) from error
    except (OSError, ValueError, TypeError, RuntimeError, KeyError) as error:
        raise InputError(
            f"transformers cannot load {source.model.path}: {summary(error)}\n"
            "Check that its weights belong to its config.json; pipeline.log has the details."
        ) from error
    if unused := sorted(found["unexpected_keys"]):
        logger.warning("%s does not use these tensors of the checkpoint: %s", type(model).__name__, listing(unused, 4))
    return model, sorted(found["missing_keys"])


def _runs_without(model: Any, missing: list[str], sample: Sample, axes: Mapping[str, Axis]) -> bool:
    """Whether these weights serve training alone, as wav2vec2's mask does."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if not all(name in parameters for name in missing):
        return False
    with torch.no_grad(), without_kv_cache(model):
        result = model.eval()(**sample(1, **{name: axis.opt for name, axis in axes.items()}))
    return not any(each.isnan().any() for each in structure.flatten_result(result)[0].values())


def _model_class(source: Source) -> Any:
    """The class that the checkpoint was saved from, and so its task head."""
    config = checkpoints.read_json(folder_of(source) / "config.json")
    names = config.get("architectures") or []
    remote = {
        auto: str(code).rpartition(".")[2]
        for auto, code in config.get("auto_map", {}).items()
        if auto.startswith("AutoModel")
    }
    if remote and source.model.trust_remote_code:
        return getattr(transformers, next((auto for auto, name in remote.items() if name in names), next(iter(remote))))
    known = config.get("model_type") in transformers.CONFIG_MAPPING
    # Older checkpoints use a class name that has since changed.
    for name in names:
        for spelling in (name, name.replace("WithLMHeadModel", "ForConditionalGeneration")):
            if isinstance(kind := getattr(transformers, spelling, None), type) and (known or not remote):
                return kind
    if remote:
        raise InputError(
            f"{source.model.path} brings its own Python code, which runs only on request.\n"
            "If you trust it, pass --trust-remote-code or set model.trust_remote_code."
        )
    if names or not known:
        raise InputError(
            f"transformers {transformers.__version__} does not know the model "
            f"{listing(names) or config.get('model_type')}.\n"
            "Upgrade transformers, or load it in a factory of your own: `enginesmith init`."
        )
    return transformers.AutoModel
