"""Splits and groups that the user's files give are honoured or asked about, and never pooled."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.layouts.test_tables import CLEAN, FOLDERS, FOUR, PETS, rows, table
from tests.tabular import contents, images, opened, png, shard, write
from vit_jax.errors import UserError


def splits(dataset):
    assert not dataset.holds_out
    return {name: sorted(contents(dataset, name)) for name in dataset.split_names}


def tree(root, names):
    return write(root, {name: x for x, name in enumerate(names.split())})


@pytest.mark.parametrize(
    ("train", "other", "split"),
    [
        ("train", "test", "test"),
        ("Training", "VAL", "validation"),
        ("images/train", "images/valid", "validation"),
        ("train_images", "TestSet", "test"),
        ("{}_train", "{}_test", "test"),
        ("train", "dev", "validation"),
    ],
)
def test_splits_inside_class_folders(tmp_path, train, other, split):
    files = {f"{y}/{(train, other)[x // 2].format(y)}/{x}.png": x for x, y in PETS.items()}
    dataset = opened(write(tmp_path, files))
    assert splits(dataset) == {"train": [0, 1], split: [2, 3]}
    assert contents(dataset, split) == {2: "cat", 3: "dog"}


def test_a_train_inside_a_class_is_no_split(tmp_path):
    dataset = opened(tree(tmp_path, "rail/train/0.png rail/1.png lab/test_tube/2.png"))
    assert contents(dataset) == {0: "rail", 1: "rail", 2: "lab"}


def test_hugging_faces_other_names_for_splits(tmp_path):
    root = tree(tmp_path / "a", "train/a/0.png train/b/1.png dev/a/2.png evaluation/b/3.png")
    assert splits(opened(root)) == {"train": [0, 1], "test": [3], "validation": [2]}
    files = {"train.csv": CLEAN, "dev.csv": "image,label\n4.png,cat", "images/4.png": 4, **FOUR}
    assert splits(opened(write(tmp_path / "b", files)))["validation"] == [4]
    with pytest.raises(UserError, match=r"Set pp\.test=dev"):
        table(tmp_path / "c", "label,mode", ["a,train", "b,train", "a,dev"]).evaluation_split()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a/train/0.png a/test/1.png b/2.png", r"b/2\.png lies in no split"),
        ("a/0.png a/test/1.png b/2.png b/test/3.png", "lies in no split"),
        ("x/train/a/0.png x/test/a/1.png y/train/a/2.png", "a data set and not a class"),
        ("train/a/0.png train/a/val/1.png test/a/2.png", "inside the train split"),
        ("train/a/0.png train/b/1.png unseen/a/2.png", "has the classes of train"),
        ("train/old/0.png bus/1.png car/2.png", "train may be a split, or a class"),
        ("train/a/0.png train/b/1.png test/0/2.png test/1/3.png", "none of the classes"),
        ("a/0.png b/1.png test/2.png", "not named like a class"),
        ("a/0.png b/1.png images/2.png", "not named like a class"),
        ("a/0.png b/1.png Unlabeled/2.png", "not named like a class"),
        ("a/0.png a/0_mask.png b/1.png", "label maps"),
        ("a/images/0.png a/masks/0.png b/1.png", "label maps"),
        ("a/0.png b/1.png c/2.DCM.gz.dcm", "can't be read"),
        ("\uff41/0.png a/1.png", "one class or two"),
        ("train/a/0.png train/b/1.png test/a\u200b/2.png test/b/3.png", "one class or two"),
    ],
)
def test_folders_that_would_be_misread(tmp_path, names, message):
    write(tmp_path, {x: 0 if x.endswith("png") else "other" for x in names.split()})
    with pytest.raises(UserError, match=message):
        opened(tmp_path)


def test_ordinary_folders_that_resemble_those(tmp_path):
    write(tree(tmp_path, "a/with_mask.png b/1.png"), {"b/1.CR2": "raw"})
    assert contents(opened(tmp_path)) == {0: "a", 1: "b"}


def test_a_scored_split_that_is_a_link_to_train(tmp_path):
    (tree(tmp_path, "train/a/0.png train/b/1.png") / "test").symlink_to("train")
    with pytest.raises(UserError, match="score would be on training images"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("heading", "cells", "expected"),
    [
        ("is_valid", "False False False True", {"train": [0, 1, 2], "validation": [3]}),
        ("IsTest", "0 0 1.0 0", {"train": [0, 1, 3], "test": [2]}),
        ("is_training_image", "yes yes no no", {"train": [0, 1], "test": [2, 3]}),
        ("is_val,is_test", "0,0 0,0 1,0 0,1", {"train": [0, 1], "validation": [2], "test": [3]}),
        ("train,test", "1,0 1,0 0,1 0,1", {"train": [0, 1], "test": [2, 3]}),
    ],
)
def test_flags(tmp_path, heading, cells, expected):
    values = [f"{PETS[x]},{cell}" for x, cell in enumerate(cells.split())]
    assert splits(table(tmp_path, f"pet,{heading}", values)) == expected
    assert opened(tmp_path, split_column="none", label_column="pet").holds_out


@pytest.mark.parametrize(
    ("heading", "cells", "message", "split", "members"),
    [
        ("kfold", "0011", r"split_column=kfold with.* pp.test=0 and pp.train=1", "0", [0, 1]),
        ("Set", "1122", "split_column=Set", "2", [2, 3]),
        ("train_test_split", "0101", "split_column=train_test_split", "1", [1, 3]),
        ("test", "0011", r"split_column=test\.", "test", [2, 3]),
        ("is_valid", "0111", "may mark a split, or describe", "validation", [1, 2, 3]),
    ],
)
def test_columns_that_may_be_splits(tmp_path, heading, cells, message, split, members):
    with pytest.raises(UserError, match=message):
        table(tmp_path, f"label,{heading}", [f"{PETS[x]},{cells[x]}" for x in PETS])
    assert splits(opened(tmp_path, split_column=heading))[split] == members
    assert contents(opened(tmp_path, split_column="none")) == PETS


@pytest.mark.parametrize(
    ("heading", "values", "message"),
    [
        ("label,is_test", ["a,0", "b,", "a,1"], "line 3 .* neither true nor false"),
        ("label,is_test,is_val", ["a,0,0", "a,1,1"], "line 3 .* in two splits"),
        ("label,split", ["a,train", "a,#N/A"], "line 3 .* is blank"),
        ("is_bus,is_car,is_train", ["1,0,0", "0,0,1"], "may mark a split"),
        ("label,split", ["0,train", "1,train", "0,test", "0,test"], "like a placeholder"),
        ("label,split", ["a,train", "b,train", "c,test"], "none of the classes"),
    ],
)
def test_splits_that_would_be_misread(tmp_path, heading, values, message):
    with pytest.raises(UserError, match=message):
        table(tmp_path, heading, values)


def test_the_folders_of_a_tables_images(tmp_path):
    paths = {x: f"{('train', 'test')[x // 2]}/{x}" for x in PETS}
    files = {f"{paths[x]}.png": x for x in PETS} | {f"{paths[x]}.txt": PETS[x] for x in PETS}
    cells = [{"image": {"bytes": png(x), "path": paths[x]}, "label": PETS[x]} for x in PETS]
    pq.write_table(pa.Table.from_pylist(cells), tmp_path / "all.parquet")
    for path in (shard(tmp_path / "all.tar", files), tmp_path / "all.parquet"):
        assert splits(opened(path)) == {"train": [0, 1], "test": [2, 3]}
    root = write(tree(tmp_path / "a", "0.png 1.png 2.png test/3.png"), {"labels.csv": CLEAN})
    with pytest.raises(UserError, match="Add a split column"):
        opened(root)
    assert contents(opened(root, split_column="none")) == PETS


@pytest.mark.parametrize("labelled", [FOLDERS, {"labels.csv": CLEAN, **FOUR}])
@pytest.mark.parametrize(
    "side",
    [
        {"splits.csv": "file,split\n0.png,train\n1.png,train\n2.png,test\n3.png,test"},
        {"info.csv": "file,is_test\n0.png,0\n1.png,0\n2.png,1\n3.png,1"},
        {"train.txt": "0.png\n1.png", "test.txt": "2.png\n3.png"},
        {"test.txt": "2.png\n3.png"},
    ],
)
def test_splits_in_a_table_beside_the_labels(tmp_path, labelled, side):
    dataset = opened(write(tmp_path, labelled | side))
    assert splits(dataset) == {"train": [0, 1], "test": [2, 3]}
    assert contents(dataset, "train+test") == PETS


@pytest.mark.parametrize("labelled", [FOLDERS, {"labels.csv": CLEAN, **FOUR}])
def test_groups_in_a_table_beside_the_labels(tmp_path, labelled):
    plain = opened(write(tmp_path, labelled))
    side = "file,patient_id,age\n0.png,p,3\n1.png,p,3\n2.png,q,4\n3.png,q,4"
    dataset = opened(write(tmp_path, {"metadata.csv": side}))
    assert [*dataset.possible_groups("all")] == ["patient_id"]
    assert (dataset.classes, dataset.ordered) == (plain.classes, plain.ordered)
    assert dataset.split("train").fingerprint == plain.split("train").fingerprint
    grouped = opened(tmp_path, group_column="patient_id")
    assert contents(grouped) == PETS
    assert sorted(contents(grouped, "test")) in ([0, 1], [2, 3])
    assert opened(tmp_path, group_column="none").possible_groups("all") == {}
    with pytest.raises(UserError, match="not UTF-8"):
        opened(write(tmp_path, {"metadata.csv": side.encode("utf-16")}))


def test_an_image_in_two_lists(tmp_path):
    with pytest.raises(UserError, match=r"cat/0\.png has more than one split"):
        opened(write(tmp_path, FOLDERS | {"train.txt": "0.png\n1.png", "test.txt": "0.png"}))


@pytest.mark.parametrize("labels", [["cat", "dog", "cat", "cat"], ["manx", "pug", "rex", "pug"]])
def test_a_table_at_odds_with_the_class_folders(tmp_path, labels):
    labels = dict(enumerate(labels))
    write(tmp_path, FOLDERS | {"labels.csv": rows("image,label", "{}.png,{}", labels)})
    with pytest.raises(UserError, match=r"label_column=label .* label_column=folder"):
        opened(tmp_path)
    assert contents(opened(tmp_path, label_column="label")) == labels
    assert contents(opened(tmp_path, label_column="folder")) == PETS


@pytest.mark.parametrize(
    ("text", "message"),
    [("image,class\n4.png,cat", "the same heading"), ("id,label\n77,cat", "has labels, but none")],
)
def test_a_labelled_split_is_never_passed_over(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        opened(write(tmp_path, {"train.csv": CLEAN, "val.csv": text, **images("{}.png", range(5))}))


@pytest.mark.parametrize("has_table", [False, True])
def test_roboflows_versions_of_one_image_are_a_group(tmp_path, has_table):
    names = {x: f"{x // 2}_jpg.rf.{x:032x}.png" for x in range(8)}
    files = {f"train/{'ab'[x // 4]}/{names[x]}": x for x in names}
    if has_table:
        text = "".join(f"{names[x]},{1 - x // 4},{x // 4}\n" for x in names)
        files = {f"train/{names[x]}": x for x in names} | {
            "train/_classes.csv": f"file,a,b\n{text}"
        }
    dataset = opened(write(tmp_path, files))
    pairs = zip(contents(dataset), dataset.split("all").groups, strict=True)
    assert len({(x // 2, group) for x, group in pairs}) == len({*dataset.split("all").groups}) == 4
