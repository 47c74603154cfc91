"""Processors of pictures and text where torchvision resizes, and those that cannot be had without it."""

import json

import pytest
import transformers as hf

from pipeline import InputError, load_bundle
from tests.recipes.huggingface import families, seeing

pytestmark = pytest.mark.torchvision


@pytest.mark.parametrize("make", [seeing.llava, seeing.smolvlm, seeing.gemma3, seeing.qwen2_5, seeing.qwen3])
def test_plain_code_is_proved_equal_to_the_processor(tmp_path, make):
    seeing.saved(make, tmp_path)
    plain = json.loads(families.subject_in(tmp_path, kv_cache=True).files["plain_pictures.json"])
    backend = hf.AutoProcessor.from_pretrained(tmp_path).image_processor.backend
    assert plain["resizing"]["backend"] == {"torchvision": "torch", "pil": "pillow"}[backend]


@pytest.mark.parametrize("make", [seeing.aya_vision, seeing.glm4v, seeing.mistral3, seeing.pixtral, seeing.lfm2_vl])
def test_the_components_add_up_to_the_model_on_what_its_processor_gives(tmp_path, make):
    original = seeing.saved(make, tmp_path)
    chats = [seeing.chat(text, *pictures) for text, pictures in seeing.questions()[:2]]
    with seeing.through_components(tmp_path) as model:
        seeing.assert_generates(model, original, seeing.inputs_of(hf.AutoProcessor.from_pretrained(tmp_path), *chats))


@pytest.mark.slow
@pytest.mark.parametrize("make", [seeing.smolvlm, seeing.qwen2_5, seeing.mistral3, seeing.lfm2_vl])
def test_answer_gives_the_text_of_pytorchs_tokens(tmp_path, make):
    out, original = seeing.built(make, tmp_path)
    with load_bundle(out / "onnx") as bundle:
        processor = bundle.processor()
        seeing.assert_answers(bundle, original, processor, tmp_path)
        chats = [seeing.chat(text, *pictures) for text, pictures in seeing.questions()]
        seeing.assert_generates(bundle.model(), original, seeing.inputs_of(processor, *chats))


@pytest.mark.slow
def test_a_picture_of_more_tokens_than_the_tower_takes_is_refused_by_name(tmp_path):
    out, _ = seeing.built(seeing.qwen2, tmp_path, axes={"seq_len": {"max": 30}})
    seeing.picture(64, 64).save(tmp_path / "large.png")
    with load_bundle(out / "onnx") as bundle, pytest.raises(InputError, match=r"large\.png becomes 36 tokens"):
        bundle.answer("Who?", image=tmp_path / "large.png")
