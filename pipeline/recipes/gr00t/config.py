"""The config's section `gr00t`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field, model_validator

from pipeline.config import RecipeSection
from pipeline.config.values import Count, Listed, Text, Word


class Gr00tConfig(RecipeSection):
    PATHS = ("dataset_path",)
    PATHS_OR_HUB_IDS = ("backbone",)
    BAKED_IN = ("export_mode", "execution_profile", "letterbox")
    ASSUMED: ClassVar[Mapping[str, object]] = {"execution_profile": "baseline"}

    dataset_path: Text | None = None
    embodiment_tag: Text | None = None
    export_mode: Annotated[Literal["full_pipeline", "action_head", "dit_only"], Word] = "full_pipeline"
    execution_profile: Annotated[Literal["baseline", "optimized"], Word] = "baseline"
    #: The folder or hub id of the backbone's tokenizer and processors, in place of the one that the checkpoint names.
    backbone: Text | None = None
    #: The cameras' height and width, for observations that are made up.
    image_size: Annotated[list[Count], Listed, Field(min_length=2, max_length=2)] | None = None
    #: Whether images are padded to a square, in place of the checkpoint's `letter_box_transform`.
    letterbox: bool | None = None
    #: How many cameras the demo has. A checkpoint names its own.
    cameras: Annotated[Count, Field(le=16)] | None = None

    @model_validator(mode="after")
    def _loop_has_its_head(self) -> Gr00tConfig:
        if (self.execution_profile, self.export_mode) == ("optimized", "dit_only"):
            raise ValueError(
                "cannot have the export_mode dit_only with the execution_profile optimized, whose engine holds the "
                "whole action head; choose action_head or full_pipeline"
            )
        return self
