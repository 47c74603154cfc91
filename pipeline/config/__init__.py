"""The config: its model, and how it is read from YAML or JSON and from flags."""

from pipeline.config.load import load_config
from pipeline.config.schema import IMAGE_AXES, AxisConfig, Config, ModelConfig, TensorRTConfig
from pipeline.config.sections import BackendSection, RecipeSection

__all__ = [
    "IMAGE_AXES",
    "AxisConfig",
    "BackendSection",
    "Config",
    "ModelConfig",
    "RecipeSection",
    "TensorRTConfig",
    "load_config",
]
