import os
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest

from tests.tabular import contents, hugging_face, opened, png, shard, write
from vit_jax.errors import UserError

NAMES = ["ant", "bee", "cat"]


def test_every_layout_gives_the_splits_of_class_folders(tmp_path):
    paths = {f"{NAMES[x % 3]}/{x}.png": x for x in range(45)}
    folders = opened(write(tmp_path / "folders", paths))
    flat = {f"images/{x}.png": x for x in paths.values()}
    text = "".join(f"{name},{NAMES[x % 3]}\n" for name, x in flat.items())
    write(tmp_path / "csv", flat | {"labels.csv": "image,label\n" + text})
    write(tmp_path / "list", flat | {"train.txt": text.replace(",", " ")})
    for part, numbers in enumerate((range(20), range(20, 45))):
        cells = [{"bytes": png(x), "path": f"{x}.png"} for x in numbers]
        path = tmp_path / f"parquet/data/train-0000{part}-of-00002.parquet"
        hugging_face(path, cells, [x % 3 for x in numbers], NAMES)
        files = {f"{x}.png": x for x in numbers} | {f"{x}.cls": str(x % 3) for x in numbers}
        shard(tmp_path / f"tars/shard-00000{part}.tar", files)
    write(tmp_path / "tars", {"classes.txt": "\n".join(NAMES)})
    for layout in ("csv", "list", "parquet", "tars"):
        dataset = opened(tmp_path / layout)
        for spec in ("train", "test", "all"):
            assert [*contents(dataset, spec).items()] == [*contents(folders, spec).items()]
            assert dataset.split(spec).fingerprint == folders.split(spec).fingerprint


def test_parquet_reads_each_row_group_once(tmp_path, monkeypatch, caplog):
    cells = [{"bytes": png(x)} for x in range(40)]
    hugging_face(tmp_path / "train-0.parquet", cells, [x % 2 for x in range(40)], ["z", "a"])
    hugging_face(tmp_path / "test-0.parquet", cells[:2], [-1, -1], ["z", "a"])
    dataset = opened(tmp_path)
    assert (dataset.classes, dataset.holds_out) == (("z", "a"), True)
    assert "2 row(s) have no label" in caplog.text
    calls, batches = [], pq.ParquetFile.iter_batches

    def counted(*arguments, **options):
        calls.append(arguments[2])
        return batches(*arguments, **options)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", counted)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(contents, [dataset] * 4):
            assert found == {x: "za"[x % 2] for x in range(40)}
    assert sorted(calls) == [[group] for group in range(10)]


def test_parquet_with_lists_of_classes_and_a_cut_off_one(tmp_path):
    path = tmp_path / "test.parquet"
    hugging_face(path, [{"bytes": png(x)} for x in range(2)], [[0, 2], []], NAMES)
    assert contents(opened(path), "test") == {0: [1, 0, 1], 1: [0, 0, 0]}
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"Can't read .*test\.parquet"):
        opened(path)


@pytest.mark.parametrize(
    ("ending", "pattern"), [("cls", "{}"), ("txt", "{}\n"), ("json", '{{"w": 2, "label": "{}"}}')]
)
def test_tars_keep_no_file_open(tmp_path, ending, pattern):
    for x, split in enumerate(["train"] * 5 + ["val"]):
        files = {"./a/0.png": x, f"./a/0.{ending}": pattern.format(NAMES[x % 3]), "a/._0.png": "x"}
        shard(tmp_path / f"{split}-{x}.tar", files)
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    dataset = opened(tmp_path)
    assert contents(dataset, "train") == {x: NAMES[x % 3] for x in range(5)}
    assert contents(dataset, "val") == {5: "cat"}
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


def test_bad_tars_are_named(tmp_path):
    files = {"0.png": 0, "0.cls": "0", "1.png": 1, "1.cls": "1"}
    whole = shard(tmp_path / "a.tar", files).read_bytes()
    for data in (whole[:2048], whole[:2600], whole[:2048] + b"x" * 512 + whole[2560:]):
        with pytest.raises(UserError, match="cut off, damaged"):
            opened(write(tmp_path, {"a.tar": data}))
    for path, message in {
        shard(tmp_path / "b.tar.gz", files, "w:gz"): "is compressed",
        shard(tmp_path / "c.tar", files, "w:gz"): "or compressed",
        shard(tmp_path / "d.tar", {"cat/0.png": 0}): "no labels",
        shard(tmp_path / "e.tar", files | {"2.cls": "0"}): "has a label, but no image",
        shard(tmp_path / "f.tar", files | {"0.json": "{"}): r"Can't read 0\.json",
    }.items():
        with pytest.raises(UserError, match=message):
            opened(path)
