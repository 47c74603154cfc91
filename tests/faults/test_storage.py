"""Damaged files, full disks, other runs, and the user's own files."""

import json
import shutil
import subprocess

import pytest

from tests.support import Project, finish, snapshot, wait_for

REBUILD = ("--steps", "build,verify")


def mounted(script):
    """A command prefix that first mounts something, in a namespace of its own."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "mount -t tmpfs none /mnt"], check=False).returncode:
        pytest.skip("no mount namespace can be made here")
    return [*prefix, f'{script} && exec "$@"', "sh"]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_full_cache_disk_is_named_and_publishes_nothing(project):
    before = project.published()
    result = project.build(*REBUILD, config=None, prefix=mounted("mount -t tmpfs -o size=200k none cache"))
    result.assert_fails(1, "disk is full")
    assert project.published() == before


def test_a_full_output_disk_leaves_the_old_bundle_and_nothing_half_written(project):
    shutil.move(project / "out", project / "saved")
    (project / "out").mkdir()
    size = sum(-(-path.stat().st_size // 4096) * 4 for path in (project / "saved").rglob("*") if path.is_file()) + 100
    prefix = mounted(f"mount -t tmpfs -o size={size}k none out && cp -a saved/. out")
    prefix[-2] = prefix[-2].replace('exec "$@"', '{ "$@"; status=$?; cp -a out after; exit $status; }')
    project.build(*REBUILD, "--force", "bundle", config=None, prefix=prefix).assert_fails(1, "disk is full")
    assert project.published("after") == project.published("saved")
    assert not (project / "after/.enginesmith/engines.new").exists()


@pytest.mark.parametrize("folder", ["out", "cache"])
def test_a_read_only_folder_is_named(project, folder):
    before = snapshot(project / "out")
    prefix = mounted(f"mount --bind {folder} {folder} && mount -o remount,bind,ro {folder}")
    project.build(prefix=prefix).assert_fails(1, "read-only", folder)
    assert snapshot(project / "out") == before


def test_damaged_cache_files_are_rebuilt_and_none_reaches_the_bundle(project):
    before = project.repeatable()
    for path in (project / "cache").rglob("head.engine"):
        flip(path)
        damaged = path.read_bytes()
    for path in (project / "cache").rglob("encoder.onnx.data"):
        path.write_bytes(path.read_bytes()[:100])
    result = project.build().assert_ok()
    # An engine that is built again may have other bytes, and is then published again.
    ran = {step: reason for step, reason in result.steps("ran").items() if step not in ("bundle", "check")}
    assert set(ran) == {"export encoder", "build head"}
    assert all("damaged" in reason for reason in ran.values())
    assert "damaged" in (project / "out/pipeline.log").read_text()
    assert project.repeatable() == before
    assert (project / "out/engines/head.engine").read_bytes() != damaged


def test_check_names_each_altered_swapped_or_added_file_and_build_repairs_it(project):
    project.build().assert_ok()
    before, engines = project.published(), project / "out/engines"

    def edit_manifest():
        manifest = json.loads((engines / "manifest.json").read_text())
        (engines / "manifest.json").write_text(json.dumps(manifest | {"verification": "engine"}))

    for name, damage in (
        ("head.engine", lambda: flip(engines / "head.engine")),
        ("head.engine", lambda: shutil.copy(engines / "encoder.engine", engines / "head.engine")),
        ("encoder.engine", (engines / "encoder.engine").unlink),
        ("manifest.json", edit_manifest),
        ("manifest.json", (engines / "manifest.json").unlink),
        ("extra.engine", lambda: (engines / "extra.engine").write_text("mine")),
    ):
        damage()
        project.run("check", "out/engines").assert_fails(3, name)
        assert list(project.build().assert_ok().steps("ran")) == ["bundle", "check"]
        assert project.published() == before
    assert (project / "out/displaced/engines/extra.engine").read_text() == "mine"


@pytest.mark.parametrize("name", ["engines/mine.engine", "onnx/mine.onnx", "engines", "report.json", "report.html"])
def test_the_users_own_file_is_never_overwritten(tmp_path, name):
    project = Project.create(tmp_path)
    for path in (project / "out" / name, project / "out/notes.txt"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    project.build().assert_fails(2, name.partition("/")[0], "-o")
    assert (project / "out" / name).read_text() == (project / "out/notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_runs_on_one_cache_and_one_output_end_right_while_the_cache_is_pruned(project):
    project.write_weights(encoder=1, head=1)
    runs = [project.start(output=output) for output in ("out", "out", "other")]
    wait_for(lambda: "export head: done" in (project / "out/pipeline.log").read_text() or runs[0].poll() is not None)
    removed = 0
    while any(run.poll() is None for run in runs):
        removed += project.run("cache", "prune", "--cache-dir", "cache", "--json").assert_ok().json["removed_entries"]
    for run in runs:
        finish(run).assert_ok()
    assert removed
    assert project.repeatable("out") == project.repeatable("other")
    project.run("check", "out/engines").assert_ok()


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1000\n"


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("weights.safetensors", lambda _: LFS_POINTER, "Git LFS pointer"),
        ("weights.safetensors", lambda data: data[:-10], "truncated"),
        ("out/onnx/head.onnx.data", lambda _: LFS_POINTER, "Git LFS pointer"),
        ("out/onnx/head.onnx", lambda data: data[:-10], "truncated"),
        ("out/onnx/export_metadata.json", lambda data: data[:-10], "cut short"),
    ],
)
def test_a_pointer_or_a_truncated_file_is_bad_input(project, file, content, words):
    (project / file).write_bytes(content((project / file).read_bytes()))
    before = project.published()
    result = project.build(*REBUILD, config=None) if file.startswith("out") else project.build()
    result.assert_fails(2, words, file.rpartition("/")[2])
    assert project.published() == before


def test_a_missing_shard_is_named(project):
    index = {"weight_map": {"a": "weights.safetensors", "b": "second.safetensors"}}
    (project / "index.json").write_text(json.dumps(index))
    project.build("--set", "model.weights=index.json").assert_fails(2, "shard", "missing", "second.safetensors")


def test_a_manifest_that_names_a_file_outside_its_bundle_is_refused(project):
    path = project / "out/engines/manifest.json"
    manifest = json.loads(path.read_text())
    manifest["files"]["../onnx/export_metadata.json"] = manifest["files"]["export_metadata.json"]
    path.write_text(json.dumps(manifest))
    project.run("check", "out/engines").assert_fails(3, "outside the bundle", "../onnx")


def test_the_cache_is_trimmed_to_its_bound_but_keeps_what_the_run_used(project):
    def entries():
        return project.run("cache", "info", "--cache-dir", "cache", "--json").json["entries"]

    before, tiny = entries(), {"ENGINESMITH_CACHE_MAX_GIB": "1e-9"}
    result = project.build("--force", "build", env=tiny).assert_ok()
    assert "old entries were removed" in result.stderr
    assert 0 < entries() < before
    assert project.build(env=tiny).assert_ok().steps("ran") == {}
    project.build(env={"ENGINESMITH_CACHE_MAX_GIB": "40G"}).assert_fails(2, "ENGINESMITH_CACHE_MAX_GIB", "40G")
