"""What was measured on the user's data, as the manifest and the metadata record it."""

from __future__ import annotations

from typing import TypedDict


class FigureRecord(TypedDict):
    output: str
    #: The output's worst class or channel.
    part: str | None
    measure: str
    value: float
    min: float


class UnjudgedClasses(TypedDict):
    """The classes of one output that have too few examples."""

    count: int
    names: list[str]
    #: Whether the recipe said that the output holds classes.
    declared: bool


class DimensionError(TypedDict):
    error: float
    #: As a share of the dimension's spread.
    relative: float


class TrueLabelsRecord(TypedDict):
    #: `mAP` or `mean IoU`.
    measure: str
    #: That of the fp32 model, and that of the bundle.
    reference: float
    value: float


class _QualityOfEveryRelease(TypedDict):
    measure: str
    value: float
    #: The budget.
    min: float
    examples: int
    #: `graph` or `engine`.
    measured_on: str
    #: What a CPU did in a GPU's place, in words.
    simulated: list[str]


class QualityRecord(_QualityOfEveryRelease, total=False):
    outputs: list[str]
    figures: list[FigureRecord]
    unjudged: dict[str, UnjudgedClasses]
    #: For a policy: the output whose `dimensions` are listed.
    dimensions_of: str
    dimensions: dict[str, DimensionError]
    true_labels: TrueLabelsRecord
    drawn: int
    #: By cause, how many of the `drawn` examples were left out.
    skipped: dict[str, int]
