"""Models that take pictures beside their text, built with a KV cache."""

import functools
import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import transformers as hf

from pipeline import InputError, load_bundle
from pipeline.backends.tensorrt import targets
from pipeline.contract.profiles import AxisRange
from pipeline.errors import VerificationError
from pipeline.export import reference
from pipeline.family.installed import routed
from pipeline.recipes.huggingface.export import kv_cache_parts
from pipeline.recipes.huggingface.runtime.pictures.resizing import Resizing
from pipeline.runtime.contents import open_contents
from pipeline.verify.whole import verify_whole
from pipeline.wiring.calls import invoke
from tests.backends.stand_in import Machine
from tests.recipes.huggingface import families, seeing
from tests.recipes.huggingface.seeing import assert_answers, assert_generates, chat, inputs_of, picture, questions

QWENS = [seeing.qwen2, seeing.qwen2_5, seeing.qwen3]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    """Its checkpoint is moved away. A prompt is divided into chunks of 8, and so within its pictures."""
    folder = tmp_path_factory.mktemp("smolvlm")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kv_cache_parts, "CHUNK", 8)
        out, original = seeing.built(seeing.smolvlm, folder, engine=True)
    shutil.move(folder / "model", folder / "moved")
    return out, original


@pytest.fixture(scope="module")
def bundle(smolvlm):
    with load_bundle(smolvlm[0] / "onnx") as loaded:
        yield loaded


def cases_for(make, folder):
    """One picture, several, none, and a batch of those."""
    if make in QWENS:
        rows = [pictures for _, pictures in questions()]
        return [*map(seeing.qwen_inputs, rows), seeing.qwen_inputs(*rows)]
    processor = hf.AutoProcessor.from_pretrained(folder)
    if make is seeing.paligemma:
        pictures = [[picture(9, 9)], [picture(20, 9)]]
        return [dict(processor(pictures, ["<image>a", "<image>and b"], padding=True, return_tensors="pt"))]
    chats = [chat(text, *pictures) for text, pictures in questions()]
    return [*(inputs_of(processor, one) for one in chats), inputs_of(processor, *chats)]


def test_generate_takes_one_picture_several_none_and_a_batch(smolvlm, bundle):
    cases = cases_for(seeing.smolvlm, smolvlm[0].with_name("moved"))
    for inputs in cases:
        assert_generates(bundle.model(), smolvlm[1], inputs)
    assert_generates(bundle.model(), smolvlm[1], cases[1], num_beams=2)


def test_answer_gives_the_text_of_pytorchs_tokens(smolvlm, bundle, tmp_path):
    assert_answers(bundle, smolvlm[1], bundle.processor(), tmp_path)


