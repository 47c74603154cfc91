import dataclasses
import os
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from pipeline import TensorSpec
from pipeline.config import ModelConfig
from pipeline.runner import outcome
from pipeline.runner.report import Report, StepReport
from pipeline.runner.reports import junit, page
from pipeline.runtime.contents import open_bundle
from tests.support import enginesmith

HOSTILE = '"><script>document.title="ran"</script><img src=x onerror="document.title=1">\x1b&'


@pytest.fixture
def report(built):
    """A real manifest, with markup wherever a user's text can stand."""
    contents = open_bundle(built / "cpu/engines")
    manifest, tensor = contents.manifest, TensorSpec(HOSTILE, "float32", (2, HOSTILE))
    head = dataclasses.replace(manifest.components["head"], outputs=(tensor,))
    whole = {**manifest.whole_model, "dimensions": {HOSTILE: {HOSTILE: 0.25, "gripper": 0.5}}}
    manifest = dataclasses.replace(manifest, components={HOSTILE: head}, whole_model=whole)
    steps = (StepReport("build", HOSTILE, "failed", HOSTILE, 2.0), StepReport("check", None, "skipped", "why"))
    texts = {"bundle": HOSTILE, "error": HOSTILE, "model": HOSTILE, "notes": (HOSTILE,)}
    return Report(ok=False, steps=steps, manifest=manifest, metadata=contents.metadata, **texts)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, name, attributes):
        self.tags.append(name)
        self.attributes |= {key for key, _ in attributes}

    def handle_data(self, data):
        self.text += data


def assert_inert_and_complete(shown):
    assert not {"script", "img", "link"} & set(shown.tags)
    assert not {"src", "onerror"} & shown.attributes
    assert '<script>document.title="ran"</script>' in shown.text
    assert "gripper" in shown.text
    assert shown.tags.count("circle") > 6


def test_users_text_stays_text_and_nothing_is_loaded(report):
    assert_inert_and_complete(Page(page.render(Report(ok=False, variants={HOSTILE: report})).decode()))


def test_a_real_browser_shows_the_same(report, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("no Chromium is installed")
    (tmp_path / "report.html").write_bytes(page.render(report))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = [browser, *flags.split(), "--disable-component-update", f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    dom = subprocess.run(
        [*command, "--dump-dom", (tmp_path / "report.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    ).stdout
    assert "<title>ran</title>" not in dom
    assert_inert_and_complete(Page(dom))


def test_a_builds_page_has_each_step_with_its_reason(built):
    shown = Page((built / "out/report.html").read_text())
    assert all(words in shown.text for words in ("export encoder", "build head", "not done before", "seq_len", "MiB"))


def test_a_builds_page_names_the_model_and_shows_tensors_and_ranges(built):
    text = " ".join(Page((built / "out/report.html").read_text().replace("<td", " <td")).text.split())
    assert "model.py:Net: passed" in text
    assert "encoder in x float32 [2, seq_len, 8] seq_len 1..40, usually 6 out" in text
    assert str(built.folder) not in text


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ({"path": "org/model"}, "org/model"),
        ({"path": "/home/me/tuned/sub/.."}, "tuned"),
        ({"factory": "/home/me/net.py:Net.small"}, "net.py:Net.small"),
        ({"factory": "nets.vision:build"}, "nets.vision:build"),
    ],
)
def test_a_models_name_has_no_absolute_path(model, name):
    assert outcome._model_name(ModelConfig(**model)) == name


def test_a_compiled_template_is_used_unless_it_is_damaged(report, tmp_path, monkeypatch):
    first = page.render(report, tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes().replace(b"Components", b"Compromise"))
    assert page.render(report, tmp_path) == first
    monkeypatch.delattr("jinja2.Environment.compile")
    assert page.render(report, tmp_path) == first


def test_junit_stays_well_formed(report, tmp_path):
    junit.write(tmp_path / "junit.xml", report)
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("skipped")) == ("2", "1", "1")
    assert "<script>" in suite.find("testcase/failure").text


def test_a_run_that_fails_before_any_step_is_red_in_junit(tmp_path):
    enginesmith("build", "absent.yaml", "--junit", "results/junit.xml", cwd=tmp_path).assert_fails(2)
    assert "absent.yaml" in ElementTree.parse(tmp_path / "results/junit.xml").find("*/testcase/failure").text
