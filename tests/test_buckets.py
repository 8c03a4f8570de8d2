"""Each command with gs:// addresses, on the emulator."""

import re
import shutil

import pytest

import vit_jax
from tests.samples import flags_of, model_of, settings_of, tiny_vit
from tests.tabular import contents, opened, write
from vit_jax import storage
from vit_jax.data import prepare as preparing
from vit_jax.errors import UserError
from vit_jax.training.workdir import Workdir


@pytest.fixture(autouse=True)
def _nothing_is_taken_for_a_local_path(tmp_path, monkeypatch, bucket):
    """Nor is any object renamed or appended to, which would be a copy or a composition."""
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    yield
    assert not list(here.iterdir())
    assert not [url for _, url in bucket.requests if re.search("/(copyTo|rewriteTo|compose)", url)]


def upload(folder, address):
    for name in storage.files_under(folder):
        storage.write_whole(storage.locate(address) / name, (folder / name).read_bytes())


def downloads(bucket):
    return [url for _, url in bucket.requests if "alt=media" in url]


@pytest.mark.parametrize(("format", "name"), [("npz", "a.npz"), ("timm", "a")])
def test_an_export_is_loaded_as_it_now_is_and_downloaded_once(bucket, format, name):
    address = f"{bucket}/models/{name}"
    for labels in ("abc", "def"):
        model_of(tiny_vit(), labels=(*labels,)).export(address, format, overwrite=labels == "def")
        assert vit_jax.load(address).labels == (*labels,)
    before = downloads(bucket)
    assert vit_jax.load(address).labels == ("d", "e", "f") and downloads(bucket) == before
    with pytest.raises(UserError, match="--overwrite"):
        model_of(tiny_vit()).export(address, format)


def test_weights_need_no_right_to_list_and_their_copy_outlives_the_right_to_read(bucket, caplog):
    model_of(tiny_vit(), labels=(*"abc",)).export(f"{bucket}/a.npz", "npz")
    bucket.before = lambda _, url, __: 403 if "/o?" in url else None
    assert vit_jax.load(f"{bucket}/a.npz").labels == ("a", "b", "c")
    bucket.before = lambda *_: 403
    assert vit_jax.load(f"{bucket}/a.npz").labels == ("a", "b", "c")
    assert "can't be checked" in caplog.text


def test_a_refusal_and_a_missing_file_are_told_apart(bucket, command, train):
    predict = ("export", f"--model={bucket}/run", "--format=npz", "--out=a.npz")
    assert f"{bucket}/run or its bucket does not exist" in command(*predict).refusal()
    bucket.before = lambda *_: 403
    for outcome in (command(*predict), train(f"--workdir={bucket}/run")):
        assert re.fullmatch(
            f"Error: The request for {bucket}/run.*Forbidden.*\n", outcome.refusal()
        )
    assert "gs://BUCKET/FOLDER" in train("--workdir=s3://a/b").refusal()


def test_shards_are_prepared_resumed_and_read(bucket, command, tmp_path, monkeypatch):
    names = [" a ", "b\nc", "d"]
    data = write(tmp_path / "data", {f"{names[x % 3]}/{x}.png": x for x in range(12)})
    flags = ("prepare", f"--dataset={data}", f"--out={bucket}/shards", "--shard_images=4")
    record = preparing._record

    def interrupt(split, index, **options):
        if index == 5:
            raise KeyboardInterrupt
        return record(split, index, **options)

    with monkeypatch.context() as patch:
        patch.setattr(preparing, "_record", interrupt)
        assert command(*flags).status == 130
    with pytest.raises(UserError, match="half prepared"):
        opened(f"{bucket}/shards")
    assert "other options" in command(*flags, "--resize=4").refusal()
    log = command(*flags).err
    assert "shard 1 of 3 of train" not in log and "shard 2 of 3 of train" in log
    copy = opened(f"{bucket}/shards/")
    assert contents(copy, "train+test") == {x: names[x % 3] for x in range(12)}


def test_other_data_in_a_bucket_is_refused(bucket, train):
    storage.write_whole(storage.locate(f"{bucket}/data/red/0.png"), b"")
    flag = f"--config.dataset={bucket}/data"
    assert "vit-jax prepare" in train(flag).refusal()
    assert "copy it to a disk" in train(flag, recipe=["--config=semantic_fpn:testing"]).refusal()


def test_data_may_move_into_a_bucket_but_not_be_swapped(bucket, tmp_path):
    def workdir(data):
        keys = flags_of(dataset=data, pretrained="gs://vit_models/a.npz")
        return Workdir(f"{bucket}/run", settings_of("--config=finetune", *keys))

    data = write(tmp_path / "data", {"a": "a"})
    with (first := workdir(data)).logging(), first.hold():
        upload(data, f"{bucket}/data")
    with pytest.raises(UserError, match="dataset was"):
        workdir(f"{bucket}/data")
    shutil.rmtree(data)
    assert str(workdir(f"{bucket}/data").path) == f"{bucket}/run"