def test_run_answers_about_several_pictures_with_no_torch(smolvlm, bundle, tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    for path, height in zip(paths, (11, 40), strict=True):
        picture(height, 25).save(path)
    program = "import sys; sys.modules.update(torch=None, transformers=None); from pipeline.cli import main; main()"
    options = ["--text", "Which?", "--image", paths[0], "--image", paths[1], "--max-new-tokens", "6", "--json"]
    printed = subprocess.check_output([sys.executable, "-c", program, "run", smolvlm[0] / "onnx", *options])
    assert json.loads(printed)["text"] == bundle.answer("Which?", image=paths, max_new_tokens=6)["text"]
    assert json.loads(printed)["text"] != bundle.answer("Which?", image=paths[::-1], max_new_tokens=6)["text"]


def test_a_step_on_a_gpu_sends_no_features(smolvlm, monkeypatch):
    monkeypatch.setattr(targets, "why_cannot_run", lambda _: None)
    Machine().learn(smolvlm[0]).install(monkeypatch, "tensorrt-rtx")
    sent = []
    with load_bundle(smolvlm[0] / "engines", cuda_graphs=True) as loaded:
        runner = loaded["model"]._open_cache_runner()
        step = runner.step
        monkeypatch.setattr(runner, "step", lambda feed, *rest: sent.append(feed) or step(feed, *rest))
        inputs = inputs_of(loaded.processor(), chat("Who?", picture(20, 45)))
        assert_generates(loaded.model(), smolvlm[1], inputs)
    assert sent[0]["image_features"].size
    assert [feed["image_features"].size for feed in sent[-5:]] == [0] * 5


def test_no_weight_is_in_both_graphs(smolvlm):
    names = {}
    for component in ("vision", "model"):
        graph = onnx.load(smolvlm[0] / f"onnx/{component}.onnx", load_external_data=False).graph
        names[component] = " ".join(tensor.name for tensor in graph.initializer)
    assert "embed_tokens" in names["model"] and "embed_tokens" not in names["vision"]
    assert "patch_embedding" in names["vision"] and "patch_embedding" not in names["model"]


def test_features_serve_only_the_tokens_that_they_reach(smolvlm, bundle):
    """Past them, a picture's token has its own embedding, as one that the model generates has."""
    ids = np.array([[9, 3, 3, 20]])
    features = np.random.default_rng(0).normal(size=(1, 2, 32)).astype(np.float32)
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "past_mask": ids[:, :0], "image_features": features}
    inputs |= {"position_ids": np.arange(4)[None], "logits_at": np.array([[3]])}
    inputs |= {f"past.{at}.{part}": np.zeros((1, 1, 0, 16), np.float32) for at in "01" for part in ("key", "value")}
    with torch.no_grad():
        embeddings = smolvlm[1].get_input_embeddings()(torch.tensor(ids))
        embeddings[0, 1] = torch.tensor(features[0, 1])
        expected = smolvlm[1](inputs_embeds=embeddings).logits[:, 3:]
    np.testing.assert_allclose(bundle["model"].run(inputs)["logits"], expected, atol=1e-4)


def test_the_whole_models_verification_sees_a_fault_in_the_pictures(smolvlm, bundle):
    contents = open_contents(smolvlm[0] / "onnx")
    subject = families.subject_in(smolvlm[0].with_name("moved"), kv_cache=True)

    def verify(vision):
        plan = [{"seq_len": 20, "past_len": 3, "logits_len": 1}]
        runs = {"vision": vision, "model": bundle["model"]}
        return verify_whole(subject, contents.metadata, contents.components, runs, plan, 0)

    verify(bundle["vision"])
    with pytest.raises(VerificationError, match="does not match PyTorch"):
        verify(lambda inputs: {"features": bundle["vision"](inputs)["features"].flip(1)})


def test_what_the_bundle_would_answer_otherwise_than_pytorch_is_refused(bundle, tmp_path):
    inputs = inputs_of(bundle.processor(), chat("Who?", picture(20, 45)))
    cut = inputs["pixel_attention_mask"].clone()
    cut[..., -4:] = 0
    with pytest.raises(InputError, match="hides a part of a tile"):
        bundle.model()(**inputs | {"pixel_attention_mask": cut})
    with pytest.raises(InputError, match="12 tokens for pictures, but its pictures become 4"):
        bundle.model()(inputs["input_ids"], pixel_values=inputs["pixel_values"][:, :1])
    picture(30, 30).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="the text holds <image>"):
        bundle.answer("Is <image> a tag?", image=tmp_path / "a.png")
    with pytest.raises(InputError, match="takes --text once"):
        bundle.answer(image=tmp_path / "a.png")
    with pytest.raises(InputError, match=r"higher axes\.seq_len\.max"):
        bundle.answer("Who?", image=[tmp_path / "a.png"] * 4)


@pytest.mark.parametrize("make", [seeing.llava, seeing.llava_next, seeing.gemma3, seeing.paligemma, *QWENS])
def test_the_components_add_up_to_the_model(tmp_path, make):
    original = seeing.saved(make, tmp_path)
    subject = families.subject_in(tmp_path, kv_cache=True)
    calls = {name: functools.partial(invoke, part.module) for name, part in subject.parts.items()}
    with routed(subject, calls), torch.no_grad():
        for inputs in cases_for(make, tmp_path):
            assert_generates(subject.model, original, inputs)
            inputs.pop("labels", None)
            torch.testing.assert_close(subject.model(**inputs).logits[:, -1], original(**inputs).logits[:, -1], **CLOSE)


