"""Many shards under a limit on open files, and reading shards in order."""

import collections
import contextlib
import json
import os
import resource
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tabular, tfds_builder
from tests.paths import FIXTURES
from tests.samples import TINY_RUN, finish, launch, params_of, read_results
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings, ImageSettings
from vit_jax.data import sample_hashes
from vit_jax.data.datasets import open_dataset
from vit_jax.data.layouts.tfds.tfds_source import TfdsDataset
from vit_jax.data.open_file_limit import OutOfFilesError
from vit_jax.data.pipeline import streaming
from vit_jax.data.pipeline.loader import Loader
from vit_jax.data.source import Split
from vit_jax.errors import UserError
from vit_jax.io import storage

FIXTURE = FIXTURES / "tfds"
MODEL, PLAIN = Preprocessing(size=(8, 8)), ImageSettings(augment="none")


def swatches(folder, form, shards):
    """The set of `tfds_builder`, with its two training shards over and over."""
    if form == "tfrecord":
        shutil.copytree(FIXTURE, folder)
    else:
        tfds_builder.prepare(folder, form)
    folder = folder / "swatches" / "1.0.0"
    info = json.loads((folder / "dataset_info.json").read_text())
    next(x for x in info["splits"] if x["name"] == "train")["shardLengths"] *= shards // 2
    (folder / "dataset_info.json").write_text(json.dumps(info))
    two = sorted(folder.glob("*-train.*"))
    for n in range(shards):
        os.link(two[n % 2], folder / f"swatches-train.{form}-{n:05}-of-{shards:05}")
    return folder


def tars(folder, shards, each):
    for n in range(shards):
        numbers = range(n * each, (n + 1) * each)
        files = ({f"{x}.png": x % 256, f"{x}.cls": str(x % 3)} for x in numbers)
        tabular.shard(folder / f"train-{n:04}.tar", {k: x for y in files for k, x in y.items()})
    return folder


@contextlib.contextmanager
def open_files(limit):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def many_shards(folder, form, count):
    """A split, and an index in each of its shards."""
    if form in ("array_record", "tfrecord"):
        split = open_dataset(str(swatches(folder / "set", form, count))).split("train")
        return split, [x[-1] for x in streaming.shards_of(split)]
    for n in range(count):
        if form == "parquet":
            cells = [{"bytes": tabular.png(n % 256), "path": f"{n}.png"}]
            tabular.hugging_face(folder / f"train-{n}.parquet", cells, [0], ["a"])
        elif form == "folders":
            tabular.write(folder, {f"a/{n}.png": n % 256})
    split = tabular.opened(tars(folder, count, 1) if form == "tar" else folder).split("all")
    return split, range(count)


@pytest.mark.parametrize("form", ["array_record", "tfrecord", "tar", "parquet"])
def test_more_shards_than_open_files(tmp_path, form):
    with open_files(max(map(int, os.listdir("/dev/fd"))) + 64):  # noqa: PTH208
        split, indices = many_shards(tmp_path, form, 200)
        assert len([split.read(index) for index in indices]) == 200


