"""`generate` with the components attached gives PyTorch's own tokens, or is refused."""

from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from pipeline import load_bundle
from pipeline.errors import InputError
from tests.export.workbench import run_subject
from tests.recipes.huggingface import families
from tests.support import enginesmith

GREEDY = {"do_sample": False, "max_new_tokens": 4, "min_new_tokens": 4, "pad_token_id": 1}
GREEDY |= {"return_dict_in_generate": True, "output_logits": True}
IDS = torch.tensor([[5, 9, 17, 30, 8], [1, 1, 44, 6, 21]])


def exported_from(family, folder):
    return run_subject(folder / "out", families.subject_in(families.save(family, folder / "model")), engine=False)


def assert_generates(exported, **inputs):
    model, calls = exported.subject.model, []
    expected = model.generate(**inputs, **GREEDY)
    with model.get_output_embeddings().register_forward_hook(lambda *_: calls.append(1)), exported.attach():
        actual = model.generate(**inputs, **GREEDY)
    assert not calls, "the PyTorch model ran"
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-3, atol=1e-5)


def test_a_causal_model_generates_with_and_without_left_padding(tmp_path):
    exported = exported_from("gpt2", tmp_path)
    assert_generates(exported, input_ids=IDS + 2, attention_mask=torch.ones_like(IDS))
    assert_generates(exported, input_ids=IDS, attention_mask=(IDS != 1).long())
    model = exported.subject.model
    with exported.attach():
        with pytest.raises(InputError, match="position_ids"):
            model(input_ids=IDS, attention_mask=torch.ones_like(IDS), position_ids=IDS % 4)
        with pytest.raises(InputError, match="batch"):
            model.generate(IDS + 2, num_beams=2, max_new_tokens=2)
        with pytest.raises(InputError, match=r"(?i)cache"):
            model.generate(IDS + 2, use_cache=True, max_new_tokens=2)


def test_a_model_that_numbers_positions_in_its_own_way_is_not_restated(tmp_path):
    hf.RobertaForCausalLM(hf.RobertaConfig(**families.TEXT, is_decoder=True, type_vocab_size=1)).save_pretrained(
        tmp_path
    )
    assert not families.subject_in(tmp_path).wiring


@pytest.mark.slow
def test_an_encoder_decoder_generates(tmp_path):
    exported = exported_from("t5", tmp_path)
    assert_generates(exported, input_ids=IDS, attention_mask=(IDS != 1).long())
    assert_generates(exported, input_ids=IDS + 2)


def test_whisper_transcribes(tmp_path):
    assert_generates(exported_from("whisper", tmp_path), input_features=torch.randn(2, 8, 100))


def test_a_bundle_from_the_command_serves_generate(tmp_path):
    folder = families.save("qwen2", tmp_path / "model")
    flags = "--batch-size", 2, "--backend", "onnxruntime", "-o", tmp_path / "out"
    enginesmith("build", "--model", folder, *flags).assert_ok()
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    with load_bundle(tmp_path / "out/engines") as bundle:
        exported = SimpleNamespace(subject=SimpleNamespace(model=model), attach=lambda: bundle.attach(model))
        assert_generates(exported, input_ids=IDS, attention_mask=(IDS != 1).long())
