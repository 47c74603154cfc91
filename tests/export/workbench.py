"""The exporter's real steps on a loaded model, in this process: record, trace, write, verify, and build for RTX."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pydantic import TypeAdapter

from pipeline.backends.onnxruntime import OnnxRuntimeBackend
from pipeline.backends.protocol import LoadOptions
from pipeline.backends.tensorrt.builder import build_engine
from pipeline.backends.tensorrt.targets import plan_target
from pipeline.config import Config, TensorRTConfig
from pipeline.contract.files import FileRecord, Span, folder_spans
from pipeline.contract.metadata import key_of_axis
from pipeline.contract.profiles import derive_profile
from pipeline.contract.tensors import axes_of
from pipeline.errors import EnginesmithError, VerificationError
from pipeline.export import capture
from pipeline.export.axes import sample_sizes
from pipeline.export.subject import Axis, Subject
from pipeline.export.summary import ModelSummary
from pipeline.export.survey import survey
from pipeline.recipes import loading
from pipeline.runtime.attach import attached
from pipeline.runtime.component import LoadedComponent
from pipeline.stages import export
from pipeline.stages.capture import Captured
from pipeline.steps import data_of
from pipeline.store.cache import Entry
from pipeline.store.output import Stored
from pipeline.store.samples import read_samples
from pipeline.verify.divergence import locate_fault
from pipeline.verify.replay import verify_component
from pipeline.verify.whole import verify_whole
from pipeline.wiring import structure
from pipeline.wiring.calls import without_kv_cache

#: For a model that an older torch cannot export. It must then be refused, not built wrong.
NEEDS_RECENT_TORCH = pytest.mark.xfail(torch.__version__ < "2.13", reason="needs torch 2.13", raises=EnginesmithError)
LENGTH = {"length": {"min": 1, "opt": 5, "max": 24}}
TWO_LENGTHS = LENGTH | {"other": {"min": 1, "opt": 5, "max": 12}}


def rows(batch_size, length):
    return {"x": torch.randn(batch_size, length, 6)}


def masked(batch_size, length):
    mask = torch.rand(batch_size, length) < 0.7
    mask[:, -1] = True
    return {**rows(batch_size, length), "mask": mask}


def tokens(batch_size, length):
    return {"x": torch.randint(0, 9, (batch_size, length))}


def two_sequences(batch_size, length, other):
    return {**rows(batch_size, length), "y": torch.randn(batch_size, other, 6)}


class Formula(torch.nn.Module):
    """A model from a function of its layers and its inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in {"mix": torch.nn.Linear(6, 6), **layers}.items():
            setattr(self, name, layer)

    def forward(self, **inputs):
        return self.function(self, **inputs)


@dataclass
class Exported:
    subject: Subject
    folder: Path
    metadata: dict
    specs: dict
    runs: dict
    comparisons: dict

    def attach(self):
        return attached(self.subject.model, self.metadata, self.specs, self.runs)

    def assert_matches(self, **sizes):
        """Compare the attached model with PyTorch at these sizes, by another measure than the product's own."""
        inputs = capture.draw(self.subject, self.metadata["batch_size"], sizes)
        expected = structure.flatten_result(capture.call_model(self.subject, inputs))[0]
        with self.attach():
            actual = structure.flatten_result(capture.call_model(self.subject, inputs))[0]
        assert actual.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(
                actual[name], expected[name].detach(), rtol=1e-3, atol=1e-4, err_msg=f"{name} at {sizes}"
            )


def run_module(folder, model, sample=rows, axes=LENGTH, **settings):
    offered = {name: Axis(each["opt"] if isinstance(each, dict) else each) for name, each in axes.items()}
    return run_subject(folder, Subject(model, sample, offered), axes=axes, **settings)


def assert_exports(folder, model, sample=rows, axes=LENGTH, **settings):
    """The model builds for RTX, and its graphs match PyTorch at every size of each axis."""
    exported = run_module(folder, model, sample, axes, **settings)
    usual = {name: axis["opt"] for name, axis in axes.items()}
    for name, axis in axes.items():
        for size in range(axis["min"], axis["max"] + 1, axis.get("step", 1)):
            exported.assert_matches(**usual | {name: size})
    return exported


def run_subject(folder, subject, *, engine=True, **settings):
    config = Config.model_validate({"batch_size": 2, **settings})
    if not subject.parts:
        subject = loading._split(subject, config.components)
    loading._make_reference(subject.model)
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with without_kv_cache(subject.model):
            return _run(Path(folder), subject, config, engine)
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def _run(folder, subject, config, engine):
    # Each real step is a fork of the process that loaded the model, so what one does to it never reaches the next.
    (folder / "trace").mkdir(parents=True)
    prints = loading.Loaded(subject).fingerprints
    summary = data_of(_entry(folder, survey(copy.deepcopy(subject), prints, config, folder)), ModelSummary)
    files = {path.name: Stored(path, FileRecord(Span.of(path).size, "")) for path in folder.glob("*.safetensors")}
    source = SimpleNamespace(is_declared=True, has_code=True)
    captured = Captured(
        SimpleNamespace(load=lambda: copy.deepcopy(subject), source=source, fingerprints=lambda: prints),
        summary,
        {},
        files,
    )
    metadata = {
        "batch_size": summary.batch_size,
        "wiring": summary.wiring,
        **{key_of_axis({}, name): axis.opt for name, axis in summary.ranges.items()},
        "axis_ranges": {name: [axis.min, axis.max] for name, axis in summary.ranges.items()},
        "axis_steps": {name: axis.step for name, axis in summary.ranges.items()},
    }
    result = Exported(subject, folder, metadata, {}, {}, {})
    for name, part in subject.parts.items():
        traced = _entry(folder / "trace", export._trace(captured, summary.components[name].spec, folder / "trace"))
        outputs = export._export(captured, summary.components[name].spec, traced, {}, folder)
        spec, spans = replace(summary.components[name].spec, outputs=outputs), folder_spans(folder)
        if engine:
            options = TensorRTConfig(gpus=["sm89"])
            target, profile = plan_target("tensorrt-rtx", options), derive_profile(metadata, spec.inputs)
            build_engine(spec, folder / spec.onnx, profile, folder / spec.engine, target, options)
        session = OnnxRuntimeBackend().load(spec, spec.onnx, spans, LoadOptions(literal=True))
        result.specs[name], result.runs[name] = spec, LoadedComponent(spec, metadata, session).run
        samples, ranges = (
            read_samples(spans[spec.samples]),
            {axis: summary.ranges[axis] for axis in axes_of(spec.inputs)},
        )
        try:
            result.comparisons[name] = verify_component(spec, result.runs[name], samples, ranges, {})
        except VerificationError as error:
            raise VerificationError(f"{error}\n{locate_fault(part.module, spec, spans, samples, {})}") from error
    plan = sample_sizes({axis: summary.ranges[axis] for axis in summary.sampled_axes})[:3]
    result.comparisons[None] = verify_whole(subject, metadata, result.specs, result.runs, plan, config.seed)
    return result


def _entry(folder, data):
    return Entry(folder, {}, TypeAdapter(type(data)).dump_python(data, mode="json"))
