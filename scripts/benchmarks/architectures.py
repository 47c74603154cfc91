"""The architectures of the sweep, and a tiny random checkpoint of each from its default config."""

from __future__ import annotations

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tiny_settings import SETTINGS
from transformers.models.auto import modeling_auto

#: By `model_type`. Within a kind, roughly the most used first.
KINDS = {
    "Text encoders": """bert roberta distilbert xlm-roberta mpnet deberta-v2 modernbert electra albert camembert esm
        deberta longformer mobilebert big_bird roformer convbert squeezebert ernie megatron-bert xlm flaubert rembert
        data2vec-text luke layoutlm nystromformer fnet xlm-roberta-xl roberta-prelayernorm""",
    "Decoders": """gpt2 llama qwen2 qwen3 mistral gemma gemma2 gemma3_text phi3 phi opt gpt_neox bloom mixtral qwen3_moe
        qwen2_moe falcon gptj gpt_neo gpt_bigcode starcoder2 olmo olmo2 olmoe granite granitemoe cohere cohere2 stablelm
        mpt codegen smollm3 glm glm4 gpt_oss deepseek_v3 biogpt xglm openai-gpt ctrl persimmon nemotron exaone4 lfm2
        phimoe helium arcee mamba""",
    "Encoder-decoders": """t5 bart marian mt5 mbart pegasus m2m_100 umt5 blenderbot blenderbot-small plbart mvp led
        longt5 t5gemma""",
    "Vision": """vit resnet clip dinov2 siglip convnext convnextv2 swin swinv2 deit beit mobilenet_v2 mobilenet_v1
        mobilevit efficientnet regnet segformer dinov2_with_registers vit_msn poolformer bit cvt levit focalnet
        data2vec-vision ijepa""",
    "Speech": """whisper wav2vec2 hubert wavlm audio-spectrogram-transformer wav2vec2-bert wav2vec2-conformer
        data2vec-audio moonshine speech_to_text unispeech unispeech-sat sew""",
    # Of these three kinds, all that transformers has.
    "Object detection": """detr yolos rt_detr rt_detr_v2 d_fine rf_detr deformable_detr table-transformer
        conditional_detr dab-detr deimv2 lw_detr pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4 pp_ocrv5_mobile_det
        pp_ocrv5_server_det pp_ocrv6_medium_det pp_ocrv6_small_det""",
    "Semantic segmentation": """segformer upernet dpt beit mobilevit mobilevitv2 mobilenet_v2 data2vec-vision sapiens2
        tipsv2_dpt""",
    "Depth": "depth_anything dpt zoedepth glpn depth_pro prompt_depth_anything chmv2 tipsv2_dpt",
    "Image-text-to-text": """llava smolvlm qwen2_vl qwen2_5_vl qwen3_vl gemma3 paligemma idefics3 internvl llava_next
        llava_onevision mistral3 idefics2 aya_vision vipllava got_ocr2 deepseek_vl cohere2_vision lfm2_vl glm4v""",
}
#: The head of each architecture of these kinds.
_HEAD_OF_KIND = {
    "Object detection": "OBJECT_DETECTION",
    "Semantic segmentation": "SEMANTIC_SEGMENTATION",
    "Depth": "DEPTH_ESTIMATION",
    "Image-text-to-text": "IMAGE_TEXT_TO_TEXT",
}
#: Any other architecture gets the first of these heads that it has.
_HEADS = (
    *("SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "CTC", "MASKED_LM", "CAUSAL_LM", "ZERO_SHOT_IMAGE_CLASSIFICATION"),
    *("IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION"),
)
#: The most that a setting may be, by its name.
_BOUNDS = {
    r"(\w+_)?n(um)?_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers": 2,
    r"(\w+_)?(hidden|embedding|emb|bottleneck)_(size|dim)|d_model|n_embd|dim": 64,
    r"word_embed_proj_dim|projection_(dim|size)": 64,
    r"(\w+_)?(intermediate_size|ffn_dim)|d_ff|dff|n_inner|(q|kv)_lora_rank": 96,
    r"(\w+_)?(attention_|key_value_|n_|num_)heads?": 4,
    r"(\w+_)?head_dim|d_kv|rotary_dim": 16,
    r"(\w+_)?vocab_size": 200,
    r"n(um)?_(local_|routed_)?experts": 4,
    r"num_experts_per_tok": 2,
    r"n_group|topk_group|first_k_dense_replace|depth_coefficient": 1,
}


#: A config that shrinks to no fewer parameters is not tried.
_MOST_PARAMETERS = 60_000_000


@dataclass(frozen=True)
class Architecture:
    kind: str
    model_type: str

    @property
    def name(self) -> str:
        """That of its class, with the head."""
        heads = [_HEAD_OF_KIND[self.kind]] if self.kind in _HEAD_OF_KIND else _HEADS
        tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in heads]
        tables.append(modeling_auto.MODEL_MAPPING_NAMES)
        name = next(table[self.model_type] for table in tables if self.model_type in table)
        return name if isinstance(name, str) else name[0]

    @property
    def model_class(self) -> Any:
        return getattr(transformers, self.name)

    @property
    def flags(self) -> list[str]:
        """What `enginesmith build` is given besides the model."""
        return ["--kv-cache"] if self.kind == "Image-text-to-text" else []


