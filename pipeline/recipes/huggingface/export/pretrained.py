"""Loading a transformers model with its task head, and with no weight left random unnoticed."""

from __future__ import annotations

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from pipeline.checkpoints import model_folder
from pipeline.checkpoints.state_dicts import load_weights
from pipeline.errors import InputError, listing, summary
from pipeline.family.source import Source
from pipeline.recipes.huggingface.export.unused_weights import assert_head_is_kept, assert_layers_are_whole
from pipeline.recipes.huggingface.locate import ADAPTER_CONFIG, folder_of, given_folder, sentence_modules

logger = logging.getLogger(__name__)


def load_pretrained(source: Source) -> tuple[transformers.PreTrainedModel, list[str]]:
    """The model, and the names of the weights that no file has. Such parameters are left NaN, so any use shows."""
    with _without_adapter(folder_of(source)) as folder:
        model, missing = _load_model(source, str(folder))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in missing:
            parameter.detach().fill_(torch.nan)
    if weights := source.files.get("other weights"):
        load_weights(model, weights)
        missing = []
    if "adapter weights" in source.files:
        from pipeline.recipes.huggingface.export.adapter import merged

        model = merged(model, given_folder(source))
    given = {
        name
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if name in missing and not parameter.isnan().any()
    }
    return model, [name for name in missing if name not in given]


@contextlib.contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """Where peft is installed, transformers would add an adapter unmerged, and say nothing of the base's weights."""
    if not (folder / ADAPTER_CONFIG).exists():
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="enginesmith-") as view:
        for path in folder.iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(view, path.name).symlink_to(path.absolute())
        yield Path(view)


def _load_model(source: Source, folder: str) -> tuple[transformers.PreTrainedModel, list[str]]:
    """The model, and the names of the weights that its checkpoint lacks."""
    trust = source.model.trust_remote_code
    options = {"local_files_only": not trust, "trust_remote_code": trust, **source.model.args}
    options |= {"dtype": torch.float32, "output_loading_info": True, "subfolder": ""}
    config = model_folder.read_json(folder_of(source) / "config.json")
    kind = _model_class(source, config)
    if "pretrained_cfg" in config and isinstance(arguments := config.get("model_args"), dict):
        # timm records the count of classes there too, and transformers would pass it twice.
        options.setdefault("model_args", {name: value for name, value in arguments.items() if name != "num_classes"})
    if "base" in source.places:
        from pipeline.recipes.huggingface.export.adapter import head_of

        kind, settings = head_of(given_folder(source), source.files["adapter weights"][-1], kind)
        options = settings | options
    is_embedder = len(sentence_modules(given_folder(source))) > 1
    try:
        model, found = kind.from_pretrained(folder, **options)
        # sentence-transformers saves a model without its head, and may leave the head's name in the config.
        if found["missing_keys"] and model.base_model is not model and is_embedder:
            model, found = (kind := type(model.base_model)).from_pretrained(folder, **options)
        # Checkpoints that were trained without the pooler still name a class that has one.
        if found["missing_keys"] and all(name.startswith("pooler.") for name in found["missing_keys"]):
            model, found = kind.from_pretrained(folder, add_pooling_layer=False, **options)
    except ImportError as error:
        raise InputError(
            f"the model needs a package that is not installed: {' '.join(str(error).split())[:400]}"
        ) from error
    except (OSError, ValueError, TypeError, RuntimeError, KeyError) as error:
        raise InputError(
            f"transformers cannot load {source.model.path}: {summary(error)}",
            "Check that its weights belong to its config.json; pipeline.log has the details.",
        ) from error
    # A batch norm counts its batches only for training, and a frozen one has no place for that count.
    unused = sorted(name for name in found["unexpected_keys"] if not name.endswith(".num_batches_tracked"))
    # The user's own arguments may shorten the model on purpose.
    if not any(hasattr(model.config, name) for name in source.model.args):
        assert_layers_are_whole(model, unused)
    if not is_embedder and "base" not in source.places:
        assert_head_is_kept(model, unused)
    if unused:
        logger.warning("%s does not use these tensors of the checkpoint: %s", type(model).__name__, listing(unused, 4))
    return model, sorted({*found["missing_keys"], *(mismatch[0] for mismatch in found["mismatched_keys"])})


def _model_class(source: Source, config: dict[str, Any]) -> type[transformers.PreTrainedModel]:
    """The class that the checkpoint was saved from, and so its task head."""
    names = config.get("architectures") or []
    remote = {
        auto: str(code).rpartition(".")[2]
        for auto, code in config.get("auto_map", {}).items()
        if auto.startswith("AutoModel")
    }
    if remote and source.model.trust_remote_code:
        return getattr(transformers, next((auto for auto, name in remote.items() if name in names), next(iter(remote))))
    if "pretrained_cfg" in config and "model_type" not in config:  # timm's own layout
        return transformers.AutoModelForImageClassification if config.get("num_classes") else transformers.AutoModel
    known = config.get("model_type") in transformers.CONFIG_MAPPING
    # Older checkpoints use a class name that has since changed.
    for name in names:
        for spelling in (name, name.replace("WithLMHeadModel", "ForConditionalGeneration")):
            if isinstance(kind := getattr(transformers, spelling, None), type) and (known or not remote):
                return kind
    if remote:
        raise InputError(
            f"{source.model.path} brings its own Python code, which runs only on request.",
            "If you trust it, pass --trust-remote-code or set model.trust_remote_code.",
        )
    if names or not known:
        raise InputError(
            f"transformers {transformers.__version__} does not know the model "
            f"{listing(names) or config.get('model_type')}.",
            "Upgrade transformers, or load it in a factory of your own: `enginesmith init`.",
        )
    return transformers.AutoModel
