"""`preprocess` and `postprocess` become part of the program, or the build fails."""

import types

import numpy as np
import pytest
import torch
from torch import nn

import pipeline
from pipeline import load_bundle
from pipeline.config import Config, load_config
from pipeline.errors import InputError, StageError, VerificationError
from pipeline.export import size_arithmetic
from pipeline.family import registry
from pipeline.family.installed import family_named
from pipeline.family.subject import Subject
from pipeline.loading import photos, user_steps
from pipeline.loading.load_model import made_ready
from pipeline.stages.capture import Captured
from pipeline.stages.model import find_model
from pipeline.store.cache import Cache
from tests.export.workbench import run_subject
from tests.loading import steps

SMALL = {"image_height": {"max": 60}, "image_width": {"max": 80}}


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 16, 4))


def sample(batch_size):
    return {"input": torch.rand(batch_size, 3, *steps.SIZE)}


def named(**functions):
    return {key: f"tests.loading.steps:{name}" for key, name in functions.items()}


def build(folder, *, engine=False, axes=SMALL, **functions):
    return run_subject(folder, Subject(classifier(), sample), engine=engine, axes=axes, **named(**functions))


def loaded(tmp_path, settings):
    source = registry.locate(*load_config(settings, cwd=tmp_path))
    return family_named(source.recipe).load(source), source


@pytest.mark.parametrize("prepare", [pytest.param("prepare", marks=pytest.mark.slow), "prepare_levels"])
def test_a_program_runs_both_functions_on_photos_of_any_size(tmp_path, prepare):
    build(tmp_path, engine=True, preprocess=prepare, postprocess="places")
    with load_bundle(tmp_path / "out/onnx") as bundle, torch.no_grad():
        for size in ((16, 80), (37, 41), (60, 16)):
            image = photos.drawn(2, *size)
            inputs = getattr(steps, prepare)(image)
            expected = steps.places(classifier()(inputs["input"] if isinstance(inputs, dict) else inputs), image)
            outputs = bundle.run({"image": image.numpy()})
            assert outputs.keys() == expected.keys()
            for name, tensor in expected.items():
                np.testing.assert_allclose(outputs[name], tensor, rtol=1e-5)
        with pytest.raises(InputError, match="image_height"):
            bundle.run({"image": photos.drawn(2, 61, 20).numpy()})


@pytest.mark.slow
def test_a_letterbox_may_choose_its_scale_with_floats(tmp_path, monkeypatch):
    monkeypatch.setattr(size_arithmetic, "_MOST_ENTRIES", 100)  # As for photos of a real range.
    build(tmp_path, engine=True, preprocess="letterbox")
    with load_bundle(tmp_path / "out/onnx") as bundle, torch.no_grad():
        for size in ((16, 49), (21, 32), (60, 17), (47, 47)):
            image = photos.drawn(2, *size)
            expected = classifier()(steps.letterbox(image))
            np.testing.assert_allclose(bundle.run({"image": image.numpy()})["output"], expected, atol=1e-4)


@pytest.mark.slow
def test_a_module_that_is_handed_over_needs_no_sample_beside_preprocess(tmp_path):
    functions = {"preprocess": f"{steps.__file__}:prepare", "postprocess": f"{steps.__file__}:scores"}
    pipeline.build(functions, tmp_path / "out", model=classifier(), axes=SMALL, backend="onnxruntime")
    image = photos.drawn(1, 33, 47)
    with load_bundle(tmp_path / "out") as bundle, torch.no_grad():
        expected = classifier()(steps.prepare(image)).softmax(-1)
        np.testing.assert_allclose(bundle.run({"image": image.numpy()})["scores"], expected, rtol=1e-5)
    # The export alone builds again, with the same ranges and no others.
    pipeline.build({"end_to_end": True}, tmp_path / "out", axes=SMALL, backend="onnxruntime", steps="build,verify")
    with pytest.raises(InputError, match=r"axes\.image_height\.max is set to 70"):
        pipeline.build(None, tmp_path / "out", axes={"image_height": {"max": 70}}, steps="build")
    with pytest.raises(InputError, match="labels is set to"):
        pipeline.build({"labels": ["cup"]}, tmp_path / "out", steps="build")


