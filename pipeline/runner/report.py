"""What a run did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.contract.manifest import Manifest


@dataclass(frozen=True)
class StepReport:
    stage: str
    #: `None` for a step of the whole model.
    component: str | None
    #: `ran`, `cached`, `failed` or `skipped`.
    status: str
    reason: str
    seconds: float = 0.0

    # The fields below are not public.
    #: Seconds from the start of the run.
    started: float = 0.0
    title: str | None = None
    #: The stage that it serves, if it is no stage itself.
    part_of: str | None = None

    @property
    def label(self) -> str:
        return self.title or " ".join(filter(None, (self.stage, self.component)))

    def to_json(self) -> dict[str, Any]:
        fields = {"stage": self.stage, "component": self.component, "status": self.status, "reason": self.reason}
        return fields | {"seconds": round(self.seconds, 2)}


@dataclass(frozen=True)
class Report:
    ok: bool
    #: The folder of the bundle that this run published or found current.
    bundle: str | None = None
    backend: str | None = None
    verification: str | None = None
    error: str | None = None
    steps: tuple[StepReport, ...] = ()

    #: With `benchmark` among the steps: the latencies.
    benchmark: Mapping[str, Any] | None = None
    #: For a matrix: the report of each variant, by name. `steps` then holds the steps of them all.
    variants: Mapping[str, Report] = field(default_factory=dict)

    # The fields below are not public.
    #: Its hub id, its folder's name or its factory.
    model: str | None = field(default=None, repr=False)
    manifest: Manifest | None = field(default=None, repr=False)
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: The steps that serve a stage, such as loading the model.
    preparation: tuple[StepReport, ...] = field(default=(), repr=False)
    #: What a reader should know of the result, in sentences.
    notes: tuple[str, ...] = field(default=(), repr=False)

    def to_json(self) -> dict[str, Any]:
        """The object that `--json` prints and `report.json` holds."""
        data: dict[str, Any] = {
            "ok": self.ok,
            "bundle": self.bundle,
            "backend": self.backend,
            "verification": self.verification,
            "error": self.error,
            "steps": [step.to_json() for step in self.steps],
        }
        if self.benchmark is not None:
            data["benchmark"] = self.benchmark
        if self.variants:
            data["variants"] = {name: report.to_json() for name, report in self.variants.items()}
            data["steps"] = [
                step | {"variant": name} for name, each in data["variants"].items() for step in each["steps"]
            ]
        return data
