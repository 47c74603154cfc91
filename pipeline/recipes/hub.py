"""A folder or a hub id to a folder on disk."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from pipeline.errors import InputError, summary

logger = logging.getLogger(__name__)

#: What describes a model and its processors. Code is fetched too, but runs only with `trust_remote_code`.
DESCRIPTIONS = (".json", ".txt", ".model", ".spm", ".tiktoken", ".jinja", ".codes", ".py")
_TIMEOUT = 20


def resolve(path: str, revision: str | None, *, weights: bool = True) -> tuple[Path, dict[str, str]]:
    """The model's folder, and where it came from. A hub id is asked about on every run, since a branch can move."""
    if Path(path).is_absolute():
        if not Path(path).is_dir():
            found = "is a file" if Path(path).exists() else "does not exist"
            raise InputError(f"the model folder {path} {found}.\nGive a folder that holds config.json, or a hub id.")
        return Path(path), {}
    folder = _download(path, revision, weights)
    return folder, {"hub_id": path, "revision": folder.name}


def _download(repo: str, revision: str | None, weights: bool) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    # Its own warnings would only repeat the errors below.
    huggingface_hub.logging.set_verbosity_error()
    try:
        info = huggingface_hub.model_info(repo, revision=revision, timeout=_TIMEOUT)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        raise _not_found(repo, revision, error) from error
    except Exception as error:  # noqa: BLE001 (each HTTP library has its own family)
        return _from_hub_cache(repo, revision, error)
    if not (files := _needed([each.rfilename for each in info.siblings or ()], weights)):
        raise InputError(f"the hub's {repo} holds no config.json or weights.\nGive a PyTorch model.")
    try:
        paths = [huggingface_hub.hf_hub_download(repo, name, revision=info.sha) for name in files]
        # Asked by branch, the client notes that branch's commit, and so finds it offline.
        huggingface_hub.hf_hub_download(repo, files[0], revision=revision)
    except Exception as error:
        raise _not_found(repo, revision, error) from error
    return Path(paths[0]).parent


def _from_hub_cache(repo: str, revision: str | None, error: Exception) -> Path:
    import huggingface_hub

    config = huggingface_hub.try_to_load_from_cache(repo, "config.json", revision=revision)
    if not isinstance(config, str):
        raise _not_found(repo, revision, error) from error
    folder = Path(config).parent
    logger.warning(
        "the hub gave no answer on %s (%s); using the downloaded commit %.12s", repo, summary(error), folder.name
    )
    return folder


def _not_found(repo: str, revision: str | None, error: Exception) -> InputError:
    return InputError(
        f"the model {repo}{f' at revision {revision}' if revision else ''} was not found: there is no such folder, "
        f"and the hub does not give it ({summary(error)}).\n"
        "Check the name and the network. A private or gated model needs `hf auth login` or HF_TOKEN."
    )


def _needed(names: Sequence[str], weights: bool) -> list[str]:
    """The descriptions, and one copy of the weights. Repositories often hold several, for other frameworks too."""
    top = [name for name in names if "/" not in name]
    files = [name for name in top if PurePosixPath(name).suffix in DESCRIPTIONS]
    safe = [name for name in top if name.endswith(".safetensors") and not name.startswith("consolidated")]
    pickled = [name for name in top if name.startswith("pytorch_model") and name.endswith(".bin")]
    return files + ((safe or pickled) if weights else [])
