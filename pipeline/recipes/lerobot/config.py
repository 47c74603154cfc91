"""The config's section `lerobot`."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, field_validator

from pipeline.config import RecipeSection
from pipeline.config.values import Count, Listed

#: The key under which `image_size` has the size of every camera that it does not name.
OTHER_CAMERAS = "default"
_Size = Annotated[list[Count], Listed, Field(min_length=2, max_length=2)]


class LerobotConfig(RecipeSection):
    #: By camera, the height and width of the robot's images, where the policy's config has another.
    image_size: dict[str, _Size] = Field(default_factory=dict)

    @field_validator("image_size", mode="before")
    @classmethod
    def _one_for_all(cls, value: object) -> object:
        return value if isinstance(value, dict) else {OTHER_CAMERAS: value}
