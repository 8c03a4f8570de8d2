"""Cells and files whose meaning a reader could mistake."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.layouts.test_tables import FOUR, table
from tests.tabular import contents, hugging_face, opened, png, shard, write
from vit_jax.data.damage import UnreadableImageError
from vit_jax.errors import UserError

TWO = {"0.png": 0, "0.cls": "0", "1.png": 1, "1.cls": "1"}


@pytest.mark.parametrize("cell", ["#N/A", "#n/a", "#VALUE!", "#REF!", "<NA>", "-nan", r"\N"])
def test_marks_of_a_missing_value_are_blanks(tmp_path, cell):
    assert contents(table(tmp_path, "label", ["a", cell, "b"])) == {0: "a", 2: "b"}
    assert opened(tmp_path, problem="multi_label").classes == ("a", "b")
    assert contents(table(tmp_path, "v", [1.5, cell], problem="regression")) == {0: [1.5]}
    assert contents(table(tmp_path, "a,b", ["1,1", f"{cell},{cell}"])) == {0: [1, 1]}


@pytest.mark.parametrize("cell", ["NA", "n/a", "NaN", "NULL", "None", "?", "-", "unlabeled"])
def test_words_that_may_be_a_class_or_a_missing_value(tmp_path, cell):
    with pytest.raises(UserError, match=r"line 3 .* missing value or a class.*=single_label"):
        table(tmp_path, "label", ["a", cell, "b"])
    for keys in ({"problem": "single_label"}, {"model_classes": ("a", "b", cell)}):
        assert contents(opened(tmp_path, **keys))[1] == cell


def test_what_is_plainly_one_or_the_other(tmp_path):
    assert table(tmp_path, "label", ["rock", "none"]).classes == ("none", "rock")
    assert contents(table(tmp_path, "label", [3, "NA", 4])) == {0: "3", 2: "4"}


def test_names_that_look_alike(tmp_path):
    assert table(tmp_path, "label", ["caf\u00e9", "cafe\u0301"]).classes == ("caf\u00e9",)
    for twin in ("\uff4eut", "n\u200but", "nut\0"):
        with pytest.raises(UserError, match="one class or two"):
            table(tmp_path, "label", ["nut", twin])
    pq.write_table(pa.table({"image": ["0.png"], "Nut": [1], "nut": [0]}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="one class or two"):
        opened(tmp_path / "a.parquet")


def test_roboflows_headings(tmp_path):
    files = {
        "train/_classes.csv": "filename, Nut, Unlabeled, test\n0.png, 1, 0, 0\n1.png, 0, 1, 0\n",
        "valid/_classes.csv": "filename, nut, test\n2.png, 1, 1\n",
    }
    dataset = opened(
        write(tmp_path, files | {"train/0.png": 0, "train/1.png": 1, "valid/2.png": 2})
    )
    assert dataset.classes == ("Nut", "test")
    assert contents(dataset, "train+valid") == {0: [1, 0], 2: [1, 1]}


@pytest.mark.parametrize(
    ("ending", "pattern", "column"),
    [
        ("fine.cls", "{}", "fine.cls"),
        ("scene.cls", "{}", "scene.cls"),
        ("cls2", "{}", "cls2"),
        ("json", '{{"cls": {}}}', "json.cls"),
    ],
)
def test_two_labels_in_one_example(tmp_path, ending, pattern, column):
    path = shard(tmp_path / "a.tar", TWO | {f"{x}.{ending}": pattern.format(x + 7) for x in (0, 1)})
    with pytest.raises(UserError, match=f"any of cls, {column}; set label_column"):
        opened(path)
    assert contents(opened(path, label_column=column)) == {0: "7", 1: "8"}
    assert contents(opened(path, label_column="cls")) == {0: "0", 1: "1"}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"x.xyz": png(2), "x.json": json.dumps({"label": 1})}, "x in .* has no image"),
        ({"x.dcm": "scan"}, "x in .* has no image"),
        ({"2.txt": "cat"}, "2 in .* has no image"),
        ({"2.png": 2, "2.cls.gz": "0"}, "is compressed"),
    ],
)
def test_no_example_of_a_tar_vanishes(tmp_path, extra, message):
    with pytest.raises(UserError, match=message):
        opened(shard(tmp_path / "a.tar", TWO | extra))


def test_a_tars_notes_and_keys(tmp_path):
    notes = {"README.md": "a", "README.txt": "a", "info.json": "{}", "__meta__/1.json": "{}"}
    keys = {"0.split": "train", "1.split": "train", "0.patient.txt": "p", "1.patient.txt": "p"}
    keys |= {"2.png": 2, "2.cls": "0", "2.split": "test", "2.patient.txt": "q"}
    dataset = opened(shard(tmp_path / "a.tar", TWO | notes | keys))
    assert (contents(dataset, "train"), contents(dataset, "test")) == ({0: "0", 1: "1"}, {2: "0"})
    assert [*dataset.possible_groups("train")] == ["patient"]


def test_a_null_image_in_parquet_is_unreadable(tmp_path):
    hugging_face(tmp_path / "test.parquet", [None], [0], ["a"])
    with pytest.raises(UnreadableImageError):
        opened(tmp_path).split("test").read(0)


def test_long_runs_in_a_line(tmp_path):
    """A reader that is quadratic in any of these would take hours."""
    gap = " " * 1_000_000
    lines = f"images/0{gap}cat\nimages/1.png{gap}dog\n{'x/' * 500_000}images/2.png cat\n"
    assert contents(opened(write(tmp_path, {"train.txt": lines, **FOUR}))) == {
        0: "cat",
        1: "dog",
        2: "cat",
    }
    with pytest.raises(UserError, match="is missing"):
        opened(write(tmp_path, {"train.txt": f"images/0.png cat\na{gap}b/c{gap}d/e dog\n"}))
    digits = "1" * 1_000_000 + "x"
    write(tmp_path, {"train.txt": f"0.png {digits}\n1.png 1\n2.png 2\n"})
    assert opened(tmp_path).classes == ("1", digits, "2")
