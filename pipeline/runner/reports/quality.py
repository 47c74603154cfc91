"""What a quality figure leaves out, in the words of both the summary and the page."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def quality_caveats(quality: Mapping[str, Any], most_classes: int | None = None) -> list[str]:
    """Sentences from a manifest's `quality`. Each names up to `most_classes` classes, or all that it holds."""
    sentences = []
    truth = quality.get("true_labels")
    if truth:
        sentences.append(
            f"On the true labels, its {truth['measure']} is {truth['value']:.4f}, and the fp32 model's "
            f"{truth['reference']:.4f}."
        )
    for output, classes in quality.get("unjudged", {}).items():
        names = classes["names"][:most_classes]
        listed = ", ".join(map(str, names))
        if classes["count"] > len(names):
            listed += f" and {classes['count'] - len(names)} more"
        place = output if classes["declared"] else f"{output}, if it stands for classes"
        sentences.append(f"Too few examples to judge in {place}: {listed}.")
    skipped = quality.get("skipped")
    if skipped:
        causes = "; ".join(f"{count} because {cause}" for cause, count in skipped.items())
        sentences.append(f"Skipped {sum(skipped.values())} of the {quality['drawn']} examples drawn: {causes}.")
    sentences += [f"Simulated, {simulation}." for simulation in quality["simulated"]]
    return sentences
