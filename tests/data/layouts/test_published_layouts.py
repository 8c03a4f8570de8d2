"""Made-up samples of the ways in which well-known sets are laid out."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.layouts.test_tables import CLEAN, FOUR, PETS, rows, table
from tests.tabular import contents, hugging_face, images, opened, png, write
from vit_jax.errors import UserError


def test_json_lines(tmp_path):
    lines = [json.dumps({"file_name": f"images/{x}.png", "label": PETS[x]}) for x in PETS]
    assert contents(opened(write(tmp_path, {"metadata.jsonl": "\n\n".join(lines), **FOUR}))) == PETS
    with pytest.raises(UserError, match=r"Line 2 of .* is not JSON"):
        opened(write(tmp_path, {"metadata.jsonl": lines[0] + "\n{"}))


def test_tiny_imagenet_before_and_after_its_images_are_sorted(tmp_path):
    files = {f"train/{name}/images/{x}.png": x for x, name in PETS.items()}
    files |= {"val/images/4.png": 4, "val/images/5.png": 5, "test/images/6.png": 6}
    files["val/val_annotations.txt"] = "4.png\tdog\t0\t1\t44\t62\n5.png\tcat\t3\t2\t60\t61\n"
    before = opened(write(tmp_path, files))
    assert (contents(before, "train"), contents(before, "val")) == (PETS, {4: "dog", 5: "cat"})
    for name, file in (("dog", "4.png"), ("cat", "5.png")):
        (tmp_path / "val" / name).mkdir()
        (tmp_path / "val/images" / file).rename(tmp_path / "val" / name / file)
    after = opened(tmp_path)
    assert after.layout == "class folders"
    assert after.split("train").fingerprint == before.split("train").fingerprint


def test_lists_whose_classes_are_the_folders(tmp_path):
    files = {f"images/{name} pie/{x}.png": x for x, name in PETS.items()}
    files |= {"meta/trainval.txt": "cat pie/0\ndog pie/1", "meta/test.txt": "cat pie/2\ndog pie/3"}
    assert contents(opened(write(tmp_path, files)), "test") == {2: "cat pie", 3: "dog pie"}


@pytest.mark.parametrize(
    "other",
    [
        {"cameras.csv": rows("image,camera", "{}.png,x", PETS)},
        {"boxes.csv": "image,Bbox [x,y,w,h]\n0.png,1,2,3,4\n"},
        {"test_mapping.csv": "old,new\n0.tif,1.tif\n"},
        images("copies/{}.png", range(4)),
    ],
)
def test_what_lies_beside_the_labels(tmp_path, other):
    assert contents(opened(write(tmp_path, {"labels.csv": CLEAN, **FOUR, **other}))) == PETS


def test_two_tables_that_may_hold_the_labels(tmp_path):
    files = {"a.csv": CLEAN.replace("label", "owner"), "b.csv": CLEAN.replace("label", "breed")}
    with pytest.raises(UserError, match=r"owner of .*a.csv, breed of .*b.csv; set label_column"):
        opened(write(tmp_path, files | FOUR))


def test_parts_of_a_download_are_not_classes(tmp_path):
    files = {f"skin_images_part_{x % 2}/{x}.png": x for x in PETS}
    assert contents(opened(write(tmp_path, {"skin.csv": CLEAN, **files}))) == PETS


def test_minus_one_and_one(tmp_path):
    assert contents(table(tmp_path, "label", [1, -1])) == {0: "1", 1: "-1"}
    flags = table(tmp_path, "a,b", ["1,-1", "-1,-1", ","])
    assert contents(flags) == {0: [1, 0], 1: [0, 0]}


def test_a_flag_for_each_class_in_one_cell(tmp_path):
    files = {"train.txt": "0.png 0 0 1\n1.png 1 1 0\n", "classes.txt": "a\nb\nc\n", **FOUR}
    listed = opened(write(tmp_path, files), problem="multi_label")
    assert (listed.classes, contents(listed)) == (("a", "b", "c"), {0: [0, 0, 1], 1: [1, 1, 0]})
    columns = {"id": [0, 1], "labels": [[0.0, 1.0], [1.0, 0.0]], "source": ["a", "b"]}
    pq.write_table(pa.table(columns), tmp_path / "train.parquet")
    assert contents(opened(tmp_path / "train.parquet")) == {0: [0, 1], 1: [1, 0]}


def test_a_column_of_splits_by_any_name(tmp_path):
    dataset = table(tmp_path, "kind,mode", ["a,train", "b,train", "a,test"])
    assert contents(dataset, "test") == {2: "a"}


@pytest.mark.parametrize("twin", ["v1/train-00000-of-00003", "v2/train-00000-of-00002"])
def test_shards_of_two_versions_are_not_pooled(tmp_path, twin):
    def add(name):
        cells = [{"bytes": png(x), "path": None} for x in range(2)]
        hugging_face(tmp_path / f"{name}.parquet", cells, [0, 1], ["a", "b"])
        return opened(tmp_path)

    with pytest.raises(UserError, match="Only 1 of the 2 shards"):
        add("v1/train-00000-of-00002")
    assert opened(tmp_path / "v1/train-00000-of-00002.parquet").split("all").size == 2
    with pytest.raises(UserError, match="labels of train may be in any of"):
        add(twin)
