"""Where a model comes from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.config import Config, ModelConfig


@dataclass(frozen=True)
class Source:
    recipe: str
    #: The folder that `model.path` names; for a hub id, its download.
    folder: Path | None

    # The fields below are not public.
    #: The parts of the config that loading depends on. Variants that agree on them share one loaded model.
    config: Config
    #: Where the config's importable modules are looked for.
    root: Path
    #: The files that loading reads, under labels that say what changed: "weights", "model files".
    files: Mapping[str, Sequence[Path]] = field(default_factory=dict)
    #: Whether `files` holds all the weights. If not, each run loads the model to see whether it changed.
    complete: bool = False
    #: What the metadata records of the origin. It holds no path.
    origin: Mapping[str, Any] = field(default_factory=dict)
    #: Other folders that a recipe's `locate` found for its `load`.
    places: Mapping[str, Path] = field(default_factory=dict)

    @property
    def model(self) -> ModelConfig:
        """The config's `model` section."""
        assert self.config.model is not None
        return self.config.model

    @property
    def has_code(self) -> bool:
        """Whether loading runs a function of the user's. Not public."""
        return bool(self.model.factory or self.model.sample)

    @property
    def may_need_gpu(self) -> bool:
        """Whether loading runs any code that is not ours, and so may call `.cuda()`. Not public."""
        return self.has_code or not self.complete or self.model.trust_remote_code or "device_map" in self.model.args
