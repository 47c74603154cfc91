"""A pytest plugin: which tests may skip.

A module that needs lerobot's environment is left out of a run that does not ask for such tests. With `--no-skips`,
any other skip is a failure, unless the test needs a GPU.
"""

import pytest

#: Only .venv-gr00t has these. timm is there because it needs torchvision.
OF_LEROBOT = ("lerobot", "timm", "torchvision")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips, unless it needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if not report.skipped:
        return report
    needs_lerobot = any(f"could not import '{name}'" in reason_of(report) for name in OF_LEROBOT)
    if needs_lerobot and "not lerobot" in collector.config.option.markexpr:
        return pytest.CollectReport(report.nodeid, "passed", None, [])
    if collector.config.option.no_skips:
        fail(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = hasattr(report, "wasxfail") or item.get_closest_marker("gpu")
    if report.skipped and item.config.option.no_skips and not may_skip:
        fail(report)
    return report


def reason_of(report):
    _file, _line, reason = report.longrepr
    return reason


def fail(report):
    report.longrepr = f"A skip is a failure with --no-skips. {reason_of(report)}"
    report.outcome = "failed"
