"""Listings skip this program's own outputs, and never take an outage for an absence."""

import errno
import os

import pytest

from tests.data.layouts.test_tables import CLEAN, FOLDERS, FOUR, PETS
from tests.tabular import contents, hugging_face, opened, png, shard, write
from vit_jax.data.damage import UnreachableError
from vit_jax.data.layouts import listing
from vit_jax.data.source import Address
from vit_jax.data.unlabelled import open_images
from vit_jax.errors import UserError


@pytest.mark.parametrize("mark", [".vit_jax_outputs.json", ".place.json"])
@pytest.mark.parametrize("place", ["out", "cat/out"])
@pytest.mark.parametrize("data", [FOLDERS, {"labels.csv": CLEAN, **FOUR}])
def test_outputs_are_not_data(tmp_path, mark, place, data):
    outputs = {"0.png": 8, "deep/9.png": 9, "train.csv": "image,label\n0.png,eel"}
    outputs[mark] = '{"0.png": {}}'
    write(tmp_path, data | {f"{place}/{name}": value for name, value in outputs.items()})
    assert contents(opened(tmp_path)) == PETS
    assert contents(open_images(Address(str(tmp_path)))) == PETS
    assert len(listing.expand([tmp_path])) == 4
    assert len(listing.expand([tmp_path / place])) == 2


def test_images_that_were_added_to_a_folder_of_outputs_are_not_lost(tmp_path):
    write(tmp_path, FOLDERS | {"eel/.vit_jax_outputs.json": "{}", "eel/mine.png": 8})
    with pytest.raises(UserError, match=r"also other images such as mine\.png"):
        opened(tmp_path)


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO, errno.EACCES])
@pytest.mark.parametrize("data", [FOLDERS, {"labels.csv": CLEAN, **FOLDERS}])
def test_a_folder_that_cannot_be_listed(tmp_path, monkeypatch, code, data):
    scandir = os.scandir

    def failing(path):
        if path == tmp_path / "dog":
            raise OSError(code, os.strerror(code))
        return scandir(path)

    write(tmp_path, data)
    monkeypatch.setattr(os, "scandir", failing)
    for read in (opened, lambda path: listing.expand([path])):
        with pytest.raises(UnreachableError, match=f"dog: {os.strerror(code)}"):
            read(tmp_path)


def test_a_link_to_a_class_that_has_gone(tmp_path):
    (write(tmp_path, FOLDERS) / "eel").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UnreachableError, match="eel: it is a link"):
        opened(tmp_path)


def test_a_table_that_cannot_be_read_is_not_passed_over(tmp_path, monkeypatch):
    def failing(*_, **__):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    write(tmp_path, FOLDERS | {"notes.csv": CLEAN})
    monkeypatch.setattr("pyarrow.csv.read_csv", failing)
    with pytest.raises(UnreachableError, match=r"notes\.csv"):
        opened(tmp_path)


def test_a_shard_that_goes_away_is_no_damaged_image(tmp_path):
    tar, parquet = shard(tmp_path / "test.tar", {"0.png": 0, "0.cls": "0"}), tmp_path / "test.pq"
    hugging_face(parquet, [{"bytes": png(0), "path": "0.png"}], [0], ["a"])
    splits = [opened(path).split("test") for path in (tar, parquet)]
    tar.write_bytes(b"")
    with pytest.raises(UnreachableError, match="shorter"):
        splits[0].read(0)
    for path, split in zip((tar, parquet), splits, strict=True):
        path.unlink()
        with pytest.raises(UnreachableError, match=path.name):
            split.read(0)