ARCHITECTURES = [Architecture(kind, name) for kind, names in KINDS.items() for name in names.split()]


def save_tiny(architecture: Architecture, folder: Path) -> None:
    """Write a checkpoint with random weights.

    Raises:
        ValueError: Its config does not shrink enough. transformers raises what it likes for one that is not valid.
    """
    config = _shrunk(architecture)
    with torch.device("meta"):
        count = architecture.model_class(copy.deepcopy(config)).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"its config shrinks only to {count:,} parameters")
    torch.manual_seed(0)
    model = architecture.model_class(config)
    if architecture.kind in _HEAD_OF_KIND:
        _draw_weights(model)
    model.save_pretrained(folder)
    if model.main_input_name in ("input_features", "input_values"):
        extractor = transformers.FEATURE_EXTRACTOR_MAPPING.get(
            type(model.config), transformers.Wav2Vec2FeatureExtractor
        )
        takes_stacked_frames = hasattr(model.config, "feature_projection_input_dim")
        (transformers.SeamlessM4TFeatureExtractor if takes_stacked_frames else extractor)().save_pretrained(folder)


def _draw_weights(model: torch.nn.Module) -> None:
    """These start training with heads of zeros, or layers under which an image fades out. No fault would show."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    if norms and model.main_input_name == "pixel_values":
        # Their statistics are those of one batch, as training would leave them.
        model.eval()
        for norm in norms:
            norm.train().momentum = 1.0
        side = getattr(model.config, "image_size", 224)
        with torch.no_grad():
            model(pixel_values=torch.rand(4, 3, side, side) * 2 - 1)


def _shrunk(architecture: Architecture) -> Any:
    kind = transformers.CONFIG_MAPPING[architecture.model_type]
    settings = SETTINGS.get(architecture.model_type, {}) if architecture.kind in _HEAD_OF_KIND else {}
    shrunk = _changes(kind(**copy.deepcopy(settings)))
    for key, value in settings.items():
        # The settings of a tower or a backbone are laid over its shrunken ones.
        is_part = isinstance(value, dict) and isinstance(shrunk.get(key), transformers.PreTrainedConfig)
        shrunk[key] = shrunk[key].to_dict() | value if is_part else value
    return kind(**shrunk)


def _changes(config: Any) -> dict[str, Any]:
    """Only what changes is passed on, so that the settings that follow from others are worked out again."""
    values, changes = vars(config), {}
    # Widths that grow from stage to stage must still fit their heads, so such a model only loses depth.
    is_staged = any(isinstance(values.get(key), list | tuple) for key in ("depths", "depth", "hidden_sizes", "strides"))
    places = [key for key in ("out_indices", "_out_indices", "backbone_out_indices") if values.get(key)]
    for key, value in values.items():
        bound = next((most for pattern, most in _BOUNDS.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            default = vars(type(value)())
            settings = {name.lstrip("_"): each for name, each in vars(value).items() if each != default.get(name)}
            changes[key] = type(value)(**settings | _changes(value))
        elif key in ("depths", "depth") and is_staged:
            changes[key] = [min(each, 3 if key == "depth" else 1) for each in value]
        elif key.endswith(("_token_id", "_index")) and type(value) is int and value >= 200:
            changes[key] = 3 + value % 5
        elif key in ("vocab_size", "num_key_value_heads") and value is None:
            changes[key] = bound
        elif key in ("pad_token_id", "mask_token_id") and value is None and "token_dropout" in values:
            changes[key] = 1
        elif key == "conv_dim":
            changes[key] = [32] * len(value)
        elif key == "attention_types":
            changes[key] = [[["global", "local"], 1]]
        elif key == "image_size" and type(value) is int and value > 256:
            changes[key] = 224
        elif (
            bound
            and isinstance(value, int | float)
            and not (is_staged and bound > 1)
            and not (places and "layers" in key)
        ):
            changes[key] = type(value)(min(value, bound))
    return changes