class Head(nn.Module):
    """Gives four numbers of a box and two scores at each of its places, as YOLO does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 6, 4, 4)

    def forward(self, images):
        return self.conv(images).flatten(2)


@pytest.mark.parametrize(
    "axes", [pytest.param({}, marks=pytest.mark.slow), {2: "height", 3: "width"}], ids=["fixed", "any size"]
)
def test_an_onnx_file_with_only_postprocess_keeps_its_own_inputs(tmp_path, axes):
    path = tmp_path / "head.onnx"
    names = {"input_names": ["images"], "output_names": ["output0"], "dynamic_axes": {"images": axes}}
    torch.onnx.export(Head().eval(), (torch.rand(1, 3, 12, 16),), path, dynamo=False, **names)
    ranges = {name: [8, 12, 20] for name in axes.values()}
    subject, _ = loaded(tmp_path, {"model": str(path), "axes": ranges})
    settings = {"model": {"path": str(path)}, "batch_size": 1, "axes": ranges, **named(postprocess="best_boxes")}
    run_subject(tmp_path / "built", subject, engine=False, recipe="onnx", **settings)
    with load_bundle(tmp_path / "built/out/engines") as bundle, torch.no_grad():
        images = torch.rand(1, 3, *((19, 9) if axes else (12, 16)))
        outputs = bundle.run({"images": images.numpy()})
        for name, tensor in steps.best_boxes(Head()(images)).items():
            np.testing.assert_allclose(outputs[name], tensor, atol=1e-5)


def test_a_pixel_that_is_one_level_off_does_not_fail_the_build(tmp_path):
    exported = build(tmp_path, preprocess="prepare_a_level_off")
    assert exported.metadata["program"]["required"]


@pytest.mark.parametrize("prepare", ["prepare_two_levels_off", "prepare_often_a_level_off"])
def test_more_than_rounding_fails_the_build(tmp_path, prepare):
    with pytest.raises(VerificationError, match="does not match PyTorch"):
        build(tmp_path, preprocess=prepare)


def test_a_branch_for_one_size_among_a_million_fails_the_build(tmp_path):
    axes = {"image_height": {"max": 700}, "image_width": {"max": 1500}}
    with pytest.raises(StageError, match=r"differently at image_height=601, image_width=797\.\n  steps\.py"):
        build(tmp_path, axes=axes, preprocess="prepare_one_size_otherwise")


@pytest.mark.slow
def test_antialiasing_for_turing_is_refused_with_a_remedy_that_serves(tmp_path):
    subject = Subject(classifier(), sample)
    with pytest.raises(InputError, match=r"before_model .* antialiased resizing(?s:.*)--backend tensorrt"):
        run_subject(
            tmp_path, subject, axes=SMALL, precision="fp16", tensorrt={"gpus": ["sm75"]}, **named(preprocess="prepare")
        )


def test_a_check_in_a_function_that_a_graph_cannot_compute_fails_the_build(tmp_path):
    with pytest.raises(StageError, match="which a graph cannot check"):
        build(tmp_path, axes={}, postprocess="checked_whole_part")


def test_a_function_that_cannot_be_traced_fails_the_build(tmp_path):
    with pytest.raises(StageError, match=r"before and after the model hands a tensor to NumPy(?s:.*)steps\.py"):
        build(tmp_path, preprocess="prepare_in_numpy")
    assert not (tmp_path / "out/engines").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (named(preprocess="prepare_no_floats"), "gives 'input' as 4 dimensions of uint8"),
        (named(preprocess="prepare_other_name"), "gives pixels, but the model's sample has input"),
        (named(preprocess="prepare_wrongly"), "fails on a photo of 480 by 640"),
        (named(preprocess="absent"), "preprocess names 'absent'"),
        (named(postprocess="places"), "takes 'image', but the program takes the model's own inputs"),
        ({"end_to_end": True}, "the recipe torch has none"),
    ],
)
def test_steps_that_cannot_serve_are_refused_as_the_model_loads(tmp_path, settings, message):
    model = {"factory": f"{__name__}:classifier", "sample": f"{__name__}:sample"}
    source = registry.locate(*load_config({"model": model, **settings}, cwd=tmp_path))
    with pytest.raises(InputError, match=message), made_ready(Subject(classifier(), sample), source):
        pass


@pytest.mark.parametrize(
    ("function", "output"),
    [("by_name", {"first": 5, "second": 3, "third": 0}), ("in_order", (5, 3))],
)
def test_postprocess_may_take_the_outputs_items(function, output):
    config = Config.model_validate(named(postprocess=function))
    assert user_steps.postprocessing(config, Subject(classifier(), sample)).run(output, None) == {"difference": 2}


def test_a_preprocess_of_fixed_size_gives_the_models_sample(tmp_path):
    model = {"factory": f"{__name__}:classifier"}
    subject, _ = loaded(tmp_path, {"model": model, **named(preprocess="prepare")})
    assert subject.sample(5)["input"].shape == (5, 3, *steps.SIZE)
    with pytest.raises(InputError, match="only for inputs of a fixed size"):
        loaded(tmp_path, {"model": model, **named(preprocess="prepare_any_size")})


def test_the_functions_files_are_in_the_steps_keys(tmp_path):
    def inputs(text, function):
        (tmp_path / "own.py").write_text(text)
        model = {"factory": f"{__name__}:classifier", "sample": f"{__name__}:sample"}
        config, root = load_config({"model": model, "postprocess": f"own.py:{function}"}, cwd=tmp_path)
        digests = Cache(tmp_path / "cache").digests
        return find_model(config, root, digests, on_cluster=False, assume_unchanged=False).inputs

    first = inputs("one = two = abs", "one")
    assert first == inputs("one = two = abs", "one")
    assert first != inputs("one = two = abs", "two")
    assert first != inputs("one = two = round", "one")
    assert str(tmp_path) not in str(first)


def test_an_export_is_not_defined_as_a_model_with_another_function_of_the_same_file(tmp_path):
    def digest(function):
        model = {"factory": f"{__name__}:classifier", "sample": f"{__name__}:sample"}
        config, root = load_config({"model": model, "postprocess": f"own.py:{function}"}, cwd=tmp_path)
        found = find_model(config, root, Cache(tmp_path / "cache").digests, on_cluster=False, assume_unchanged=False)
        return Captured._definition_digest(types.SimpleNamespace(model=found, imported={}), [])

    (tmp_path / "own.py").write_text("one = two = abs")
    assert digest("one") == digest("one") != digest("two")


def test_a_model_with_a_function_of_the_users_is_loaded_on_every_run(tmp_path):
    path = tmp_path / "head.onnx"
    torch.onnx.export(Head().eval(), (torch.rand(1, 3, 12, 16),), path, dynamo=False)
    assert loaded(tmp_path, {"model": str(path)})[1].is_declared
    assert not loaded(tmp_path, {"model": str(path), **named(postprocess="best_boxes")})[1].is_declared


def test_the_default_range_takes_ordinary_photos_unless_a_batch_of_them_is_too_large():
    config = Config.model_validate({"end_to_end": True, "axes": {"image_width": {"max": 4000}}})
    ranges = photos.ranges(config)
    assert all(ranges["image_height"].holds(edge) for edge in (16, 3024, 4032, 4288))
    assert photos.for_batch(ranges, config, 4) == ranges
    assert [axis.max for axis in photos.for_batch(ranges, config, 16).values()] == [2144, 4000]


@pytest.mark.parametrize("other", [{"kv_cache": True}, {"state": {"buffers": ["tail"]}}])
def test_steps_go_with_no_cache_and_no_state(other):
    with pytest.raises(InputError, match="cannot go with"):
        load_config({**named(postprocess="scores"), **other})
