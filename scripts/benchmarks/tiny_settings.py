"""Settings of the sweep's architectures whose default config does not run, or whose sizes must fit each other."""

from __future__ import annotations

from typing import Any


def _stages(*numbers: int) -> dict[str, Any]:
    return {"out_features": [f"stage{number}" for number in numbers], "out_indices": list(numbers)}


_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [16, 32, 48, 64], "depths": [1, 1, 1, 1]}
_DETR = {"backbone_config": _RESNET | _stages(4)}
_HYBRID = {"encoder_hidden_dim": 64, "decoder_in_channels": [64] * 3, "num_queries": 30}
_RT_DETR = _HYBRID | {
    "backbone_config": _RESNET | {"model_type": "rt_detr_resnet"} | _stages(2, 3, 4),
    "encoder_in_channels": [32, 48, 64],
}
_HGNET = {"model_type": "hgnet_v2", "stage_num_blocks": [1, 1, 1, 1], "stage_numb_of_layers": [2, 2, 2, 2]}
_D_FINE = _HYBRID | {"backbone_config": _HGNET | _stages(2, 3, 4)}
_WINDOWS = {"vertical_long_to_small": (1, 0), "horizontal_small_to_long": (0, 1), "symmetric": (1, 1)}
_TEXT_DETECTOR = {
    "backbone_config": _HGNET | _stages(1, 2, 3, 4),
    "neck_out_channels": 32,
    "reduce_factor": 2,
    "kernel_list": [3, 2, 2],
    "scale_factor_list": [1, 2, 4, 8],
    "intraclass_block_config": {"reduce_channel": [1, 1, 0], "return_channel": [1, 1, 0]}
    | {
        f"{name}_conv_{'long_' * (name == 'symmetric')}{ratio}ratio": [[2 * tall + 1, 2 * wide + 1], 1, [tall, wide]]
        for name, (tall, wide) in _WINDOWS.items()
        for ratio in ("long", "mid", "short")
    },
}
_FOUR_LAYERS = {"num_hidden_layers": 4} | _stages(1, 2, 3, 4)
_NECK = {"neck_hidden_sizes": [16, 32, 48, 64]}
_DINO = _NECK | {"backbone_config": {"model_type": "dinov2", "reshape_hidden_states": False} | _FOUR_LAYERS}
_BEIT = _FOUR_LAYERS | {"add_fpn": True}
_EVEN_GRID = {"vision_config": {"patch_size": 28}}
_TWO_TILES = {"image_grid_pinpoints": [[224, 448], [448, 224]]}
_QWEN_TEXT = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_QWEN_TOWER = {"depth": 2, "out_hidden_size": 64}

#: By `model_type`.
SETTINGS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["detr", "table-transformer", "conditional_detr", "dab-detr"], _DETR),
    "deformable_detr": {"backbone_config": _RESNET | _stages(2, 3, 4)},
    **dict.fromkeys(["rt_detr", "rt_detr_v2"], _RT_DETR),
    **dict.fromkeys(["d_fine", "deimv2", "pp_doclayout_v4"], _D_FINE),
    "pp_doclayout_v2": _D_FINE | {"class_thresholds": [0.5, 0.5], "class_order": [0, 1]},
    "pp_doclayout_v3": _HYBRID | {"backbone_config": _HGNET | _stages(1, 2, 3, 4)},
    "rf_detr": {
        "num_queries": 30,
        "backbone_config": {"model_type": "rf_detr_dinov2", "image_size": 224} | _FOUR_LAYERS,
    },
    "lw_detr": {
        "image_size": 256,
        "projector_scale_factors": [1.0],
        "num_queries": 30,
        "backbone_config": {"model_type": "lw_detr_vit", "window_block_indices": [0, 2]} | _FOUR_LAYERS,
    },
    **dict.fromkeys(["pp_ocrv5_server_det", "pp_ocrv6_medium_det"], _TEXT_DETECTOR),
    "pp_ocrv6_small_det": {
        "backbone_config": _RESNET | _stages(1, 2, 3, 4),
        "layer_list_out_channels": [16, 32, 48, 64],
    },
    "sapiens2": {"head_config": {"upsample_out_channels": [16, 16], "conv_out_channels": [16]}},
    "upernet": {"backbone_config": _RESNET | _stages(1, 2, 3, 4), "hidden_size": 32},
    "dpt": _NECK | {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3]},
    "beit": _BEIT,
    "data2vec-vision": {"num_hidden_layers": 4, "out_indices": [0, 1, 2, 3]},
    **dict.fromkeys(["depth_anything", "prompt_depth_anything"], _DINO),
    "tipsv2_dpt": _NECK
    | {"backbone_config": {"model_type": "tipsv2_vision_model", "reshape_hidden_states": False} | _FOUR_LAYERS},
    "chmv2": {
        "backbone_config": {"model_type": "dinov3_vit", "return_class_token": True} | _FOUR_LAYERS,
        "post_process_channels": [16, 32, 48, 64],
    },
    "zoedepth": _NECK
    | {"backbone_config": {"model_type": "beit", "reshape_hidden_states": False} | _FOUR_LAYERS}
    | {"bottleneck_features": 64},
    "depth_pro": {
        "patch_size": 56,
        "intermediate_hook_ids": [1, 0],
        "intermediate_feature_dims": [16, 16],
        "scaled_images_feature_dims": [32, 32, 16],
        **{f"{part}_model_config": {"model_type": "dinov2", "image_size": 56} for part in ("image", "patch", "fov")},
    },
    "qwen2_vl": {"text_config": _QWEN_TEXT, "vision_config": {"depth": 2, "embed_dim": 32}},
    "qwen2_5_vl": {"text_config": _QWEN_TEXT, "vision_config": _QWEN_TOWER | {"fullatt_block_indexes": [1]}},
    "qwen3_vl": {"text_config": _QWEN_TEXT, "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
    "glm4v": {"text_config": _QWEN_TEXT, "vision_config": _QWEN_TOWER},
    "got_ocr2": {"text_config": {"model_type": "qwen2", "num_hidden_layers": 2}},
    **dict.fromkeys(["smolvlm", "idefics3"], _EVEN_GRID),
    **dict.fromkeys(["llava_next", "llava_onevision"], _TWO_TILES),
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "lfm2_vl": {
        "text_config": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}
    },
    "gemma3": {"mm_tokens_per_image": 49},
}
