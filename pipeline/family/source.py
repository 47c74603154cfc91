"""Where a model comes from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pipeline.config import Config, ModelConfig, RecipeSection

_Section = TypeVar("_Section", bound=RecipeSection)


@dataclass(frozen=True)
class Source:
    """What a recipe's `locate` and `load` get: the `recipe`'s name, and where its model comes from."""

    recipe: str
    #: The folder that `model.path` names; for a hub id, its download.
    folder: Path | None

    #: Not public. The parts of the config that loading depends on. Variants that agree on them share one loaded model.
    config: Config
    #: Not public. Where the config's importable modules are looked for.
    root: Path
    #: The files that loading reads, under labels that say what changed: "weights", "model files".
    files: Mapping[str, Sequence[Path]] = field(default_factory=dict)
    #: Whether the recipe reads nothing but `files`. If not, each run loads and traces the model.
    complete: bool = False

    # The fields below are not public.
    #: What the metadata records of the origin. It holds no path.
    origin: Mapping[str, str] = field(default_factory=dict)
    #: Other folders that a recipe's `locate` found for its `load`.
    places: Mapping[str, Path] = field(default_factory=dict)

    @property
    def model(self) -> ModelConfig:
        """The config's `model` section."""
        assert self.config.model is not None
        return self.config.model

    def section(self, kind: type[_Section]) -> _Section:
        """Return the recipe's own section of the config, or its defaults if the config has none.

        Args:
            kind: Its class, which the package registers in `enginesmith.sections` under the recipe's name.

        Raises:
            InputError: The config lacks the section, and one of its keys has no default.
        """
        return self.config.section(kind)

    @property
    def kv_cache(self) -> bool:
        """Whether the config asks for a KV cache."""
        return self.config.kv_cache

    @property
    def weight_labels(self) -> list[str]:
        """The labels of `files` under which weights lie. Not public."""
        return [label for label in self.files if "weights" in label]

    @property
    def functions(self) -> list[str]:
        """The user's functions that loading imports, as the config names them. Not public."""
        named = self.model.factory, self.model.sample, self.config.preprocess, self.config.postprocess
        return [reference for reference in named if reference]

    @property
    def has_code(self) -> bool:
        """Whether loading runs code that may read anything. Not public."""
        return bool(self.functions or not self.complete)

    @property
    def is_declared(self) -> bool:
        """Whether the recipe or the config's `model.inputs` vouches for all that the model reads. Not public."""
        return not self.has_code or self.model.inputs is not None

    @property
    def may_need_gpu(self) -> bool:
        """Whether loading runs any code that is not ours, and so may call `.cuda()`. Not public."""
        return self.has_code or self.model.trust_remote_code or "device_map" in self.model.args
