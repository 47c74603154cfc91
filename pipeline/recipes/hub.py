"""A folder or a hub id to a folder on disk."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.contract.documents import digest_of, dump_json
from pipeline.errors import InputError, summary
from pipeline.store.atomic import write_file

logger = logging.getLogger(__name__)

#: What describes a model and its processors. Code is fetched too, but runs only with `trust_remote_code`.
DESCRIPTIONS = (".json", ".txt", ".model", ".spm", ".tiktoken", ".jinja", ".codes", ".py")
_TIMEOUT = 20


def resolve(path: str, revision: str | None, notes: Path, *, weights: bool = True) -> tuple[Path, dict[str, str]]:
    """The model's folder, and where it came from. A hub id is asked about on every run, since a branch can move."""
    if Path(path).is_absolute():
        if not Path(path).is_dir():
            found = "is a file" if Path(path).exists() else "does not exist"
            raise InputError(f"the model folder {path} {found}.\nGive a folder that holds config.json, or a hub id.")
        return Path(path), {}
    places = {
        name: value for name, value in os.environ.items() if name.startswith(("HF_HOME", "HF_HUB_CACHE", "HF_END"))
    }
    note = notes / f"hub-{digest_of([path, revision, weights, places])}"
    folder = _unchanged(path, revision, note)
    if folder is None:
        folder, files = _download(path, revision, weights)
        with contextlib.suppress(OSError):
            write_file(note, dump_json({"folder": str(folder), "files": files}))
    return folder, {"hub_id": path, "revision": folder.name}


def _unchanged(repo: str, revision: str | None, note: Path) -> Path | None:
    """The last download, if the hub still names its commit. Importing the hub's client takes longer than asking."""
    if os.environ.get("HF_HUB_OFFLINE", os.environ.get("TRANSFORMERS_OFFLINE", "")).lower() in (
        "1",
        "true",
        "yes",
        "on",
    ):
        return None
    import http.client
    import urllib.parse

    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    url = f"{endpoint}/api/models/{repo}/revision/{urllib.parse.quote(revision or 'main', safe='')}"
    try:
        last = json.loads(note.read_bytes())
        folder = Path(last["folder"])
        if not (last["files"] and all((folder / name).exists() for name in last["files"])):
            return None
        if revision == folder.name:
            return folder
        return folder if _ask(url)["sha"] == folder.name else None
    except (OSError, ValueError, KeyError, http.client.HTTPException):
        return None  # The client knows about tokens and proxies, and explains failures.


def _ask(url: str) -> Any:
    import ssl
    import urllib.request

    def get(certificates: str | None) -> Any:
        with urllib.request.urlopen(url, timeout=5, context=ssl.create_default_context(capath=certificates)) as answer:
            return json.load(answer)

    # The system's folder of certificates is read on demand. Its single file takes longer to load than the request.
    try:
        return get(ssl.get_default_verify_paths().capath)
    except urllib.error.URLError as error:
        if not isinstance(error.reason, ssl.SSLCertVerificationError):
            raise
    return get(None)


def _download(repo: str, revision: str | None, weights: bool) -> tuple[Path, list[str]]:
    import huggingface_hub
    from huggingface_hub import errors

    # Its own warnings would only repeat the error below.
    huggingface_hub.logging.set_verbosity_error()
    try:
        info = huggingface_hub.HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT)
        files = _needed([each.rfilename for each in info.siblings or ()], weights)
        paths = [huggingface_hub.hf_hub_download(repo, name, revision=info.sha) for name in files]
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        raise _not_found(repo, revision, error) from error
    except Exception as error:  # noqa: BLE001 (each HTTP library has its own family)
        return _from_hub_cache(repo, revision, error), []
    if not paths:
        raise InputError(f"the hub's {repo} holds no config.json or weights.\nGive a PyTorch model.")
    _remember_branch(folder := Path(paths[0]).parent, revision)
    return folder, files


def _remember_branch(snapshot: Path, revision: str | None) -> None:
    """Note the branch's commit as the client does for a download by branch, so that it is found offline."""
    if revision != snapshot.name:
        reference = snapshot.parent.parent / "refs" / (revision or "main")
        with contextlib.suppress(OSError):
            reference.parent.mkdir(parents=True, exist_ok=True)
            write_file(reference, snapshot.name.encode())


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
