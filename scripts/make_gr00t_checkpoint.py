#!/usr/bin/env python3
"""Write a GR00T N1.7 checkpoint with random weights, in NVIDIA's layout. It needs the extra `gr00t`, and no network.

FOLDER/checkpoint is the model. FOLDER/backbone stands in for the backbone's repository: a tokenizer with one token
for each byte, and the image processors.
"""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any

import click
import safetensors.torch
import tokenizers
import torch
import transformers
from lerobot.policies.groot import groot_n1_7

STATE = {"position": 3, "rotation": 3, "gripper": 2}
ACTION = {"position": 3, "rotation": 3, "gripper": 1}
_TOKEN_IDS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_CHAT = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' }}{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}"
)


def write(
    folder: Path,
    *,
    full_size: bool = False,
    cameras: int = 2,
    tag: str = "new_embodiment",
    seed: int = 0,
    head_seed: int | None = None,
    **settings: Any,
) -> Path:
    """`settings` go into the model's config. Returns the checkpoint's folder."""
    backbone, checkpoint = folder.resolve() / "backbone", folder.resolve() / "checkpoint"
    _write_backbone(backbone, full_size)
    config = groot_n1_7.GR00TN17Config(model_name=str(backbone), **({} if full_size else _small_head()) | settings)
    with torch.device("meta"):
        model = groot_n1_7.GR00TN17(config, {"local_files_only": True}, load_backbone_weights=False)
    config.save_pretrained(checkpoint)
    _write_weights(checkpoint, model, {"backbone": seed, "action_head": seed if head_seed is None else head_seed})
    _write_embodiment(checkpoint, tag, [f"camera{index}" for index in range(cameras)])
    return checkpoint


def _small_head() -> dict[str, Any]:
    usual, two_heads = groot_n1_7.GR00T_N1_7_DEFAULTS, {"num_attention_heads": 2}
    dit = {"num_layers": 4, "attention_head_dim": 16, "output_dim": 24}
    return {
        "select_layer": 4,
        "backbone_embedding_dim": 48,
        "input_embedding_dim": 32,
        "hidden_size": 24,
        "diffusion_model_cfg": usual["diffusion_model_cfg"] | two_heads | dit,
        "vl_self_attention_cfg": usual["vl_self_attention_cfg"]
        | two_heads
        | {"num_layers": 1, "attention_head_dim": 24},
    }


def _write_backbone(folder: Path, full_size: bool) -> None:
    vocabulary = {letter: index for index, letter in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    by_byte = tokenizers.ByteLevelBPETokenizer(vocabulary, [])
    by_byte.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *_TOKEN_IDS.values()])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(by_byte.to_str()), pad_token="<|endoftext|>", chat_template=_CHAT
    )
    patches = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    config = groot_n1_7._cosmos_reason2_qwen3_vl_config()
    config.update({key: by_byte.token_to_id(token) for key, token in _TOKEN_IDS.items()})
    if not full_size:
        text, vision = config.text_config, config.vision_config
        text.update({"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None, "num_hidden_layers": 6})
        text.update({"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2})
        text.update({"head_dim": 16, "rope_parameters": text.rope_parameters | {"mrope_section": [4, 2, 2]}})
        text.dtype = torch.float32
        vision.update({"depth": 4, "deepstack_visual_indexes": [0, 1, 2], "num_position_embeddings": 100})
        vision.update({"hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 48})
    processors = transformers.Qwen2VLImageProcessor(**patches), transformers.Qwen3VLVideoProcessor(**patches)
    for each in (tokenizer, config, *processors):
        each.save_pretrained(folder)


def _write_weights(folder: Path, model: torch.nn.Module, seeds: dict[str, int]) -> None:
    """One shard for each half of the model. With the stock initialisation, actions hardly depend on the observation."""
    index = {}
    for number, (half, seed) in enumerate(seeds.items(), 1):
        shard, tensors = f"model-{number:05}-of-{len(seeds):05}.safetensors", {}
        for name, parameter in model.get_submodule(half).named_parameters(half):
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            values = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1 or name.endswith(".b"):
                values = values / 10 + name.endswith(".weight")
            else:
                values /= (parameter.shape[1] if name.endswith(".W") else parameter[0].numel()) ** 0.5
            tensors[name], index[name] = values.bfloat16(), shard
        safetensors.torch.save_file(tensors, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def _write_embodiment(folder: Path, tag: str, cameras: list[str]) -> None:
    def statistics(groups: dict[str, int]) -> dict[str, Any]:
        values = {"min": -2.0, "q01": -1.5, "mean": 0.0, "std": 1.0, "q99": 1.5, "max": 2.0}
        return {group: {key: [value] * width for key, value in values.items()} for group, width in groups.items()}

    keys = {"video": cameras, "state": list(STATE), "action": list(ACTION), "language": ["annotation.human.task"]}
    modalities: dict[str, Any] = {kind: {"delta_indices": [0], "modality_keys": names} for kind, names in keys.items()}
    modalities["action"]["delta_indices"] = list(range(16))
    modalities["action"]["action_configs"] = [{"rep": "ABSOLUTE", "type": "NON_EEF", "format": "DEFAULT"}] * len(ACTION)
    images = {"image_target_size": [256, 256], "shortest_image_edge": 256, "crop_fraction": 0.95}
    sizes = {"max_action_horizon": 40, "max_state_dim": 132, "max_action_dim": 132}
    processor = {"modality_configs": {tag: modalities}, "use_albumentations": True, **sizes, **images}
    documents = {
        "processor_config.json": {"processor_class": "Gr00tN1d7Processor", "processor_kwargs": processor},
        "statistics.json": {tag: {"state": statistics(STATE), "action": statistics(ACTION)}},
        "embodiment_id.json": {tag: 10},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document, indent=2))


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--full-size", is_flag=True, help="The 3B model's architecture (6 GB), in place of a tiny one.")
@click.option("--cameras", type=click.IntRange(1), default=2, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--head-seed", type=int, help="Another seed for the action head, as if only that were fine-tuned.")
def main(folder: Path, **options: Any) -> None:
    click.echo(write(folder, **options))


if __name__ == "__main__":
    main()
