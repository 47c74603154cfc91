"""A COCO file, as people save it, gives the same true labels or an error that says why not."""

import json

import numpy as np
import pytest
from PIL import Image

from pipeline.data import batches, coco, coco_labels, files_of
from pipeline.errors import InputError
from pipeline.family.subject import Subject
from pipeline.measures.true_labels import UNLABELLED
from tests.quantize import shapes


@pytest.fixture
def document(tmp_path):
    return shapes.save_dataset(tmp_path, count=20)


def truths(path, labels=shapes.LABELS):
    """By the name of each image, its objects."""
    subject = Subject(shapes.Detector(), shapes.sample, labels=labels)
    data = batches.load(subject, {"path": str(path), "resize": "stretch", "normalize": "0..1"}, {}, 1, 0)
    objects = {batch.examples[0]["image"].name: batch.truths[0].objects() for batch in data.calibration + data.held_out}
    return {name: (found.boxes.round(6).tolist(), found.labels.tolist()) for name, found in objects.items()}


def save(tmp_path, document, encoding="utf-8"):
    (tmp_path / "annotations/instances.json").write_text(json.dumps(document, indent=1), encoding)


def with_texts_for_ids(document):
    for annotation in document["annotations"]:
        annotation["image_id"] = str(annotation["image_id"])
        annotation["category_id"] = float(annotation["category_id"])


def with_paths_of_another_machine(document):
    for image in document["images"]:
        image["file_name"] = f"C:\\Users\\ann\\{image['file_name']}"


def with_no_sizes_and_in_another_order(document):
    document["images"] = [{"id": image["id"], "file_name": image["file_name"]} for image in document["images"][::-1]]


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (dict, "utf-8-sig"),
        (dict, "utf-16"),
        (with_texts_for_ids, "utf-8"),
        (with_paths_of_another_machine, "utf-8"),
        (with_no_sizes_and_in_another_order, "utf-8"),
    ],
)
def test_another_way_to_save_it_gives_the_same_labels(tmp_path, document, change, encoding):
    expected = truths(tmp_path / "annotations/instances.json")
    first = document["annotations"][0]
    boxes, labels = expected["0.png"]
    assert boxes[0][0] == pytest.approx(first["bbox"][0] * 16 / 48)
    assert shapes.CATEGORY_IDS[labels[0]] == first["category_id"]
    change(document)
    save(tmp_path, document, encoding)
    assert truths(tmp_path) == expected
    assert len(files_of(str(tmp_path))) == 21


def test_a_missing_image_is_skipped_and_many_are_refused(tmp_path, document):
    (tmp_path / "images/0.png").unlink()
    assert len(truths(tmp_path)) == 19
    for index in (1, 2):
        Image.new("RGB", (32, 48)).save(tmp_path / f"images/{index}.png")
    with pytest.raises(InputError, match=r"2 because .* other proportions .*; 1 because its image is missing .* COCO"):
        truths(tmp_path)
    (tmp_path / "images").rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="none of the 20 images"):
        truths(tmp_path)


@pytest.mark.parametrize(
    ("key", "change", "words"),
    [
        ("annotations", {"bbox": [1, 2, 3]}, "item 1 of `annotations` has a bbox that is not"),
        ("annotations", {"category_id": 99}, "category_id that `categories` lacks"),
        ("images", {"id": 7}, "item 2 of `images` has the id of an earlier image"),
        ("images", {"file_name": None}, "has no file_name"),
    ],
)
def test_a_damaged_record_is_named(tmp_path, document, key, change, words):
    document[key][0] |= change
    save(tmp_path, document)
    with pytest.raises(InputError, match=words):
        truths(tmp_path)


def test_a_file_that_is_cut_short_is_not_passed_over(tmp_path, document):
    (tmp_path / "annotations/instances.json").write_text(json.dumps(document)[:-40])
    with pytest.raises(InputError, match="cut short"):
        files_of(str(tmp_path))


def test_categories_go_by_name_or_else_by_id(tmp_path, document):
    assert {label for _, labels in truths(tmp_path, ()).values() for label in labels} == set(shapes.CATEGORY_IDS)
    assert {label for _, labels in truths(tmp_path, ["cat", "crimson, red"]).values() for label in labels} == {1}
    with pytest.raises(InputError, match="none of the data's 3 categories"):
        truths(tmp_path, ["cat", "dog"])


def annotated(segmentation):
    found = coco.Annotation("5", (2.0, 1.0, 40.0, 4.0), False, segmentation)
    return {coco.COLUMN: coco.Annotations([found], {"5": "cat"}, (48, 6))}


@pytest.mark.parametrize(
    "segmentation",
    [
        [[2, 1, 40, 1, 40, 4, 2, 4]],
        {"size": [6, 48], "counts": [13, *[3] * 75, 50]},
        {"size": [6, 48], "counts": "=330000000000000000000000000000000000000000000000000000000000000000000000000_1"},
    ],
)
def test_polygons_and_run_lengths_give_the_mask(segmentation):
    expected = np.zeros((6, 48), int)
    expected[1:4, 2:40] = 1
    truth = coco_labels.true_labels(annotated(segmentation), ["background", "cat"], (48, 6), is_cropped=False)
    np.testing.assert_array_equal(truth.mask(6, 48), expected)
    truth = coco_labels.true_labels(annotated(segmentation), ["wall", "cat"], (48, 6), is_cropped=False)
    np.testing.assert_array_equal(truth.mask(6, 48), np.where(expected, 1, UNLABELLED))


def test_a_crop_at_the_centre_moves_and_cuts_the_boxes():
    truth = coco_labels.true_labels(annotated(None), ["cat"], (12, 12), is_cropped=True)
    np.testing.assert_allclose(truth.objects().boxes, [[0, 2, 12, 8]])
