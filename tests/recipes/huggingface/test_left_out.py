"""Nothing that the checkpoint's model reads or computes is left out in silence."""

import pytest
import torch
import transformers as hf

from pipeline import InputError
from pipeline.recipes.huggingface.runtime import causal, masks, seq2seq
from pipeline.wiring import conventions
from pipeline.wiring.calls import invoke
from tests.recipes.huggingface import families
from tests.recipes.huggingface.test_sentences import edit_json

IDS = torch.tensor([[5, 1, 17, 30]])


def llava():
    vision = hf.CLIPVisionConfig(**families.IMAGE | {"num_hidden_layers": 2})
    config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**families.TEXT), image_token_index=59)
    return hf.LlavaForConditionalGeneration(config)


def qwen2_audio():
    audio = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
    text = families.TEXT | {"num_key_value_heads": 1}
    return hf.Qwen2AudioForConditionalGeneration(hf.Qwen2AudioConfig(audio_config=audio, text_config=text))


@pytest.mark.parametrize(
    ("make", "word", "kv_cache"),
    [(llava, "pictures", False), (qwen2_audio, "sound", False), (qwen2_audio, "sound", True)],
)
def test_a_model_whose_pictures_or_sound_would_be_left_out_is_refused(tmp_path, make, word, kv_cache):
    make().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"takes {word} as"):
        families.subject_in(tmp_path, kv_cache)


@pytest.mark.parametrize(
    ("saved", "stated", "cause"),
    [
        ({"num_hidden_layers": 2}, {"num_hidden_layers": 1}, r"would run without: .*layers\.1\."),
        ({"attention_bias": True}, {"attention_bias": False}, r"would run without: .*k_proj\.bias"),
        ({}, {"architectures": None}, r"has a task's head.*score\.weight"),
    ],
)
def test_weights_that_the_config_would_drop_are_refused(tmp_path, saved, stated, cause):
    hf.LlamaForSequenceClassification(hf.LlamaConfig(**families.TEXT | saved)).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **stated)
    with pytest.raises(InputError, match=cause):
        families.subject_in(tmp_path)


def test_heads_of_pretraining_and_layers_that_the_user_cuts_off_may_be_dropped(tmp_path):
    hf.BertForPreTraining(hf.BertConfig(**families.TEXT | {"num_hidden_layers": 2})).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["BertModel"])
    assert len(families.subject_in(tmp_path).model.encoder.layer) == 2
    assert len(families.subject_in(tmp_path, args={"num_hidden_layers": 1}).model.encoder.layer) == 1
    edit_json(tmp_path / "config.json", num_hidden_layers=1)
    with pytest.raises(InputError, match="would run without"):
        families.subject_in(tmp_path)


def test_a_mask_is_not_filled_in_for_a_model_that_hides_its_padding_by_itself(tmp_path):
    side = families.TEXT | {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 1}
    config = hf.T5GemmaConfig(encoder=side, decoder=side, vocab_size=60, pad_token_id=1)
    hf.T5GemmaForConditionalGeneration(config).save_pretrained(tmp_path)
    subject = families.subject_in(tmp_path)
    calls = dict.fromkeys(("encoder", "decoder"), pytest.fail)
    with seq2seq.route(subject.model, subject.wiring, calls), pytest.raises(InputError, match="Pass attention_mask"):
        subject.model(input_ids=IDS, decoder_input_ids=IDS + 2)
    assert masks.HIDDEN_TOKEN not in families.subject_in(families.save("bart", tmp_path / "bart")).wiring


def test_packed_positions_are_passed_on_with_the_mask_that_the_caller_gave():
    model = families.FAMILIES["qwen2"]().eval()
    call = {"input_ids": IDS, "position_ids": torch.tensor([[0, 1, 0, 1]]), "use_cache": False}
    expected = model(**call).logits

    def component(arguments):
        return invoke(model, arguments)

    recorded = {name: {"tensor": name} for name in ("input_ids", "attention_mask", "position_ids")}
    assert torch.equal(conventions.as_exported(component, recorded, {}, model)(call).logits, expected)
    with causal.route(model, {}, {"model": component}):
        assert torch.equal(model(**call).logits, expected)