def test_a_tower_that_takes_any_size_with_no_grid_is_refused(tmp_path):
    vision = hf.PixtralVisionConfig(**families.IMAGE)
    config = hf.Mistral3Config(vision_config=vision, text_config=hf.MistralConfig(**seeing.TEXT), image_token_index=3)
    hf.Mistral3ForConditionalGeneration(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="its tower also takes image_sizes"):
        families.subject_in(tmp_path, kv_cache=True)


def test_a_processor_that_plain_code_does_not_equal_is_not_carried(tmp_path):
    seeing.saved(seeing.llava, tmp_path)
    assert "plain_pictures.json" in families.subject_in(tmp_path, kv_cache=True).files
    processor = hf.AutoProcessor.from_pretrained(tmp_path)
    processor.image_processor.do_resize = False
    processor.save_pretrained(tmp_path)
    assert "plain_pictures.json" not in families.subject_in(tmp_path, kv_cache=True).files


@pytest.mark.parametrize(("number", "mode"), [(2, "bilinear"), (3, "bicubic")])
@pytest.mark.parametrize("size", [(16, 16), (90, 37), (5, 200)])
def test_resizing_gives_torchs_very_pixels(number, mode, size):
    pixels = np.array(picture(53, 37))
    expected = torch.nn.functional.interpolate(
        torch.tensor(pixels).permute(2, 0, 1)[None], size, mode=mode, antialias=True
    )
    np.testing.assert_array_equal(Resizing("torch", number).resized(pixels, *size), expected[0].permute(1, 2, 0))


def test_a_batch_of_data_keeps_its_pictures(tmp_path):
    original = seeing.saved(seeing.smolvlm, tmp_path)
    subject = families.subject_in(tmp_path, kv_cache=True)
    examples = [{"image": picture(20, 45), "text": "Who?"}, {"image": picture(30, 30), "text": "And here, who?"}]
    inputs = subject.encode(examples, {"seq_len": AxisRange(1, 1, 96)})
    chats = [chat(example["text"], example["image"]) for example in examples]
    own = inputs_of(hf.AutoProcessor.from_pretrained(tmp_path), *chats)
    expected = original(**own, position_ids=(own["attention_mask"].cumsum(1) - 1).clamp(min=0)).logits[:, -1]
    torch.testing.assert_close(reference.call_model(subject, inputs)["logits"][:, -1], expected, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("make", [seeing.llava, seeing.llava_next, seeing.gemma3, seeing.paligemma, *QWENS])
def test_each_kind_builds_and_generates(tmp_path, make):
    out, original = seeing.built(make, tmp_path, engine=True)
    with load_bundle(out / "onnx") as loaded:
        for inputs in cases_for(make, tmp_path / "model"):
            assert_generates(loaded.model(), original, inputs)
        if make not in (*QWENS, seeing.paligemma):
            assert_answers(loaded, original, loaded.processor(), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("make", [seeing.llava, seeing.smolvlm, seeing.qwen2_5])
def test_each_kind_builds_for_rtx_in_fp16(tmp_path, make):
    out, _ = seeing.built(make, tmp_path, engine=True, precision="fp16")
    assert {path.name for path in (out / "engines").glob("*.engine")} == {"vision.engine", "model.engine"}


def examples():
    return [{"image": picture(12 + index, 30), "text": f"What is {index}?", "target": "A cat."} for index in range(30)]


@pytest.mark.slow
def test_pictures_calibrate_a_quantized_model(tmp_path):
    settings = {"quantize": "int8", "data": f"{__name__}:examples", "quality": {"min": 0.5}}
    out, _ = seeing.built(seeing.llava, tmp_path, **settings)
    assert open_contents(out / "onnx").metadata.quantize.keys() == {"vision", "model"}


@pytest.mark.slow
def test_a_picture_may_fill_most_of_the_prompt(tmp_path):
    out, original = seeing.built(seeing.llava, tmp_path, axes={"seq_len": {"max": 8}}, batch_size=[1, 1, 2])
    ids = torch.tensor([[9, 3, 3, 3, 3, 20], [9, 21, 3, 3, 3, 3]])
    options = {"pixel_values": torch.randn(2, 3, 16, 16), "max_new_tokens": 3}
    with load_bundle(out / "onnx") as loaded:
        assert loaded.model().generate(ids, **options).tolist() == original.generate(ids, **options).tolist()
