"""Image processors of many kinds, and what their steps should be found to be."""

import transformers

from pipeline.export.resizing.rules import Rule

SQUARE = {"height": 40, "width": 40}
BOUNDED = {"shortest_edge": 48, "longest_edge": 80}

#: By a name for the case: the model's name, the processor's settings, its rule and its window.
KNOWN = {
    "fixed": ("ViT", {"size": {"height": 30, "width": 40}}, Rule("fixed", (30, 40)), (30, 40)),
    "crop_pct": ("ConvNext", {"size": {"shortest_edge": 28}}, Rule("shortest", (32,)), (28, 28)),
    "crop": ("CLIP", {"size": {"shortest_edge": 41}, "crop_size": SQUARE}, Rule("shortest", (41,)), (40, 40)),
    "wider crop": ("CLIP", {"size": {"shortest_edge": 33}, "crop_size": SQUARE}, Rule("shortest", (33,)), (40, 40)),
    "flip": ("MobileViT", {"size": {"shortest_edge": 44}, "crop_size": SQUARE}, Rule("shortest", (44,)), (40, 40)),
    "own factor": ("Levit", {"size": {"shortest_edge": 42}, "crop_size": SQUARE}, Rule("shortest", (48,)), (40, 40)),
    "nearest": ("EfficientNet", {"size": SQUARE, "resample": 0}, Rule("fixed", (40, 40)), (40, 40)),
    "bounded": ("Detr", {"size": BOUNDED}, Rule("bounded", (48, 80)), None),
    "closest": (
        "DPT",
        {"size": {"height": 160, "width": 200}, "keep_aspect_ratio": True, "ensure_multiple_of": 8},
        Rule("closest", (160, 200), 8),
        None,
    ),
    "multiples": ("Yolos", {"size": {"shortest_edge": 160, "longest_edge": 320}}, None, None),
    "padded": (
        "RTDetr",
        {"size": {"max_height": 40, "max_width": 40}, "do_pad": True, "pad_size": SQUARE},
        Rule("within", (40, 40)),
        (40, 40),
    ),
}


def processor_of(model, backend="Pil", **settings):
    return getattr(transformers, f"{model}ImageProcessor{backend}")(**settings)
