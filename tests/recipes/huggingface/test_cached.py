"""With a KV cache, `generate` gives PyTorch's own tokens, and feeds the graphs one at a time."""

import onnx
import pytest
import torch
import transformers as hf

from pipeline.errors import InputError, VerificationError
from pipeline.recipes.huggingface.runtime import kv_cache
from pipeline.runtime.kv_cache import KvCache
from tests.export.workbench import run_subject
from tests.recipes.huggingface import families
from tests.recipes.huggingface.test_generate import GREEDY, IDS, assert_generates

MASK = (IDS != 1).long()
PACKED = torch.tensor([[0, 1, 2, 0, 1]])


def with_cache(folder, family=None, **settings):
    subject = families.subject_in(families.save(family, folder / "model") if family else folder, kv_cache=True)
    return run_subject(folder / "out", subject, kv_cache=True, **{"engine": False} | settings)


def cached_generate(exported, *args, **settings):
    """What PyTorch gives, and what the bundle gives."""
    model, settings = exported.subject.model, {"use_cache": True, "do_sample": False, "pad_token_id": 1} | settings
    expected = model.generate(*args, **settings)
    with exported.attach():
        return expected, model.generate(*args, **settings)


def test_a_decoder_generates_from_one_graph(tmp_path):
    exported = with_cache(tmp_path, "gpt2", batch_size=[1, 2, 4], engine=True)
    model = exported.subject.model
    engine = exported.runs["model"]._engine
    run = engine.run
    fed = []

    def noting(inputs):
        outputs = run(inputs)
        fed.append((inputs["input_ids"].shape[1], inputs["past_mask"].shape[1], outputs["logits"].shape[1]))
        return outputs

    engine.run = noting
    assert_generates(exported, input_ids=IDS, attention_mask=MASK, use_cache=True)
    assert fed == [(5, 0, 1), (1, 31, 1), (1, 31, 1), (1, 31, 1)]
    assert_generates(exported, input_ids=IDS[:1], use_cache=False)
    assert torch.equal(*cached_generate(exported, IDS, attention_mask=MASK, num_beams=2, max_new_tokens=6))

    expected = model(input_ids=IDS, attention_mask=MASK).logits
    with exported.attach():
        torch.testing.assert_close(model(input_ids=IDS, attention_mask=MASK).logits, expected, rtol=1e-3, atol=1e-5)
        with pytest.raises(InputError, match="packs several texts"):
            model(input_ids=IDS, position_ids=PACKED, use_cache=False)
        with pytest.raises(InputError, match="other values than 0 and 1"):
            model(input_ids=IDS, attention_mask=MASK / 2)
        restarted = model(input_ids=IDS, position_ids=PACKED).logits
        with pytest.raises(InputError, match="labels"):
            model(input_ids=IDS, labels=IDS)
        with pytest.raises(InputError, match=r"past_len is 20 and seq_len is 20, but together they may be 32"):
            first = model(input_ids=IDS.repeat(1, 4), use_cache=True)
            model(input_ids=IDS.repeat(1, 4), **{(key := kv_cache.cache_keyword(model)): first[key]})
        fed.clear()
        with pytest.raises(InputError, match="max_new_tokens to 28 or less"):
            model.generate(IDS, use_cache=True, **GREEDY | {"max_new_tokens": 29})
        assert not fed
    torch.testing.assert_close(restarted, model(input_ids=IDS, position_ids=PACKED).logits, rtol=1e-3, atol=1e-5)
    assert torch.equal(*cached_generate(exported, IDS, attention_mask=MASK, min_new_tokens=28, max_new_tokens=28))

    steps = [each["sizes"] for each in exported.comparisons[None]["samples"]]
    assert {"batch": 4, "seq_len": 32, "past_len": 0, "logits_len": 1} in steps
    assert {"batch": 1, "seq_len": 1, "past_len": 31, "logits_len": 1} in steps


def test_a_sliding_window_and_shared_heads_in_fp16(tmp_path):
    config = hf.MistralConfig(**families.TEXT, num_key_value_heads=1, sliding_window=4)
    hf.MistralForCausalLM(config).save_pretrained(tmp_path)
    exported = with_cache(tmp_path, precision="fp16")
    expected, actual = cached_generate(exported, IDS, attention_mask=MASK, **GREEDY)
    torch.testing.assert_close(actual.logits[-1], expected.logits[-1], rtol=0, atol=2e-3)
    assert actual[kv_cache.cache_keyword(exported.subject.model)].layers[0].keys.dtype == torch.float16


@pytest.mark.parametrize("family", ["t5", pytest.param("bart", marks=pytest.mark.slow)])
def test_an_encoder_decoder_holds_each_weight_once(tmp_path, family):
    exported = with_cache(tmp_path, family)
    assert exported.metadata.wiring.in_place.free_slots == {"t5": "moved", "bart": "none"}[family]
    assert_generates(exported, input_ids=IDS, attention_mask=MASK, use_cache=True)
    assert_generates(exported, input_ids=IDS + 2, use_cache=True)
    cross, decoder = (
        {each.name for each in onnx.load(exported.folder / f"{name}.onnx", load_external_data=False).graph.initializer}
        for name in ("cross", "decoder")
    )
    assert cross
    assert not cross & decoder


def test_whisper_transcribes(tmp_path):
    assert_generates(with_cache(tmp_path, "whisper"), input_features=torch.randn(2, 8, 100), use_cache=True)


@pytest.mark.slow
def test_an_encoder_that_shortens_its_mask_hands_it_to_the_decoder(tmp_path):
    exported = with_cache(families.save("moonshine", tmp_path, processed=True))
    mask = (torch.arange(6000) < torch.tensor([[6000], [2500]])).int()
    assert_generates(exported, input_values=torch.randn(2, 6000), attention_mask=mask, use_cache=True)


def test_a_fault_that_only_steps_show_is_found(tmp_path, monkeypatch):
    def forgetful(cache, piece, slots, length):
        return lay_out(cache, piece, slots, length // 2)

    lay_out = KvCache._lay_out
    monkeypatch.setattr(KvCache, "_lay_out", forgetful)
    with pytest.raises(VerificationError, match="whole model with its components attached"):
        with_cache(tmp_path, "gpt2")


def test_a_fault_at_the_last_position_is_found_with_one_row(tmp_path, monkeypatch):
    def stopping_short(cache, inputs, logits_at):
        return extend(cache, {**inputs, "position_ids": inputs["position_ids"].clip(max=30)}, logits_at)

    extend = KvCache.extend
    monkeypatch.setattr(KvCache, "extend", stopping_short)
    with pytest.raises(VerificationError, match="whole model with its components attached"):
        with_cache(tmp_path, "gpt2", batch_size=1)


def test_a_model_without_keys_and_values_is_refused(tmp_path):
    with pytest.raises(InputError, match="BertForMaskedLM does not generate with a KV cache"):
        with_cache(tmp_path, "bert")
