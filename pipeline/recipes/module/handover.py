"""Handing a module to the workers, and showing that their copy is the model that the caller has."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pipeline import compare
from pipeline.config import Config
from pipeline.contract.tensors import format_sizes
from pipeline.errors import InputError, summary
from pipeline.export import precision, reference
from pipeline.export.frames import blame
from pipeline.family.source import Source
from pipeline.family.subject import Subject
from pipeline.loading import user_functions, user_steps
from pipeline.recipes.module import MODULE_FILE, pickling
from pipeline.recipes.module.examples import Examples, as_arguments, examples_of
from pipeline.store.samples import Arrays
from pipeline.wiring import structure
from pipeline.wiring.buffers import preserved
from pipeline.wiring.calls import without_kv_cache
from pipeline.wiring.wrappers import unwrapped, without_wrappers

#: Some inputs, and what the module gives for them in the caller's process.
_ANSWER_FILE = "answer.pickle"


def give(model: object, sample: object, config: Config, scratch: Path) -> dict[str, object]:
    """Store a module and its sample in a folder, and return the config keys that lead to them.

    Only a copy is ever run. Raises `InputError` if the module cannot be pickled, or does not take its examples.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}.", "Give a torch.nn.Module, a path or a hub id.")
    if sample is None and not (config.preprocess or (config.model and config.model.sample)):
        raise InputError(
            "a module needs inputs to run on.", "Pass sample: one example, a list of examples, or a function."
        )
    model = unwrapped(model)
    folder = scratch / type(model).__name__
    folder.mkdir()
    keys: dict[str, object] = {"model.recipe": "module", "model.path": str(folder)}
    keys |= dict.fromkeys(("model.factory", "model.weights", *["model.sample"] * (sample is not None)))
    if not (sample is None or callable(sample)):
        sample = examples_of(model, sample)
        if config.batch_size is None and not config.matrix.batch_size:
            keys["batch_size"] = sample.batches[0]
    pickling.save(folder / MODULE_FILE, model, sample)
    with _apart():
        copy, examples = _copy(Source("module", folder, config, Path.cwd()))
        if examples:
            _assert_takes(copy, examples)
        try:
            inputs = reference.draw(copy, 1, {name: axis.opt for name, axis in copy.axes.items()})
        except InputError:
            return keys  # Recording finds sizes that it takes, or says what is wrong.
        with (folder / _ANSWER_FILE).open("wb") as file:
            pickling.dump((inputs, _answer(copy, inputs)), file)
    return keys


def take(source: Source) -> Subject:
    """A worker imports code from its files. The caller's may have been patched, or be older than those."""
    assert source.folder is not None
    if (source.folder / _ANSWER_FILE).exists():
        inputs, expected = pickling.load(source.folder / _ANSWER_FILE)
        with _apart():
            actual = _answer(_copy(source)[0], inputs)
        limits = compare.limits_for("tf32")
        if actual.keys() != expected.keys() or any(
            limits.breach(compare.measure(np.nan_to_num(actual[name]), np.nan_to_num(expected[name])))
            for name in actual
        ):
            raise InputError(
                "the module gives another result in a new process. Its code was edited since it was imported, or a "
                "class or global of an imported file was changed as the program ran.",
                "Restart Python after an edit. Make other changes in the file, or on the module itself.",
            )
    return dataclasses.replace(_copy(source)[0], has_users_sample=True)


def _copy(source: Source) -> tuple[Subject, Examples | None]:
    assert source.folder is not None
    model, sample = pickling.load(source.folder / MODULE_FILE)
    reference.widen(model).eval()
    if isinstance(sample, Examples):
        subject = Subject(model, sample, sample.axes)
    elif sample is None and not (source.config.model and source.model.sample):
        subject = Subject(model, user_steps.needed_sample(source.config, model))
    else:
        sample = sample or user_functions.resolve("sample", str(source.model.sample))
        subject = Subject(
            model, functools.partial(_named, model, sample), user_functions.axes_of_sample(sample, source)
        )
    with without_wrappers(model):
        return reference.in_one_precision(subject), sample if isinstance(sample, Examples) else None


def _named(model: nn.Module, sample: Callable[..., object], /, *args: object, **sizes: int) -> Any:
    return as_arguments(model, sample(*args, **sizes))


def _assert_takes(subject: Subject, examples: Examples) -> None:
    """Otherwise each range would be narrowed, perhaps to one that leaves examples out."""
    usual = {name: axis.opt for name, axis in subject.axes.items()}
    for sizes in (usual, *(usual | {name: min(examples.sizes[name])} for name in usual)):
        try:
            _call(subject, reference.draw(subject, examples.batches[0], sizes))
        except Exception as error:
            raise InputError(
                f"the module fails on its examples at {format_sizes(sizes)}, in fp32 on the CPU: "
                f"{summary(error)}{blame(error)}",
                "Check that forward takes them. If a size or a value follows from another size, pass sample as a "
                "function: sample(batch_size, **axes).",
            ) from error


def _call(subject: Subject, inputs: Mapping[str, object]) -> object:
    with without_wrappers(subject.model), without_kv_cache(subject.model), preserved(subject.model):
        return reference.call_model(subject, inputs)


def _answer(subject: Subject, inputs: Mapping[str, object]) -> Arrays:
    """Empty where the call fails. If it does so in both processes, recording says why."""
    _seed()
    try:
        return precision.stored(structure.flatten_result(_call(subject, inputs))[0])
    except Exception:  # noqa: BLE001
        return {}


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """Compute in plain fp32 on the CPU, whatever the program has set, and leave its generators as they were."""
    states = random.getstate(), np.random.get_state()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        ):
            _seed()
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _seed() -> None:
    """`torch.manual_seed` would reach the generators of the GPUs too."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
