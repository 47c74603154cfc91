"""Which changes to a GR00T policy break the robot's program, from the files that its bundle would carry."""

import importlib.util
import math
import shutil

import numpy as np
import pytest

from pipeline.config import load_config
from pipeline.contract.validation import REQUIRED_EXPORT_METADATA_KEYS
from pipeline.family import registry
from pipeline.recipes.gr00t.export.subject import load
from tests.handmade import component
from tests.releases import breaks, carrying, edit_json
from tests.support import enginesmith

TAG = "new_embodiment"
needs_lerobot = pytest.mark.skipif(not importlib.util.find_spec("lerobot"), reason="lerobot is not installed")


def release(folder, model, letterbox=False, **settings):
    subject = load(registry.locate(*load_config({"model": str(model), "gr00t": settings})))
    files = {name: data for name, data in subject.files.items() if isinstance(data, bytes)}
    metadata = dict.fromkeys(set(REQUIRED_EXPORT_METADATA_KEYS) - {"precision", "batch_size"}, 6)
    metadata |= {"sa_seq_len": 7, "embodiment_tag": TAG, "vit_grid_thw": [[1, 16, 16]] * 3, "letterbox": letterbox}
    return carrying(folder, files, recipe="gr00t", components=[component()], **metadata)


def test_the_demo_breaks_on_its_cameras_and_their_framing(tmp_path):
    old = release(tmp_path / "old", "demo")
    assert breaks(old, release(tmp_path / "same", "demo")) == ""
    assert 'camera "observation.images.camera2" was added' in breaks(old, release(tmp_path / "more", "demo", cameras=3))
    assert "letterbox: false -> true" in breaks(old, release(tmp_path / "framed", "demo", letterbox=True))


@pytest.mark.slow
def test_the_demo_acts_on_made_up_observations(demo_cpu):
    run = enginesmith("diff", demo_cpu.out, demo_cpu.out, "--run", "--json").assert_ok().json["run"]
    assert (run["inputs"], run["examples"]) == ("made-up examples", 33)
    assert {output["output"]: output["quality"] for output in run["outputs"]}["action.gripper"] == 1


@pytest.fixture(scope="module")
def base(made_once):
    """NVIDIA's checkpoint and a LeRobot fine-tune of it, each with its release."""
    from tests.recipes.gr00t import lerobot_files

    def make(folder):
        for saved in lerobot_files.load_policy(lerobot_files.write_checkpoint(folder), 2, (256, 256)):
            saved.save_pretrained(folder / "tuned")
        for name in ("checkpoint", "tuned"):
            release(folder / f"{name}-release", folder / name)

    return made_once("gr00t-releases", make)


def scale(group, factor):
    group.update({name: (np.array(values) * factor).tolist() for name, values in group.items()})


def modalities(processor):
    return processor["processor_kwargs"]["modality_configs"][TAG]


def each_step(key, change):
    def edit(processor):
        for step in processor["steps"]:
            if key in step["config"]:
                change(step["config"][key])

    return edit


STATISTICS, PROCESSOR = "checkpoint/statistics.json", "checkpoint/processor_config.json"
BEFORE, AFTER = "tuned/policy_preprocessor.json", "tuned/policy_postprocessor.json"
RELATIVE = {"rep": "RELATIVE", "type": "NON_EEF", "format": "DEFAULT"}
CHANGES = [
    (STATISTICS, lambda file: scale(file[TAG]["action"]["rotation"], math.pi / 180), "to radians: rotation[0]"),
    (STATISTICS, lambda file: scale(file[TAG]["action"]["rotation"], 1.2), ""),
    (PROCESSOR, lambda file: modalities(file)["video"]["modality_keys"].reverse(), "the order of the cameras"),
    (PROCESSOR, lambda file: modalities(file)["state"]["modality_keys"].reverse(), "the order of the state groups"),
    (PROCESSOR, lambda file: modalities(file)["action"].update(action_configs=[RELATIVE] * 3), "-> relative"),
    (PROCESSOR, lambda file: file["processor_kwargs"].update(state_dropout_prob=0.2), ""),
    (BEFORE, each_step("video_modality_keys", list.reverse), "the order of the cameras"),
    (BEFORE, each_step("raw_stats", lambda stats: scale(stats["state"]["position"], 1000)), "to millimetres"),
    (AFTER, each_step("raw_stats", lambda stats: scale(stats["action"]["gripper"], 100)), "percent: gripper"),
    (AFTER, each_step("raw_stats", lambda stats: scale(stats["action"]["gripper"], 0.9)), ""),
]


@needs_lerobot
@pytest.mark.lerobot
@pytest.mark.parametrize(("file", "change", "words"), CHANGES)
def test_only_a_change_of_meaning_breaks_and_it_is_named(base, tmp_path, file, change, words):
    name = file.partition("/")[0]
    shutil.copytree(base / name, tmp_path / name)
    edit_json(tmp_path / file, change)
    found = breaks(base / f"{name}-release", release(tmp_path / "new", tmp_path / name))
    assert words in found
    assert bool(found) == bool(words)
