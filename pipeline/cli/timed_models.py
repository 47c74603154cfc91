"""The decoder and the ResNet that `doctor --prove` times. Their weights are random, so nothing is downloaded.

It runs as a process of its own, in the folder of the trials:

    python -m pipeline.cli.timed_models save decoder|resnet
    python -m pipeline.cli.timed_models generate BUNDLE cpu|cuda
"""

from __future__ import annotations

import functools
import json
import sys

import torch
import transformers

from pipeline import load_bundle
from pipeline.runtime.latency import Clock

_PROMPT_TOKENS = 256
_NEW_TOKENS = 64


def save(name: str) -> dict[str, int]:
    torch.manual_seed(0)
    if name == "resnet":
        widths = [64, 128, 256, 512]
        config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=widths, image_size=224)
        model = transformers.ResNetForImageClassification(config)
    else:
        config = transformers.LlamaConfig(
            vocab_size=8192,
            hidden_size=512,
            intermediate_size=1536,
            num_hidden_layers=4,
            num_attention_heads=8,
            num_key_value_heads=4,
            max_position_embeddings=512,
            eos_token_id=None,
        )
        model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(name)
    return {"parameters": model.num_parameters()}


def generate(path: str, device: str) -> dict[str, dict[str, float]]:
    """Time `generate` through the bundle, and in PyTorch on the same device and in the same precision."""
    on_gpu = device == "cuda"
    dtype = torch.float16 if on_gpu else torch.float32
    original = transformers.AutoModelForCausalLM.from_pretrained("decoder", dtype=dtype).to(device)
    with load_bundle(path, cuda_graphs=on_gpu) as bundle:
        return {"engine": _speed(bundle.model(), "cpu"), "eager": _speed(original, device)}


def _speed(model: transformers.PreTrainedModel, device: str) -> dict[str, float]:
    prompt = torch.arange(3, 3 + _PROMPT_TOKENS, device=device)[None]

    def run(count: int) -> None:
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False).tolist()

    clock = Clock(iterations=5, warmup=2, on_gpu=device == "cuda")
    first = clock.time(functools.partial(run, 1))["median_ms"]
    whole = clock.time(functools.partial(run, 1 + _NEW_TOKENS))["median_ms"]
    return {"first_token_ms": first, "tokens_per_second": 1000 * _NEW_TOKENS / (whole - first)}


if __name__ == "__main__":
    print(json.dumps(save(sys.argv[2]) if sys.argv[1] == "save" else generate(*sys.argv[2:])))
