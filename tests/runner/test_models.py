"""Models that are unlike the small project: very large, or with a derived axis."""

import json

import pytest

from tests.support import ROOT, Project

MODEL = """\
import torch


def build():
    return torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(33)))


def sample(batch_size, rows):
    return {"input": torch.randn(batch_size, rows, 4096)}
"""


@pytest.mark.slow
def test_a_component_beyond_protobufs_two_gigabytes_builds_and_verifies(tmp_path):
    project = Project(tmp_path)
    (project / "model.py").write_text(MODEL)
    (project / "config.yaml").write_text(
        "model: {factory: 'model.py:build', sample: 'model.py:sample'}\naxes: {rows: [1, 2, 4]}"
    )
    assert project.build("--backend", "tensorrt-rtx").assert_ok().json["verification"] != "none"
    assert (project / "out/engines/model.engine").stat().st_size > 2**31
    project.run("cache", "prune", "--cache-dir", "cache").assert_ok()


@pytest.mark.slow
def test_the_tagger_example_builds_with_a_derived_axis_and_two_precisions(tmp_path):
    Project(tmp_path).build(config=ROOT / "configs/tagger/config.yaml").assert_ok()
    built = json.loads((tmp_path / "out/engines/manifest.json").read_text())["components"]
    assert [each["precision"] for each in built.values()] == ["fp32", "fp16"]
    assert built["encoder"]["profile"] == {"src": {"min": [2, 3, 64], "opt": [2, 49, 64], "max": [2, 199, 64]}}
