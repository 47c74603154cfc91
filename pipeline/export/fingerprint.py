"""Digests of a loaded module: of its weights, and apart from them of its structure."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import nn

from pipeline import cgroup
from pipeline.contract.documents import digest_of
from pipeline.family.subject import Subject
from pipeline.wiring.wrappers import WRAPPED_NAMES, unwrapped


@dataclass(frozen=True)
class Fingerprint:
    #: All but the values of its state dict, which are all that the tracer does not see.
    structure: str
    weights: str


class TensorDigests:
    """Hashes each tensor once, however many components share it."""

    def __init__(self) -> None:
        self._known: dict[torch.Tensor, str] = {}

    def of(self, tensors: dict[str, torch.Tensor]) -> dict[str, str]:
        new = list({tensor for tensor in tensors.values() if tensor not in self._known})
        with ThreadPoolExecutor(cgroup.cpus()) as threads:
            self._known |= zip(new, threads.map(_sha256, new), strict=True)
        return {name: self._known[tensor] for name, tensor in tensors.items()}


def _sha256(tensor: torch.Tensor) -> str:
    return hashlib.sha256(raw_bytes(tensor)).hexdigest()


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's values in row-major order, whatever its layout in memory."""
    dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
    # A single element counts as contiguous with any stride, but a view as bytes needs a stride of 1.
    flat = dense.as_strided([dense.numel()], [1])
    return memoryview(flat.view(torch.uint8).numpy()) if flat.numel() else memoryview(b"")  # type: ignore[arg-type]


def state_of(module: nn.Module, unused: Sequence[nn.Module] = ()) -> dict[str, torch.Tensor]:
    """Parameters and buffers under every name that they have."""
    skipped = set(map(id, unused))
    prefixes = tuple(f"{path}." for path, child in module.named_modules(remove_duplicate=False) if id(child) in skipped)
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {name: tensor for name, tensor in named if not name.startswith(prefixes)}


def architecture_of(subject: Subject) -> str:
    """A digest of a model's class, layers and labels. Training keeps it, and so should an upgrade of its library."""
    model = unwrapped(subject.model)
    layers = [
        type(module).__name__ for module in model.modules() if type(module).__module__.startswith("torch.nn.modules")
    ]
    shapes = {
        ".".join(word for word in name.split(".") if word not in WRAPPED_NAMES): list(parameter.shape)
        for name, parameter in model.named_parameters()
    }
    labels = [list(reading.labels) for reading in subject.readings.values() if reading.labels]
    labels += map(list, subject.dimensions.values())
    # A graph from another exporter has no layers of torch, and describes itself.
    if subject.reference:
        layers.append(model.extra_repr())
        shapes = {}
    return digest_of([type(model).__name__, layers, shapes, labels])


def fingerprint(
    module: nn.Module, unused: Sequence[nn.Module] = (), digests: TensorDigests | None = None
) -> Fingerprint:
    """The structure has what a library may derive from weights as it loads them: attributes, and ties.

    It does not follow closures or globals, so it cannot vouch for a user's own code.
    """
    digests = digests or TensorDigests()
    state = state_of(module, unused)
    names = {tensor: name for name, tensor in state.items()}
    layout = [(name, names[tensor], str(tensor.dtype), list(tensor.shape)) for name, tensor in state.items()]
    attributes = {
        f"{path}.{key}": value
        for path, child in module.named_modules()
        for key, value in (vars(child) | {"class": type(child).__qualname__}).items()
        if key != "name_or_path"  # Where transformers notes the place that a model was loaded from.
    }
    plain = {key: repr(value) for key, value in attributes.items() if isinstance(value, int | float | str | None)}
    loose = {key: value for key, value in attributes.items() if isinstance(value, torch.Tensor)}
    return Fingerprint(digest_of([layout, plain, digests.of(loose)]), digest_of(digests.of(state)))
