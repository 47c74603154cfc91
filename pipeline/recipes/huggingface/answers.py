"""The answer of a transformers model to `enginesmith run`. Its outputs show what its task is."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pipeline.errors import InputError, listing
from pipeline.recipes import media
from pipeline.recipes.huggingface.carried import AUDIO, inputs_of, load
from pipeline.runtime.model_files import Question

_NEW_TOKENS = 128
_TOP = 5


def answer(folder: Path, metadata: Mapping[str, Any], model: Any, question: Question) -> dict[str, Any]:
    """`text`, `labels` with their scores, an `embedding` or a `similarity`."""
    inputs = _inputs(folder, metadata, model, question)
    if _embeds(metadata):
        return {"embedding": model(**inputs)["sentence_embedding"][0].tolist(), "output": "sentence_embedding"}
    if model.can_generate():
        return {"text": _generated(load("AutoTokenizer", folder), metadata, model, inputs, question.max_new_tokens)}
    if question.max_new_tokens:
        raise InputError(f"{type(model).__name__} does not generate text.\nLeave out --max-new-tokens.")
    result, names = model(**inputs), model.config.id2label
    task = type(model).__name__.rpartition("For")[2]
    if "logits_per_image" in result:
        return {"similarity": torch.cosine_similarity(result.image_embeds, result.text_embeds).item()}
    if "pred_boxes" in result and question.image:
        size = media.read_image(question.image).size[::-1]
        (found,) = load("AutoImageProcessor", folder).post_process_object_detection(result, target_sizes=[size])
        rows = zip(*(found[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
        return {"labels": [{"label": names[label], "score": score, "box": box} for label, score, box in rows]}
    if task == "CTC":
        return {"text": load("AutoTokenizer", folder).decode(result.logits[0].argmax(-1))}
    if task == "MaskedLM":
        tokenizer = load("AutoTokenizer", folder)
        logits = result.logits[inputs["input_ids"] == tokenizer.mask_token_id]
        if len(logits) != 1:
            raise InputError(f"this model fills in a word.\nPut {tokenizer.mask_token} into the text, once.")
        return _top(logits[0].softmax(-1), lambda token: tokenizer.decode([token]).strip())
    if task == "TokenClassification":
        tokenizer, (scores, labels) = load("AutoTokenizer", folder), result.logits[0].softmax(-1).max(-1)
        rows = zip(inputs["input_ids"][0].tolist(), labels.tolist(), scores.tolist(), strict=True)
        return {
            "labels": [
                {"token": tokenizer.convert_ids_to_tokens(token), "label": names[label], "score": score}
                for token, label, score in rows
                if token not in tokenizer.all_special_ids or token == tokenizer.unk_token_id
            ]
        }
    if "logits" in result and result.logits.ndim == 2:
        logits, kind = result.logits[0], getattr(model.config, "problem_type", None)
        is_apart = kind == "multi_label_classification" or len(logits) == 1
        scores = logits if kind == "regression" else logits.sigmoid() if is_apart else logits.softmax(-1)
        return _top(scores, names.__getitem__)
    if "pooler_output" in result:
        return {"embedding": result.pooler_output[0].flatten().tolist(), "output": "pooler_output"}
    raise InputError(
        f"{type(model).__name__} gives {listing(result)}, which is no label, text or embedding.\n"
        "Call bundle.model() from Python."
    )


def _embeds(metadata: Mapping[str, Any]) -> bool:
    outputs = (each for component in metadata["components"].values() for each in component["outputs"])
    return any(each["name"] == "sentence_embedding" for each in outputs)


def _inputs(folder: Path, metadata: Mapping[str, Any], model: Any, question: Question) -> dict[str, torch.Tensor]:
    takes, is_pair = inputs_of(metadata), "encoder" in metadata["components"]
    main = {each["name"] for each in metadata["components"]["encoder"]["inputs"]} if is_pair else takes
    wanted = {"--text": "input_ids" in main, "--image": "pixel_values" in main, "--audio": not main.isdisjoint(AUDIO)}
    given = {"--text": question.text is not None, "--image": bool(question.image), "--audio": bool(question.audio)}
    if wanted != given:
        flags = " and ".join(flag for flag in wanted if wanted[flag]) or listing(sorted(main))
        raise InputError(f"{type(model).__name__} takes {flags}.\nPass that and no more, or use it from Python.")
    inputs: dict[str, torch.Tensor] = {}
    if question.text is not None:
        if not question.text.strip():
            raise InputError("the text is empty.\nGive --text some words.")
        tokenizer, embeds = load("AutoTokenizer", folder), _embeds(metadata)
        is_tower = question.image and not model.can_generate() and "seq_len" in metadata["axis_ranges"]
        if tokenizer.chat_template and model.can_generate() and not is_pair and not embeds:
            chat = [{"role": "user", "content": question.text}]
            inputs |= tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        else:
            # A text tower may pool its last position, and is then trained on texts padded to its full length.
            full = {"padding": "max_length", "max_length": metadata["axis_ranges"]["seq_len"][1]} if is_tower else {}
            inputs |= tokenizer(question.text, return_tensors="pt", **full)
    if question.image:
        inputs |= load("AutoImageProcessor", folder)(images=media.read_image(question.image), return_tensors="pt")
    if question.audio:
        extractor = load("AutoFeatureExtractor", folder)
        sound, rate = media.read_audio(question.audio, extractor.sampling_rate), extractor.sampling_rate
        if len(sound) > (most := getattr(extractor, "n_samples", len(sound))):
            raise InputError(
                f"{question.audio} lasts {len(sound) / rate:.1f} s, and the model hears {most / rate:g} s at a time.\n"
                "Cut it, or give bundle.model() to transformers' speech pipeline."
            )
        inputs |= extractor(sound, sampling_rate=rate, return_tensors="pt")
    return {name: each for name, each in inputs.items() if name in takes}


def _generated(tokenizer: Any, metadata: Mapping[str, Any], model: Any, inputs: Any, count: int | None) -> str:
    """Greedy, under the checkpoint's other generation settings."""
    is_pair = "encoder" in metadata["components"]
    # A decoder's own prompt is short: Whisper's, the longest, names the language and the task in four tokens.
    axis, prompt = ("decoder_seq_len", 4) if is_pair else ("seq_len", inputs["input_ids"].shape[1])
    room = metadata["axis_ranges"].get(axis, [0, prompt])[1] - prompt + (not is_pair)
    if (count or 1) > room:
        raise InputError(
            f"{count or 1} new tokens do not fit after a prompt of {prompt}: there is room for {max(room, 0)}.\n"
            f"Ask for fewer, or build with a higher axes.{axis}.max."
        )
    (tokens,) = model.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=count or min(room, _NEW_TOKENS))
    return str(tokenizer.decode(tokens if is_pair else tokens[prompt:], skip_special_tokens=True)).strip()


def _top(scores: torch.Tensor, name_of: Any) -> dict[str, Any]:
    values, places = (each.tolist() for each in scores.topk(min(_TOP, len(scores))))
    return {"labels": [{"label": name_of(place), "score": score} for place, score in zip(places, values, strict=True)]}
