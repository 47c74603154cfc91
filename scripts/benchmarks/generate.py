"""Times one greedy `generate`, and prints its seconds and tokens as JSON. It runs in optimum-onnx's environment too.

python generate.py pytorch|bundle|optimum FOLDER
"""

import json
import sys
import time

import torch
import transformers

TOKENS = 128
PROMPT = torch.arange(1000, 1016)[None]


def main(kind: str, folder: str) -> None:
    if kind == "bundle":
        from pipeline import load_bundle

        model = load_bundle(folder).model()
    elif kind == "optimum":
        from optimum.onnxruntime import ORTModelForCausalLM

        model = ORTModelForCausalLM.from_pretrained(folder)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for count in (8, TOKENS):  # The first call warms up.
        began, options = time.perf_counter(), {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
        (tokens,) = model.generate(input_ids=PROMPT, attention_mask=torch.ones_like(PROMPT), **options)
    print(json.dumps([time.perf_counter() - began, tokens.tolist()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
