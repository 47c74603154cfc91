"""Reading data for a model that takes tensors, and dividing it."""

import csv
import dataclasses
import json
import logging
import textwrap

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from torch import nn

from pipeline.config.load import load_config
from pipeline.contract.profiles import AxisRange
from pipeline.data import batches, files, files_of, is_code
from pipeline.errors import InputError
from pipeline.recipes import Axis, Subject

RANGES = {"seq_len": AxisRange(2, 4, 6, 2)}
ROWS = [{"x": [[row + 1.0, 0.5]] * (1 + row % 8), "label": row} for row in range(30)]


class Sum(nn.Module):
    def forward(self, x):
        return x.sum(1)


SEQUENCES = Subject(Sum(), lambda batch, seq_len: {"x": torch.randn(batch, seq_len, 2)}, {"seq_len": Axis(4)})


def load(data, subject=SEQUENCES, batch_size=2, seed=0, most=512):
    return batches.load(subject, str(data), RANGES, batch_size, seed, most)


def examples(part):
    return [example for batch in part for example in batch.examples]


def labels(data):
    return [[int(each["label"]) for each in examples(part)] for part in (data.calibration, data.held_out)]


def jsonl(folder, rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


def function(folder, body):
    path = folder / f"data_of_{folder.name}.py"
    path.write_text("import torch\n\n\ndef given():\n" + textwrap.indent(textwrap.dedent(body).strip(), "    "))
    return f"{path}:given"


def test_rows_are_cut_and_padded_into_the_range_beside_their_examples(tmp_path):
    data = load(jsonl(tmp_path, ROWS))
    assert [len(each) for each in labels(data)] == [20, 10]
    for batch in (*data.calibration, *data.held_out):
        x = batch.inputs["x"]
        assert x.dtype == torch.float32 and len(x) == 2 and RANGES["seq_len"].holds(x.shape[1])
        for example, row in zip(batch.examples, x.tolist(), strict=True):
            assert row == (example["x"] + [[0, 0]] * 6)[: x.shape[1]]
            assert len(row) >= min(len(example["x"]), 6)


def test_each_kind_of_table_gives_the_same_parts(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.PARQUET")
    (tmp_path / "rows.json").write_text(json.dumps(ROWS[::-1], indent=2), "utf-8-sig")
    for name, encoding, delimiter in (("a.csv", "utf-8", ","), ("b.CSV", "utf-8-sig", ";"), ("c.tsv", "utf-16", "\t")):
        with (tmp_path / name).open("w", encoding=encoding, newline="") as file:
            rows = [[], [" X", "label"], *(row.values() for row in ROWS), ["", ""]]
            csv.writer(file, delimiter=delimiter).writerows(rows)
    first = load(jsonl(tmp_path, ROWS))
    for path in tmp_path.iterdir():
        assert labels(data := load(path)) == labels(first)
        assert torch.equal(data.held_out[0].inputs["x"], first.held_out[0].inputs["x"])


def test_the_draw_covers_the_whole_file_and_follows_the_seed(tmp_path):
    path = jsonl(tmp_path, ({"x": [[row, 0]], "label": row} for row in range(3000)))
    drawn = labels(load(path, most=90))
    assert [len(each) for each in drawn] == [60, 30]
    assert all({label // 1000 for label in part} == {0, 1, 2} for part in drawn)
    assert drawn == labels(load(path, most=90)) != labels(load(path, most=90, seed=1))


def test_rows_that_the_model_cannot_tell_apart_count_once(tmp_path):
    data = load(jsonl(tmp_path, ({"x": [[row % 12, 0]] * 6 + [[row, 1]], "label": row} for row in range(100))))
    assert sorted(label % 12 for part in labels(data) for label in part) == list(range(12))


def test_unfit_rows_are_counted_in_one_warning_that_quotes_none(tmp_path, caplog):
    unfit = [{"x": "secret"}, {"secret": 1}, {"x": [[1, 2, 3]]}, {"x": [[float("nan"), 1]]}]
    with caplog.at_level(logging.WARNING, "pipeline"):
        data = load(jsonl(tmp_path, ROWS + unfit + [{"x": [[row, 7]], "label": row} for row in range(10)]))
        batches.warn_of_skipped("rows.jsonl", data.skipped)
    assert sum(map(len, labels(data))) == 40
    assert (sum(data.skipped.values()), len(data.skipped), data.drawn) == (4, 4, 44)
    (message,) = caplog.messages
    assert message.startswith("4 examples") and "secret" not in message


def test_data_is_refused_once_more_than_a_tenth_of_it_is_skipped(tmp_path):
    unfit = [{"x": "none", "label": row} for row in range(4)]
    assert load(jsonl(tmp_path, ROWS + unfit[:3])).drawn == 33
    with pytest.raises(InputError, match=r"4 of 34 examples .* are skipped: 4 because its x is no number"):
        load(jsonl(tmp_path, ROWS + unfit))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("few.jsonl", "\n".join(map(json.dumps, ROWS[:7] * 3)), "has 7 distinct examples .* 8 are needed"),
        ("empty.txt", "\n", "has 0 distinct"),
        ("words.txt", "secret\nsecrets", "no column or key named x"),
        ("cut.jsonl", '{"x": 1}\n{"x": "secret', "line 2 is cut short"),
        ("long.csv", "x,label\n1,2\n1,2,secret", "line 3, has a cell in a column that has no name"),
        ("pandas.json", '{"secret": {"0": 1, "1": 2}}', 'orient="records"'),
        ("quote.csv", 'x,label\n"secret,2\n', "stray quote"),
        ("twice.csv", "secret,Secret\n1,2", "names a column twice"),
        ("latin.txt", "secr\xe9t", "not UTF-8"),
        ("damaged.parquet", "secret", "is not Parquet"),
        ("pointer.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("book.xlsx", "secret", "no known kind"),
    ],
    ids=lambda value: value[:14].partition(".")[0] if "." in value[:14] else "",
)
def test_bad_data_is_refused_without_being_quoted(name, content, words, tmp_path):
    (tmp_path / name).write_text(content, "latin-1")
    with pytest.raises(InputError, match=words) as raised:
        load(tmp_path / name)
    assert "secr" not in str(raised.value) and raised.value.__cause__ is None


def test_three_whole_batches_are_needed(tmp_path):
    assert [len(each) for each in labels(load(jsonl(tmp_path, ROWS), batch_size=10))] == [20, 10]
    with pytest.raises(InputError, match=r"33 are needed.\nGive more, or a smaller batch_size"):
        load(jsonl(tmp_path, ROWS), batch_size=11)


X = "x, y = torch.arange(1.0, 13)[:, None, None].expand(12, 4, 2), torch.arange(1, 13)\n"


@pytest.mark.parametrize(
    "body",
    [
        "return [{'x': a, 'y': b} for a, b in zip(x, y)]",
        "yield from ({'x': a.numpy().astype('float64'), 'y': b} for a, b in zip(x.split(5), y.split(5)))",
        "return {'x': x, 'y': y.tolist()}",
        "return torch.utils.data.TensorDataset(x, y)",
        "return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 3)",
        "while True: yield from zip(x, y)",
    ],
)
def test_a_function_may_give_examples_or_batches(body, tmp_path):
    data, seen = load(function(tmp_path, X + body), most=24), []
    for batch in (*data.calibration, *data.held_out):
        seen += [int(each["y"] if isinstance(each, dict) else each[1]) for each in batch.examples]
        assert torch.equal(batch.inputs["x"], torch.tensor(seen[-2:]).float()[:, None, None].expand(2, 4, 2))
    assert sorted(seen) == list(range(1, 13))


def test_a_function_that_fails_is_named_with_its_line(tmp_path):
    with pytest.raises(InputError, match=r"given fails in line 6: ValueError\.\n") as raised:
        load(function(tmp_path, "yield torch.ones(4, 2)\nint('secret')"))
    assert "secret" not in str(raised.value)


def test_values_that_the_model_refuses_are_an_input_error(tmp_path):
    subject = Subject(nn.Embedding(5, 2), lambda batch: {"input": torch.zeros(batch, dtype=torch.int64)})
    with pytest.raises(InputError, match="raises IndexError on the examples"):
        load(jsonl(tmp_path, ({"input": 5 + row} for row in range(9))), subject)


def test_columns_of_numbers_fill_one_vector(tmp_path):
    (tmp_path / "rows.csv").write_text(",a,b,label\n" + "".join(f"0,{row},0.5,{row}\n" for row in range(9)))
    data = load(tmp_path / "rows.csv", Subject(Sum(), lambda batch: {"x": torch.randn(batch, 2)}))
    assert data.held_out[0].inputs["x"].tolist() == [[label, 0.5] for label in labels(data)[1]]


def test_a_family_encodes_for_itself(tmp_path):
    def encode(rows, ranges):
        return {"x": torch.stack([torch.full((ranges["seq_len"].max, 2), float(len(row["text"]))) for row in rows])}

    (tmp_path / "lines.txt").write_text("".join(f"{'a' * count}\r\n" for count in range(10)), "utf-16")
    batch = load(tmp_path / "lines.txt", dataclasses.replace(SEQUENCES, encode=encode)).held_out[0]
    assert batch.inputs["x"][:, 5, 0].tolist() == [len(each["text"]) for each in batch.examples]


@pytest.fixture
def images(tmp_path):
    for index in range(9):
        (folder := tmp_path / "images" / str(index)).mkdir(parents=True)
        Image.new("RGB", (20, 10), (25 * index, 0, 255)).save(folder / "photo.PNG")
    for junk in (".hidden.png", "__MACOSX/photo.png", "Thumbs.db"):
        (tmp_path / "images" / junk).parent.mkdir(exist_ok=True)
        (tmp_path / "images" / junk).write_text("junk")
    return tmp_path / "images"


def test_a_folder_gives_each_image_with_its_subfolder_as_the_label(images):
    batch = load(images, Subject(Sum(), lambda batch: {"x": torch.rand(batch, 3, 5, 10)})).held_out[0]
    label = batch.examples[0]["label"]
    assert batch.examples[0] == {"image": images / label / "photo.PNG", "label": label}
    assert batch.inputs["x"].shape == (2, 3, 5, 10)
    np.testing.assert_allclose(batch.inputs["x"][0, :, 0, 0], [25 * int(label) / 255, 0, 1], rtol=1e-5)


def test_a_table_may_name_images_or_hold_them(images):
    subject, photos = Subject(Sum(), lambda batch: {"x": torch.rand(batch, 4, 8, 3)}), sorted(images.glob("?/*.PNG"))
    assert files_of(str(images)) == photos
    (images / "metadata.csv").write_text("file_name,label\n" + "".join(f"{n}\\photo.PNG,{n}\n" for n in range(9)))
    assert files_of(str(images)) == [images / "metadata.csv", *photos]
    rows = [{"image": {"bytes": path.read_bytes(), "path": None}, "label": at} for at, path in enumerate(photos)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), images / "held.parquet")
    for data in (load(images, subject), load(images / "held.parquet", subject)):
        assert (data.held_out[0].inputs["x"][:, 0, 0, 0] * 255 / 25).round().tolist() == labels(data)[1]


def test_missing_data_and_too_many_files_are_refused(images, monkeypatch):
    for data in (images / "none.txt", f"{images}/none.py:given"):
        with pytest.raises(InputError, match="does not exist"):
            files_of(str(data))
    monkeypatch.setattr(files, "MAX_FILES", 8)
    with pytest.raises(InputError, match="limit of 8 files"):
        files_of(str(images))


def test_the_configs_data_counts_from_its_folder_and_the_flags_from_the_working_one(tmp_path):
    def resolved(written, **overrides):
        (tmp_path / "config.yaml").write_text(f"data: {written}")
        return load_config(tmp_path / "config.yaml", overrides, tmp_path / "here")[0].data.path

    assert resolved("a.txt") == str(tmp_path / "a.txt") and not is_code(resolved("a.txt"))
    assert resolved("a.txt", data="b.txt") == str(tmp_path / "here/b.txt")
    assert resolved("a.py:rows") == f"{tmp_path}/a.py:rows" and is_code(resolved("a.py:rows"))
    assert resolved("some.module:rows") == "some.module:rows" and is_code("some.module:rows")


def vectors(path, shape=(3,)):
    subject = Subject(nn.Identity(), lambda batch: {"input": torch.randn(batch, *shape)}, {})
    data = batches.load(subject, str(path), {}, 1, 0)
    return sorted(each.inputs["input"].flatten().tolist() for each in (*data.calibration, *data.held_out))


TRIPLES = sorted([a, b, c] for a in (0.5, 1, 2) for b in (0.5, 1, 2) for c in (0.5, 1, 2))


@pytest.mark.parametrize("header", ["a,b,c", "x,y,z", "a,b,c,y", "a;b;c"])
def test_rows_with_the_same_values_in_other_columns_are_distinct(tmp_path, header):
    lines = [",".join(map(str, [*row, 7][: len(header) // 2 + 1])) for row in TRIPLES]
    lines = [each.replace(",", ";").replace(".", ",") for each in lines] if ";" in header else lines
    (tmp_path / "rows.csv").write_text("\n".join([header, *lines]))
    assert vectors(tmp_path / "rows.csv") == vectors(tmp_path / "rows.csv", (1, 3)) == TRIPLES


def test_a_vector_keeps_the_order_of_the_first_rows_keys(tmp_path):
    rows = [{"c": c, "b": 0, "a": index} if index else {"a": 0, "b": 0, "c": c} for index, c in enumerate(range(9, 18))]
    assert vectors(jsonl(tmp_path, rows)) == [[index, 0, index + 9] for index in range(9)]
    with pytest.raises(InputError, match="has 4 columns besides any label or id, and the model's input takes 3"):
        vectors(jsonl(tmp_path, [{"t": index, "x": 1, "y": 2, "z": 3} for index in range(9)]))


def test_no_error_of_the_model_quotes_an_example(tmp_path):
    class Fussy(nn.Module):
        def forward(self, x):
            raise TypeError(f"confidential {x}")

    with pytest.raises(InputError, match="raises TypeError") as caught:
        load(jsonl(tmp_path, ROWS), dataclasses.replace(SEQUENCES, model=Fussy(), parts={}))
    assert "confidential" not in str(caught.value)


@pytest.mark.parametrize("seed", range(8))
def test_a_repeated_unfit_row_counts_by_its_share_of_the_file_whatever_the_seed(tmp_path, seed):
    def file_with(one_in):
        rows = ({"x": [[row + 1.0, 0.5]] * 2} if row % one_in else {"x": [[1.0]]} for row in range(3000))
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / "rows.jsonl"

    data = load(file_with(one_in=20), seed=seed, most=100)
    assert sum(data.skipped.values()) / data.drawn == pytest.approx(0.05, abs=0.01)
    with pytest.raises(InputError, match="are skipped"):
        load(file_with(one_in=5), seed=seed, most=100)
