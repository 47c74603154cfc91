"""Times one greedy `generate`. It runs in optimum-onnx's environment too.

It prints as JSON the seconds for the first token and for the rest, and the tokens.

python generate.py pytorch|bundle|optimum FOLDER [TOKENS OF THE PROMPT]
"""

import json
import sys
import time

import torch
import transformers

TOKENS = 128


def main(kind: str, folder: str, prompt_tokens: str = "880") -> None:
    prompt = 1000 + torch.arange(int(prompt_tokens))[None]
    if kind == "bundle":
        from pipeline import load_bundle

        model = load_bundle(folder).model()
    elif kind == "optimum":
        from optimum.onnxruntime import ORTModelForCausalLM

        model = ORTModelForCausalLM.from_pretrained(folder)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    moments = []

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        moments.append(time.perf_counter())
        return scores

    for count in (8, 1 + TOKENS):  # The first call warms up.
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "logits_processor": [note]}
        moments[:] = [time.perf_counter()]
        (tokens,) = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **options)
    print(json.dumps([[moments[1] - moments[0], moments[-1] - moments[1]], tokens.tolist()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
