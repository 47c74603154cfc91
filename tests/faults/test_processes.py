"""Steps that crash, hoard or hang, and runs that are stopped."""

import signal

import psutil
import pytest

from tests.support import finish, wait_for


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_segfault_in_the_second_build_keeps_the_first_and_status_tells(project):
    before = project.published()
    project.write_weights(encoder=1, head=1)
    failed = project.build(env=project.fault("segfault:head.engine")).assert_fails(1, "build head", "SIGSEGV")
    assert list(failed.steps("failed")) == ["build head"]
    assert failed.json["bundle"] is None
    assert project.published() == before
    assert "Segmentation fault" in (project / "out/pipeline.log").read_text()

    status = project.run("status", "out", "--json").assert_ok().json
    assert status["state"] == "failed"
    assert [step["component"] for step in status["steps"] if step["status"] == "failed"] == ["head"]
    following = {(step["stage"], step["component"]): step for step in status["next"]["steps"]}
    assert following["build", "encoder"]["status"] == "cached"
    assert following["build", "head"]["reason"].startswith("would run")

    assert list(project.build().assert_ok().steps("ran")) == ["stamp", "build head", "bundle", "check"]
    assert "Segmentation fault" in (project / "out/pipeline.log").read_text()


@pytest.mark.parametrize(
    ("fault", "limit", "words"), [("hoard", "memory_mb=700", "limits.memory_mb"), ("hang", "seconds=8", "time limit")]
)
def test_a_step_beyond_its_limit_is_stopped_and_named(project, fault, limit, words):
    before = project.published()
    arguments = ("--steps", "build", "--force", "build", "--jobs", "1", "--set", f"limits.{limit}")
    result = project.build(*arguments, config=None, env=project.fault(f"{fault}:head.engine"))
    result.assert_fails(1, "build head", words)
    assert "build encoder" in result.steps("ran")
    assert project.published() == before


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_stopped_run_leaves_the_old_bundle_and_no_child_and_resumes(project, number, status):
    before = project.published()
    project.write_weights(head=1)
    run = project.start(env=project.fault("hang:head.onnx.data"))
    wait_for((project / "struck").exists)
    children = psutil.Process(run.pid).children(recursive=True)
    assert len(children) >= 2, "the model's host, and the worker that it forked"
    run.send_signal(number)
    result = finish(run).assert_fails(status)
    wait_for(lambda: all(map(is_gone, children)), seconds=10)
    assert project.published() == before
    if number == signal.SIGKILL:
        assert project.run("status", "out", "--json").json["state"] == "killed"
    else:
        assert result.json["ok"] is False
    if number != signal.SIGTERM:
        assert "export head" in project.build().assert_ok().steps("ran")
        assert project.published() != before
