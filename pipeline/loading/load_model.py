"""Loading a model in a worker, once, and bringing it into the state that every step expects."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence

import torch

from pipeline import cgroup, torch_private
from pipeline.errors import EnginesmithError, InputError, listing, nearest, summary
from pipeline.export import reference
from pipeline.export.fingerprint import Fingerprint, TensorDigests, fingerprint
from pipeline.export.frames import blame
from pipeline.export.state.explicit import with_explicit_state
from pipeline.family.installed import family_named
from pipeline.family.source import Source
from pipeline.family.subject import Part, Subject
from pipeline.loading import imported_files
from pipeline.loading.end_to_end import with_steps
from pipeline.wiring.calls import without_kv_cache
from pipeline.wiring.wrappers import submodule, unwrapped, without_wrappers


@dataclasses.dataclass(frozen=True)
class Loaded:
    subject: Subject

    @functools.cached_property
    def fingerprints(self) -> dict[str | None, Fingerprint]:
        """By component, with the whole model under `None`. Ask before the model's first call, which may fill caches."""
        digests = TensorDigests()
        parts: dict[str | None, Part] = {None: Part(self.subject.model)} | dict(self.subject.parts)
        return {name: fingerprint(part.module, part.unused, digests) for name, part in parts.items()}


#: A worker serves one model. Processes forked from it find it loaded.
_loaded: list[Loaded] = []
_for_life = contextlib.ExitStack()


def load_once(source: Source) -> Loaded:
    if not _loaded:
        _loaded.append(Loaded(_load(source)))
    return _loaded[0]


def _load(source: Source) -> Subject:
    # Sums depend on the number of threads, and samples must not depend on how a step was scheduled.
    torch.set_num_threads(cgroup.cpus())
    sys.path.append(str(source.root))
    imported_files.bypass_bytecode()
    try:
        load = family_named(source.recipe).load
        reference.seed_everything(source.config.seed)
        subject = load(source)
    except (EnginesmithError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"the {source.recipe} recipe cannot load the model: {summary(error)}{blame(error)}",
            "Check the model's files. pipeline.log has the whole traceback.",
        ) from error
    if not isinstance(subject, Subject):
        raise InputError(f"the recipe {source.recipe} returned a {type(subject).__name__}, not a Subject.")
    return _for_life.enter_context(made_ready(subject, source))


@contextlib.contextmanager
def made_ready(subject: Subject, source: Source) -> Iterator[Subject]:
    """A recipe's model as the reference, divided into its components."""
    if not subject.parts:
        subject = _split(subject, source.config.components or subject.components)
    elif source.config.components not in ([], list(subject.parts)):
        raise InputError(
            f"the recipe {source.recipe} has the components {listing(subject.parts)}.", "Remove `components`."
        )
    if source.kv_cache and not any(axis.after for axis in subject.axes.values()):
        raise InputError(
            f"kv_cache is set, but the recipe {source.recipe} has none.",
            "Leave it out, or give a transformers model that generates text with --model.",
        )
    reference.prepare(subject)
    with contextlib.ExitStack() as stack:
        for module in (subject.model, *(part.module for part in subject.parts.values())):
            stack.enter_context(without_wrappers(module))
        stack.enter_context(without_kv_cache(subject.model))
        if source.model.sample:
            subject = dataclasses.replace(reference.in_one_precision(subject), has_users_sample=True)
        if source.config.state.is_declared:
            subject = with_explicit_state(subject, source.config.state)
        if source.config.labels:
            subject = dataclasses.replace(subject, labels=source.config.labels)
        if source.config.has_steps:
            subject = with_steps(subject, source)
        yield subject


def _split(subject: Subject, paths: Sequence[str]) -> Subject:
    """Make the listed submodules the components, or else the whole model."""
    model = unwrapped(subject.model)
    is_whole = not paths or (list(paths) == ["model"] and "model" not in torch_private.children_of(model))
    named = {"model": ""} if is_whole else {path: path for path in paths}
    modules = {}
    for name, path in named.items():
        with contextlib.suppress(AttributeError):
            modules[name] = submodule(model, path)
        if name not in modules or not name or any(character in name for character in "/\\:"):
            raise InputError(
                f"the model has no submodule '{path}' to serve as a component."
                f"{nearest(path, dict(model.named_modules()))}",
                f"Its submodules are {listing(dict(model.named_children())) or 'none'}.",
            )
    for outer, inner in itertools.permutations(named, 2):
        if inner.startswith(f"{outer}.") or modules[outer] is modules[inner]:
            raise InputError(f"the component {inner} is {outer} or lies inside it.", "List only one of them.")
    parts = {name: Part(module) for name, module in modules.items()}
    return dataclasses.replace(subject, model=model, parts=parts, wiring={"kind": "submodules", "paths": named})
