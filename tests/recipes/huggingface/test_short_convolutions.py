"""Decoders with convolutions over the last few tokens, whose inputs go into the KV cache."""

import pytest
import torch
import transformers as hf

from pipeline import InputError, load_bundle
from tests.recipes.huggingface import families, seeing

IDS = torch.tensor([[9, 30, 41, 17, 8], [1, 1, 1, 1, 20]])
#: The second row has fewer tokens than a convolution sees.
INPUTS = {"input_ids": IDS, "attention_mask": (IDS != 1).long()}


def lfm2(**settings):
    layers = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
    return hf.Lfm2ForCausalLM(hf.Lfm2Config(**seeing.TEXT | layers, block_auto_adjust_ff_dim=False, **settings)), []


def test_the_step_gives_the_tokens_of_the_untouched_model(tmp_path):
    original = seeing.saved(lfm2, tmp_path)
    with seeing.through_components(tmp_path) as model:
        seeing.assert_generates(model, original, INPUTS)
        seeing.assert_generates(model, original, INPUTS, num_beams=2)


def test_a_cache_that_pytorch_has_filled_is_refused(tmp_path):
    original = seeing.saved(lfm2, tmp_path)
    filled = original(IDS[:1, :3], use_cache=True).past_key_values
    with seeing.through_components(tmp_path) as model, pytest.raises(InputError, match="holds every token"):
        model(IDS[:1, 3:], past_key_values=filled)


def test_a_layer_that_makes_something_of_zeros_is_refused(tmp_path):
    """Zeros before the first token would count."""
    model, _ = lfm2(conv_bias=True)
    torch.nn.init.normal_(model.model.layers[0].conv.in_proj.bias)
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not plain keys and values"):
        families.subject_in(tmp_path, kv_cache=True)


@pytest.mark.slow
def test_a_bundle_generates_as_pytorch_does(tmp_path):
    out, original = seeing.built(lfm2, tmp_path, engine=True)
    with load_bundle(out / "onnx") as bundle:
        seeing.assert_generates(bundle.model(), original, INPUTS)
        seeing.assert_generates(bundle.model(), original, {"input_ids": IDS[1:, -1:]}, num_beams=2)
