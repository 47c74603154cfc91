"""`kill -9` at each write and rename in turn."""

import itertools
import shutil

import pytest

from pipeline.contract.bundle import check_folder


def crash_at_each_write(project, tmp_path, restored, stride=1):
    """Go from the old bundle to the new one, dying some writes later each time. Returns the writes of a whole run."""
    old = project.published()
    for name in restored:
        shutil.copytree(project / name, tmp_path / "saved" / name)
    harmless = project.fault("")  # On one import path throughout, no run has to load the model again.
    project.build(env=harmless).assert_ok()
    new, alike = project.published(), project.repeatable()
    assert new["engines"] != old["engines"]

    for point in itertools.count(1, stride):
        for name in restored:
            shutil.rmtree(project / name)
            shutil.copytree(tmp_path / "saved" / name, project / name)
        counter = tmp_path / f"writes-{point}"
        result = project.build(env=project.fault(f"crash:{point}") | {"FAULT_COUNTER": str(counter)})
        if result.status == 0:
            return counter.read_text().splitlines()
        assert result.status == -9, result.stderr
        left, last = project.published(), counter.read_text().splitlines()[-1]
        assert left["onnx"] in (old["onnx"], new["onnx"]), f"onnx/ is torn after {last}"
        if left["engines"] != old["engines"]:
            # An engine that was built again may have other bytes.
            check_folder(project / "out/engines")
            assert project.repeatable() | {"onnx": new["onnx"]} == alike, f"engines/ is torn after {last}"
        project.build(env=harmless).assert_ok()
        assert project.repeatable() == alike
        assert not (project / "out/displaced").exists()
        assert not list((project / "out").rglob("*.partial"))


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_the_bundle_is_whole_wherever_publishing_is_cut_short(project, tmp_path, stride):
    project.write_weights(head=1)
    writes = crash_at_each_write(project, tmp_path, ["out"], stride)
    assert sum(write.startswith("os.rename") and write.endswith(".new") for write in writes) == 2


@pytest.mark.slow
def test_the_bundle_is_whole_wherever_a_rebuild_is_cut_short(project, tmp_path):
    project.write_weights(head=1)
    writes = crash_at_each_write(project, tmp_path, ["out", "cache"])
    assert any("/files/" in write and write.endswith("head.engine") for write in writes)
