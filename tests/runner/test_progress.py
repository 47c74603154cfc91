"""The lines of progress, on a clock that the test moves."""

import logging
from types import SimpleNamespace

import pytest

from pipeline.runner import progress
from pipeline.runner.progress import Progress, Timing, Work
from pipeline.runner.report import FIRST_TIME


@pytest.fixture(autouse=True)
def clock(monkeypatch, caplog):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    caplog.set_level(logging.INFO, "pipeline")
    return clock


def start(lines, title, name="build", reason=FIRST_TIME, *, is_component=True, **known):
    lines.expect(title, is_component=is_component)
    lines.start(title, work := Work(name, reason, **known))
    return work


def finish(lines, title, work, seconds, status="ran"):
    work.status, work.seconds = status, seconds
    lines.end(title)


def test_a_log_gets_one_line_for_a_component_that_had_work_with_what_changed(caplog):
    lines = Progress()
    lines.expect("cached", is_component=True)
    lines.end("cached")
    export, build = start(lines, "head", "export"), start(lines, "head", "build", "profile changed")
    finish(lines, "head", export, 1.25)
    assert caplog.messages == []
    finish(lines, "head", build, 150)
    finish(lines, "encoder", start(lines, "encoder"), 3, "failed")
    for title, seconds in (("stamp", 0.1), ("check", 12)):
        finish(lines, title, start(lines, title, title, is_component=False), seconds)
    assert caplog.messages == [
        "head: export 1.2 s, build 2.5 min (profile changed)",
        "encoder: build failed",
        "check: 12.0 s",
    ]


def test_a_log_hears_of_a_long_step_ever_less_often_but_every_five_minutes(clock, caplog):
    lines = Progress()
    start(lines, "llm")
    for clock.now in range(1100):
        lines.tick()
    times = ["30 s", "60 s", "2 min", "4 min", "8 min", "13 min", "18 min"]
    assert caplog.messages == [f"llm: build {each} so far" for each in times]


@pytest.mark.parametrize(
    ("known", "shown"),
    [
        ({"size": 5000, "last": Timing(5000, 50)}, "about 30 s left"),
        ({"size": 150, "scales": True}, "about 70 s left"),
        ({"size": 150, "scales": True, "last": Timing(150, 25)}, "about 5 s left"),
        ({"size": 5000, "last": Timing(5000, 15)}, "20 s so far"),
        ({"size": 5000, "last": Timing(90000, 600)}, "20 s so far"),
        ({"size": 5000, "scales": True}, "20 s so far"),
        ({"size": 150, "scales": True, "name": "verify"}, "20 s so far"),
        ({"size": 150}, "20 s so far"),
    ],
    ids=["last run", "sibling", "both", "overdue", "another model", "unlike size", "another stage", "no own size"],
)
def test_the_time_left_is_shown_only_with_a_basis(clock, known, shown):
    drawn = []
    lines = Progress(drawn.append)
    finish(lines, "vit", start(lines, "vit", size=100, scales=True), 60)
    work = start(lines, "encoder", **known)
    clock.now = 20
    lines.tick()
    assert drawn == [["vit      done in 60.0 s", f"encoder  {work.name} {shown}"]]


def test_a_display_names_only_the_steps_under_way_and_the_most_telling_reason():
    drawn = []
    lines = Progress(drawn.append)
    trace = start(lines, "llm", "trace", "its inputs are not known", is_part=True)
    lines.tick()
    lines.expect("llm", is_component=True)
    finish(lines, "llm", trace, 5)
    lines.tick()
    start(lines, "llm", "export", "weights changed")
    lines.tick()
    assert drawn == [
        ["llm  trace 0 s so far (its inputs are not known)"],
        ["llm  waiting (its inputs are not known)"],
        ["llm  export 0 s so far (weights changed)"],
    ]


def test_a_crowded_display_keeps_the_lines_with_work_under_way():
    drawn = []
    lines = Progress(drawn.append)
    start(lines, "slow")
    for number in range(30):
        finish(lines, str(number), start(lines, str(number)), 1)
    lines.tick()
    assert drawn == [["slow  build 0 s so far"]]
