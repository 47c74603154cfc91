"""mAP and mean IoU see each way in which boxes and masks go wrong, and forgive what rounding does."""

import numpy as np
import pytest

from pipeline.measures.average_precision import Targets, match, mean_average_precision
from pipeline.measures.comparison import Comparison, deciding
from pipeline.measures.objects import Detections, by_photo

CLASSES = 40
RARE = CLASSES
NAMES = [*(f"common {index}" for index in range(CLASSES)), "rare", "never seen"]


def detections(seed):
    """Every tenth photo has one object of the rare class."""
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 400, (8, 2))
    labels = random.integers(CLASSES, size=8)
    labels[0] = RARE if seed % 10 == 0 else labels[0]
    scores = np.append(0.95, random.uniform(0.5, 1, 7))
    return {
        "boxes": np.hstack([corners, corners + random.uniform(40, 200, (8, 2))]),
        "scores": scores,
        "labels": labels,
    }


def rows_of(found, chosen):
    return {name: values[chosen] for name, values in found.items()}


def compared(make, change, count=60):
    comparison = Comparison(labels=NAMES)
    for seed in range(count):
        comparison.add(make(seed), change(make(seed)))
    return comparison


def rounded(found):
    """Rows move a little, change places and cross the threshold."""
    random = np.random.default_rng(0)
    found["boxes"] += random.normal(0, 0.2, (8, 4))
    found["scores"] += random.normal(0, 0.02, 8)
    return rows_of(found, random.permutation(np.flatnonzero(found["scores"] > 0.5)))


def with_made_up_class(found):
    extra = {"boxes": [[500, 500, 600, 600]], "scores": [0.9], "labels": [RARE + 1]}
    return {name: np.concatenate([values, extra[name]]) for name, values in found.items()}


def test_what_rounding_does_to_detections_passes_and_an_unseen_class_is_named():
    comparison = compared(detections, rounded)
    assert deciding(comparison.figures()).margin > 0.05
    assert "never seen" in comparison.unjudged()["boxes"]
    assert 0 < comparison.cost() < 0.2


@pytest.mark.parametrize(
    ("ruin", "words"),
    [
        (lambda found: found | {"boxes": found["boxes"] + 6}, "mAP"),
        (lambda found: found | {"labels": found["labels"] // 2 * 2}, "worst class"),
        (lambda found: found | {"scores": found["scores"] * 0.7}, "(scores)"),
        (lambda found: found | {"scores": found["scores"] * np.nan}, "NaN"),
        (lambda found: rows_of(found, found["labels"] != RARE), "rare"),
        (lambda found: rows_of(found, []), ""),
        (with_made_up_class, "never seen"),
    ],
)
def test_ruined_detections_fail(ruin, words):
    failing = [figure.subject for figure in compared(detections, ruin).figures() if figure.margin < 0]
    assert any(words in subject for subject in failing)


@pytest.mark.parametrize("shift", [0, 6])
def test_scores_that_are_logits_count_below_zero_too(shift):
    def with_logits(seed):
        found = detections(seed)
        return found | {"scores": np.append(0.2, 2 - 4 * found["scores"][1:])}

    def change(found):
        found["boxes"][1:] += shift
        return found

    assert (deciding(compared(with_logits, change).figures()).margin > 0) == (shift == 0)


def test_an_output_with_a_row_for_each_detection_is_compared_object_by_object():
    def with_points(seed):
        found = detections(seed)
        return found | {"points": found["boxes"][:, :2] * 2}

    assert deciding(compared(with_points, rounded).figures()).margin > 0
    assert deciding(compared(with_points, lambda found: found | {"points": -found["points"]}).figures()).margin < 0


@pytest.mark.parametrize(
    "outputs", [rows_of(detections(0), []) | {"depth": np.arange(9.0)}, {"labels": np.zeros((16, 16), int)}]
)
def test_a_reference_that_finds_nothing_has_no_figure(outputs):
    assert compared(lambda _: outputs, dict).figures() == []


def test_detections_are_recognized_in_each_form():
    found = detections(0)
    batched = {name: values[None] for name, values in found.items()}
    forms = [
        found,
        batched,
        {f"output_0.{name}": values for name, values in found.items()},
        {f"output_{place}": values for place, values in enumerate(batched.values())},
    ]
    for outputs in forms:
        np.testing.assert_equal(by_photo(outputs, 1), [found])
    assert len(Detections.from_outputs(by_photo(batched | {"count": np.array([3])}, 1)[0]).scores) == 3
    assert "depth" in by_photo(forms[2] | {"depth": np.zeros(3)}, 1)[0]
    assert by_photo(found | {"labels": found["scores"]}, 1) is None


def crowded_photo(seed):
    """Detections around some true objects, of which one in five is a crowd."""
    random = np.random.default_rng(seed)
    truth = detections(seed)
    truth["labels"] %= 3
    found = rows_of(truth, random.integers(8, size=14))
    found["boxes"] += random.normal(0, 6, (14, 4))
    found["scores"] = random.uniform(0.01, 1, 14)
    is_crowd = random.random(8) < 0.2
    return Detections.from_outputs(found), Targets(truth["boxes"], truth["labels"], is_crowd, is_crowd)


def test_map_is_what_pycocotools_gave_for_the_same_boxes():
    matches = [match(*crowded_photo(seed)) for seed in range(30)]
    assert mean_average_precision(matches) == pytest.approx(0.4765402159, abs=1e-9)


def mask(seed):
    """Blocks of common classes, and in every tenth photo a small object."""
    labels = np.kron(np.random.default_rng(seed).integers(CLASSES, size=(2, 2)), np.ones((32, 32), int))
    if seed % 10 == 0:
        labels[4:7, 4:7] = RARE
    return {"labels": labels}


def with_flipped_pixels(found):
    found["labels"][31, 20:40] = found["labels"][32, 20:40]
    return found


def test_near_ties_at_a_masks_borders_pass():
    figure = deciding(compared(mask, with_flipped_pixels).figures())
    assert figure.measure == "mean IoU against the fp32 model's answers"
    assert 0.98 < figure.value < 1


@pytest.mark.parametrize(
    ("ruin", "words"),
    [(lambda labels: np.roll(labels, 4, 0), "mean IoU"), (lambda labels: np.where(labels == RARE, 0, labels), "rare")],
)
def test_a_shifted_mask_and_a_lost_small_class_fail(ruin, words):
    figures = compared(mask, lambda found: {"labels": ruin(found["labels"])}).figures()
    assert any(words in figure.subject for figure in figures if figure.margin < 0)