@pytest.mark.parametrize("form", ["array_record", "tfrecord", "tar", "parquet", "folders"])
def test_running_out_of_files_is_not_the_datas_fault(tmp_path, form):
    split, _ = many_shards(tmp_path, form, 20)
    loader = Loader(split, MODEL, resize_on_host=True)
    next(
        Loader(Split("", 1, lambda _: (np.zeros((8, 8, 3), np.uint8), 0), ""), MODEL).evaluation(1)
    )
    with pytest.raises(OutOfFilesError, match=r"may have 3.*ulimit -n"), open_files(3):
        next(loader.evaluation(4))
    assert next(loader.evaluation(4)).arrays["mask"].all()


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=8),
    st.integers(1, 20),
    st.integers(1, 400),
    st.integers(0, 2),
)
def test_an_epoch_of_a_stream_has_every_image(sizes, rows, window, epoch):
    count = sum(sizes)
    order = streaming.StreamOrder(
        np.split(np.arange(count), np.cumsum(sizes)[:-1]), rows, window, 0
    )
    places = -(-count // rows) * rows
    seen = collections.Counter(order[epoch * places + place] for place in range(places))
    assert sorted(seen) == [*range(count)]
    assert max(seen.values()) - min(seen.values()) <= 1


def test_a_stream_mixes_shards_and_changes_with_the_epoch_and_the_seed():
    shards = np.split(np.arange(64_000), 64)
    first, other = (streaming.StreamOrder(shards, 64, 8192, seed) for seed in (0, 1))
    batch = np.array([first[place] for place in range(64)])
    assert len({*batch // 1000}) > 40
    assert np.median(np.abs(np.diff([first[64 * step] for step in range(100)]))) > 16
    for another in ([first[64_000 + n] for n in range(64)], [other[n] for n in range(64)]):
        assert len({*batch} & {*another}) < 4


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_stream_resumes_anywhere_on_any_hosts(tmp_path, repeats):
    whole = tabular.opened(tars(tmp_path, 5, 40)).split("all")
    split = Split.joined(
        "", [whole.subset("", range(0, 200, 2)), whole.subset("", range(1, 99, 2))]
    )
    aug = AugmentSettings(repeats=repeats)

    def batches(steps, pp=ImageSettings(), **keys):  # noqa: B008
        loader = Loader(split, MODEL, stream_window=70, **keys)
        return [batch.arrays for batch in loader.training(10, pp, 3, steps, aug)]

    expected = batches(range(45))
    shares = (batches(range(17, 45), host=n, hosts=2, workers=1 + 2 * n) for n in (0, 1))
    joined = [{k: np.concatenate([a[k], b[k]]) for k in a} for a, b in zip(*shares, strict=True)]
    np.testing.assert_equal(joined, expected[17:])
    drawn = Loader(split, MODEL, stream_window=70).drawn(10, 3, range(45), aug)
    assert [(x.max(), y) for x, y in map(split.read, drawn)] == [
        (x.max(), y) for z in expected for x, y in zip(z["image"], z["label"], strict=True)
    ]


@pytest.mark.parametrize("form", ["tfrecord", "tar"])
def test_a_stream_reads_in_few_requests(tmp_path, form, monkeypatch):
    folder = tars(tmp_path, 2, 400) if form == "tar" else swatches(tmp_path / "set", form, 64)
    split = open_dataset(str(folder)).split("all" if form == "tar" else "train")
    loader = Loader(split, MODEL, stream_window=800, resize_on_host=True)
    requests, read_range = [], storage.read_range
    monkeypatch.setattr(storage, "read_range", lambda *x: requests.append(x) or read_range(*x))
    monkeypatch.setattr(os, "pread", None)  # That would be a read of one record.
    assert sum(x.arrays["mask"].sum() for x in loader.training(4, PLAIN, 0, range(200))) == 800
    assert len(requests) <= 2 * (64 + 4 if form == "tfrecord" else 16)  # The next epoch's too.


def test_tfrecords_stream_from_a_bucket(tmp_path, bucket):
    folder = swatches(tmp_path / "set", "tfrecord", 4)
    for file in folder.iterdir():
        storage.write_whole(storage.locate(f"{bucket}/set") / file.name, file.read_bytes())
    splits = (TfdsDataset(str(x), None, None).split("train") for x in (folder, f"{bucket}/set"))
    loaders = (Loader(split, MODEL, stream_window=50) for split in splits)
    np.testing.assert_equal(*([*x.training(2, PLAIN, 0, range(5, 30))] for x in loaders))


def test_a_run_knows_many_shards_by_their_first_records(tmp_path):
    split = open_dataset(str(swatches(tmp_path / "set", "tfrecord", 256))).split("train")
    firsts = [index for shard in streaming.shards_of(split) for index in shard[:2]]
    assert [index for index, *_ in sample_hashes.hash_sample(split)] == firsts


def test_a_damaged_record_stops_a_stream(tmp_path):
    folder = swatches(tmp_path / "set", "tfrecord", 4)
    shard = next(folder.glob("*-train.*00001-of-00004"))
    shard.write_bytes(shard.read_bytes()[:-9])
    loader = Loader(open_dataset(str(folder)).split("train"), MODEL, stream_window=50)
    with pytest.raises(UserError, match="cut off or damaged"):
        list(loader.training(5, PLAIN, 0, range(10)))


def test_what_cant_be_streamed(colours):
    split = open_dataset(str(colours)).split("train")
    with pytest.raises(UserError, match="train is in none"):
        next(Loader(split, MODEL, stream_window=9).training(2, PLAIN, 0, range(1)))
    with pytest.raises(UserError, match="class_balance=weights"):
        Loader(split, MODEL, stream_window=9, chances=np.ones(split.size))


@pytest.mark.slow
def test_4096_shards_train_under_a_limit_of_256_files(tmp_path, command):
    folder = swatches(tmp_path / "set", "array_record", 4096)
    flags = [*TINY_RUN, f"--config.dataset={folder}", "--config.batch=256", "--config.workers=2"]
    program = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256));"
        "from vit_jax import cli; sys.exit(cli.run(sys.argv[1:]))"
    )
    in_processes = "--config.loader=processes", f"--workdir={tmp_path}/a"
    finish(launch(*flags, *in_processes, python=("-c", program)))
    with open_files(256):
        assert command(*flags, f"--workdir={tmp_path}/b").status == 0
    assert read_results(tmp_path / "a")["top1"] == 1
    np.testing.assert_equal(params_of(tmp_path / "a"), params_of(tmp_path / "b"))
