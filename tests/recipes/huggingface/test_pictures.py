"""Models that take pictures beside their text, built with a KV cache."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import transformers as hf
from PIL import ExifTags, Image
from transformers.image_utils import load_image

from pipeline import InputError, load_bundle
from pipeline.backends.tensorrt import targets
from pipeline.contract.profiles import AxisRange
from pipeline.errors import VerificationError
from pipeline.export import reference
from pipeline.recipes.huggingface.export import kv_cache_parts
from pipeline.recipes.huggingface.runtime.answering import pictures as answering
from pipeline.recipes.huggingface.runtime.pictures.calls import joined
from pipeline.recipes.huggingface.runtime.pictures.layout import PictureLayout
from pipeline.recipes.huggingface.runtime.pictures.library_prompts import library_inputs
from pipeline.recipes.huggingface.runtime.pictures.resizing import Resizing
from pipeline.runtime.contents import open_contents
from pipeline.verify.whole import verify_whole
from tests.backends.stand_in import Machine
from tests.recipes.huggingface import families, seeing
from tests.recipes.huggingface.seeing import assert_answers, assert_generates, chat, inputs_of, picture, questions

QWENS = [seeing.qwen2, seeing.qwen2_5, seeing.qwen3]
KINDS = [seeing.llava, seeing.llava_next, seeing.gemma3, seeing.paligemma, seeing.idefics2, seeing.glm4v, *QWENS]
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
    if make in (*QWENS, seeing.glm4v):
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


def _file_of_kind(kind, folder):
    image = picture(20, 45)
    notes = Image.Exif()
    if kind == "turned":
        notes[ExifTags.Base.Orientation] = 6
    elif kind == "16 bits":
        image = Image.fromarray(np.asarray(image)[:, :, 0].astype(np.uint16) * 2)
    else:
        if kind.endswith("A"):
            image.putalpha(picture(20, 45).convert("L"))
        image = image.convert(kind)
    path = folder / ("a.jpg" if kind in ("CMYK", "turned") else "a.png")
    image.save(path, exif=notes, **({"transparency": 0} if kind == "P" else {}))
    return path


@pytest.mark.parametrize("kind", ["RGBA", "LA", "L", "P", "1", "CMYK", "16 bits", "turned"])
def test_a_file_gives_the_pixels_that_the_processor_reads_from_it(bundle, tmp_path, monkeypatch, caplog, kind):
    path = _file_of_kind(kind, tmp_path)
    monkeypatch.setattr(answering, "generated", lambda _engines, _tokenizer, _settings, inputs, _limit: inputs)
    expected = inputs_of(bundle.processor(), chat("Who?", load_image(str(path))))["pixel_values"][0]
    np.testing.assert_allclose(bundle.answer("Who?", image=path)["pixel_values"], expected, atol=1e-5)
    assert ("values above 255" in caplog.text) == (kind == "16 bits")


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


@pytest.mark.parametrize("make", KINDS)
def test_the_components_add_up_to_the_model(tmp_path, make):
    original = seeing.saved(make, tmp_path)
    with seeing.through_components(tmp_path) as model:
        for inputs in cases_for(make, tmp_path):
            assert_generates(model, original, inputs)
            inputs.pop("labels", None)
            torch.testing.assert_close(model(**inputs).logits[:, -1], original(**inputs).logits[:, -1], **CLOSE)


@pytest.mark.parametrize("make", [seeing.mistral3, seeing.pixtral, seeing.lfm2_vl])
def test_pictures_of_any_size_give_the_models_own_logits(tmp_path, make):
    """Their processors need torchvision, so these are made up: two sizes in one row, and one in the other."""
    original = seeing.saved(make, tmp_path)
    inputs = families.subject_in(tmp_path, kv_cache=True).sample(2, seq_len=40)
    pictures = joined([made_up["arguments"] for made_up in inputs["pictures"]])
    arguments = {name: inputs[name] for name in ("input_ids", "attention_mask")} | pictures
    with seeing.through_components(tmp_path) as model:
        assert_generates(model, original, arguments)


def test_pictures_that_no_processor_would_give_are_refused(tmp_path):
    seeing.saved(seeing.idefics2, tmp_path)
    inputs = cases_for(seeing.idefics2, tmp_path)[0]
    holed = inputs["pixel_attention_mask"].clone()
    holed[..., 3:6, 3:6] = 0
    with seeing.through_components(tmp_path) as model:
        with pytest.raises(InputError, match="marks no rectangle"):
            model(**inputs | {"pixel_attention_mask": holed})
        with pytest.raises(InputError, match="2 x 11 patches, and this bundle takes 10 along an edge"):
            model(inputs["input_ids"], pixel_values=torch.ones(1, 1, 3, 6, 33))


def test_a_processor_that_gives_any_size_to_a_tower_of_tiles_is_refused(tmp_path):
    seeing.saved(seeing.llava, tmp_path)
    processor = hf.AutoProcessor.from_pretrained(tmp_path)
    processor.image_processor.do_center_crop = False
    processor.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="keeps a picture's proportions"):
        families.subject_in(tmp_path, kv_cache=True)


def test_a_processor_may_write_the_prompt_itself():
    words = seeing.tokenizer(image_token="<imgpad>")
    processor = hf.GotOcr2Processor(hf.GotOcr2ImageProcessor(size=seeing.SQUARE), words)
    layout = PictureLayout(words.image_token_id, 32, tiles="listed")
    model, (with_template,) = seeing.llava()
    page = picture(20, 45)
    expected = processor(page, return_tensors="np")["input_ids"]
    np.testing.assert_array_equal(library_inputs(processor, model, layout, None, [page])["input_ids"], expected)
    assert (library_inputs(processor, model, layout, "Read it.", [page])["input_ids"] == layout.token).sum() == 256
    with pytest.raises(InputError, match=r"^this model takes --text once"):
        library_inputs(with_template, model, layout, None, [page])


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


@pytest.mark.parametrize("make", [seeing.smolvlm, seeing.llava_next, seeing.idefics2])
def test_a_batch_of_data_keeps_its_pictures(tmp_path, make):
    original = seeing.saved(make, tmp_path)
    subject = families.subject_in(tmp_path, kv_cache=True)
    examples = [{"image": picture(20, 45), "text": "Who?"}, {"image": picture(30, 30), "text": "And here, who?"}]
    inputs = subject.encode(examples, {"seq_len": AxisRange(1, 1, 96)})
    chats = [chat(example["text"], example["image"]) for example in examples]
    own = inputs_of(hf.AutoProcessor.from_pretrained(tmp_path), *chats)
    expected = original(**own, position_ids=(own["attention_mask"].cumsum(1) - 1).clamp(min=0)).logits[:, -1]
    torch.testing.assert_close(reference.call_model(subject, inputs)["logits"][:, -1], expected, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("make", KINDS)
def test_each_kind_builds_and_generates(tmp_path, make):
    out, original = seeing.built(make, tmp_path, engine=True)
    with load_bundle(out / "onnx") as loaded:
        for inputs in cases_for(make, tmp_path / "model"):
            assert_generates(loaded.model(), original, inputs)
        if make not in (*QWENS, seeing.glm4v, seeing.paligemma):
            assert_answers(loaded, original, loaded.processor(), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [seeing.llava, seeing.smolvlm, seeing.qwen2_5, seeing.glm4v, seeing.mistral3, seeing.idefics2, seeing.lfm2_vl],
)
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
