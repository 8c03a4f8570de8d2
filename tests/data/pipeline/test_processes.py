"""The loader's worker processes. Each takes a second or two to start, so most tests are slow."""

import contextlib
import logging
import os
import signal
import sys
import threading

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

from tests import tabular
from tests.samples import finish, launch, wait_until
from tests.scenes import MIXED, coco_folder
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings, ImageSettings
from vit_jax.data import pixel_range
from vit_jax.data.damage import UnreadableImageError
from vit_jax.data.dense import objects
from vit_jax.data.dense.loader import DenseLoader
from vit_jax.data.layouts.coco.coco import CocoFiles
from vit_jax.data.pipeline import batching
from vit_jax.data.pipeline.batch import Batch
from vit_jax.data.pipeline.batching import BatchReader
from vit_jax.data.pipeline.loader import Loader
from vit_jax.data.pipeline.shared_memory import Memory, TooLargeError
from vit_jax.data.source import Split
from vit_jax.data.unlabelled import NO_LABEL, without_labels
from vit_jax.errors import UserError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")

MODEL, PP = Preprocessing(size=(16, 16)), ImageSettings()


def workers_of(pid=None):
    living = [x for x in psutil.Process(pid).children() if x.status() != psutil.STATUS_ZOMBIE]
    return [x for x in living if "vit_jax.data.pipeline.worker" in " ".join(x.cmdline())]


def numbers(example_at, loader="processes", workers=2, steps=50):
    """Batches of 8 numbers. Their workers import neither JAX nor Grain, and so start at once."""
    reading = BatchReader(0, 1, workers, group=2, loader=loader)
    starts = range(0, 8 * steps + 1, 8)
    return reading.batches(starts, example_at, lambda rows: Batch({"x": np.array(rows)}, []))


def test_a_batch_is_not_overwritten_while_any_view_of_it_is_held():
    held, addresses = [], set()
    for step, batch in enumerate(numbers(lambda place: place)):
        assert batch.arrays["x"].tolist() == [*range(8 * step, 8 * step + 8)]
        addresses.add(batch.arrays["x"].ctypes.data * (step < 20))
        held += [batch.arrays["x"].reshape(2, 4)[1]] * (step >= 20)
    assert [x[0] for x in held] == [*range(164, 400, 8)]
    assert len(addresses) < 8
    assert not workers_of()


def test_more_workers_than_a_batch_has_pieces(monkeypatch):
    monkeypatch.setattr(batching, "_PIECES", 2)
    rows = [batch.arrays["x"] for batch in numbers(lambda place: place, workers=3)]
    assert np.concatenate(rows).tolist() == [*range(400)]


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"signal 9.*memory ran out"),
        (lambda: os._exit(0), "status 0"),
    ],
)
def test_a_worker_that_ends_is_an_error(end, message):
    with pytest.raises(UserError, match=f"worker process of the loader has ended .{message}"):
        list(numbers(lambda place: end() if place == 100 else place))
    assert not workers_of()


def test_a_worker_that_is_killed_as_it_starts_is_an_error():
    class Fatal:
        def __reduce__(self):
            return signal.raise_signal, (signal.SIGKILL,)

    with pytest.raises(UserError, match="signal 9"):
        next(numbers(lambda place, _=Fatal(): place))  # noqa: B008


def test_an_error_in_a_worker_is_raised_as_itself():
    parent = os.getpid()
    with pytest.raises(ZeroDivisionError):
        list(numbers(lambda place: 1 // (place - 100), workers=1))
    with pytest.raises(UserError, match=r"has failed\. ZeroDivisionError"):
        list(numbers(lambda place: 1 // (place != 100 or os.getpid() == parent), workers=1))


def test_workers_see_no_accelerator_outlast_sigterm_and_pass_warnings_on(monkeypatch, caplog):
    def example(place):
        if place >= 8:  # The first few are also read here.
            logging.getLogger("vit_jax.data").warning("An image is dim.")
            return os.environ["JAX_PLATFORMS"] + os.environ["CUDA_VISIBLE_DEVICES"] == "cpu"
        return True

    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(pixel_range, "_warned", {})
    batches = numbers(example)
    next(batches)
    first, second = workers_of()
    first.send_signal(signal.SIGTERM)
    second.send_signal(signal.SIGINT)
    assert [batch.arrays["x"].all() for batch in batches] == [True] * 49
    assert caplog.messages == ["An image is dim."]


def _unimportable(monkeypatch):
    module = type(sys)("made_in_a_notebook")
    exec("def example(place): return place", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module.example


def _changed_since_import(monkeypatch):
    monkeypatch.setattr(logging, "raiseExceptions", False)
    return lambda place: place + logging.raiseExceptions


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        (lambda _: lambda place, _=threading.Lock(): place, "can't be pickled"),  # noqa: B008
        (_unimportable, "can't load it .ModuleNotFoundError"),
        (_changed_since_import, "read other images"),
    ],
)
def test_data_that_workers_cant_have_stays_on_threads(example, cause, monkeypatch, caplog):
    example = example(monkeypatch)
    monkeypatch.setattr(batching, "_FEWEST_PROCESSES", 1)
    monkeypatch.setattr(batching, "_FEWEST_IMAGES", 1)
    with caplog.at_level(logging.INFO, "vit_jax"):
        rows = [batch.arrays["x"] for batch in numbers(example, "auto", workers=1)]
    assert np.concatenate(rows).tolist() == [*range(400)]
    assert "so threads read it" in caplog.text
    with pytest.raises(UserError, match=f"{cause}.*loader=threads"):
        next(numbers(example, workers=1))


def test_threads_read_if_no_process_can_start(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    with contextlib.closing(numbers(lambda place: place, "auto", 8, 10**6)) as batches:
        assert next(batches).arrays["x"].tolist() == [*range(8)]


def test_joined_and_unlabelled_splits_can_be_shared_and_streamed(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As in conda's Python.
    files = {f"{x}.{y}": z for x in range(12) for y, z in (("png", x), ("cls", "0"))}
    tabular.shard(tmp_path / "train-0.tar", files)
    whole = tabular.opened(tmp_path).split("all")
    joined = Split.joined("", [whole.subset("", [3, 1]), without_labels(whole.subset("", [7]))])
    for split, labels in ((joined, [0, 0, NO_LABEL]), (without_labels(joined), [NO_LABEL] * 3)):
        with contextlib.closing(Memory()) as memory:
            copy = memory.load(memory.dump(split, 10**6))
        assert copy.labels() == labels
        assert [copy.read_stored(n)[0] for n in range(3)] == [
            whole.read_stored(n)[0] for n in (3, 1, 7)
        ]
        batch = next(Loader(copy, MODEL, stream_window=3).training(3, PP, 0, range(1)))
        assert sorted(batch.arrays["label"]) == sorted(labels)


def test_few_workers_or_few_images_stay_on_threads():
    for workers, steps in ((7, 10**6), (64, 10**4)):
        with contextlib.closing(numbers(lambda _: os.getpid(), "auto", workers, steps)) as batches:
            assert next(batches).arrays["x"].tolist() == [os.getpid()] * 8


def test_arrays_are_copied_once_and_mapped_files_never(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(10**5).reshape(100, -1))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    work = {"mapped": mapped, "columns": np.asfortranarray(mapped[:3]), "none": np.zeros(0)}
    with contextlib.closing(Memory()) as memory:
        sizes = memory.dump(work, 30_000)
        np.testing.assert_equal(memory.load(sizes), work)
        assert sizes[0] < 1000
        for large in (mapped[1:], [bytes([n]) * 1000 for n in range(40)]):
            with pytest.raises(TooLargeError):
                memory.dump(large, 30_000)


def test_workers_end_with_a_killed_script_that_has_no_guard(tmp_path):
    script = f"""
import time, numpy, pathlib
from vit_jax.data.pipeline.batch import Batch
from vit_jax.data.pipeline.batching import BatchReader
print("The script runs.", flush=True)
def example(place):
    if place >= 8:
        pathlib.Path(r"{tmp_path}", str(place)).touch()
        time.sleep(1000)
    return place
reading = BatchReader(0, 1, 2, 4, "processes")
list(reading.batches(range(0, 80, 8), example, lambda x: Batch({{"x": numpy.array(x)}}, [])))
"""
    (tmp_path / "script.py").write_text(script)
    process = launch(python=[tmp_path / "script.py"])
    wait_until(lambda: (tmp_path / "8").exists() and (tmp_path / "12").exists(), process)
    assert len(workers_of(process.pid)) == 2
    process.kill()
    assert finish(process, -signal.SIGKILL) == "The script runs.\n"  # They hold its output open.


def assert_same(first, second):
    ours, theirs = [*first], [*second]
    np.testing.assert_equal(ours, theirs)
    assert [{k: x.dtype for k, x in y.arrays.items()} for y in ours] == [
        {k: x.dtype for k, x in y.arrays.items()} for y in theirs
    ]
    return ours


@pytest.mark.slow
def test_processes_give_the_batches_of_threads():
    def read(index):
        if index % 29 == 20:
            raise UnreadableImageError(str(index), "it is damaged")
        shape = (30, 20, 3) if index == 77 else (8, 8, 3)  # The others are left for the device.
        pixels = np.random.default_rng(index).integers(256, size=shape, dtype=np.uint8)
        return pixels, np.float32([index, 0.5])

    split = Split("train", 150, read, "", read_label=lambda index: read(index)[1])
    aug = AugmentSettings("timm", erase=0.5, mixup=1.0, repeats=2)
    threads, processes = (
        Loader(split, MODEL, 1, workers=3, loader=x) for x in ("threads", "processes")
    )
    batches = assert_same(*(x.training(40, PP, 1, range(3, 20), aug) for x in (threads, processes)))
    assert {"box" in batch.arrays for batch in batches} == {True, False}
    assert any(batch.unreadable for batch in batches)

    keys = {"host": 1, "hosts": 2, "resize_on_host": True, "workers": 2}
    assert_same(
        *(Loader(split, MODEL, loader=x, **keys).evaluation(80) for x in ("threads", "processes"))
    )


@pytest.mark.slow
def test_processes_give_the_dense_batches_of_threads(tmp_path):
    split = CocoFiles(coco_folder(tmp_path, MIXED)).split("train")
    examples = objects.Objects((96, 160), split.category_ids, 8, with_masks=True)
    loaders = [
        DenseLoader(split, (96, 160), False, examples, workers=2, loader=x)
        for x in ("threads", "processes")
    ]
    batches = assert_same(*(x.training(3, PP, 0, range(2, 14)) for x in loaders))
    assert len({batch.arrays["image"].shape for batch in batches}) > 1
    assert_same(*(x.evaluation(2) for x in loaders))


@pytest.mark.slow
def test_workers_unpack_parquet_once_between_them_and_stream_tars(tmp_path, monkeypatch):
    cells = [{"bytes": tabular.png(x), "path": f"{x}.png"} for x in range(200)]
    tabular.hugging_face(tmp_path / "a/train.parquet", cells, [0, 1] * 100, ["a", "b"])
    for first in range(0, 200, 50):
        files = {
            f"{x}.{y}": z for x in range(first, first + 50) for y, z in (("png", x), ("cls", "0"))
        }
        tabular.shard(tmp_path / f"b/train-{first}.tar", files)

    def batches(split, loader, **keys):
        return Loader(split, MODEL, workers=2, loader=loader, **keys).training(32, PP, 0, range(9))

    split = tabular.opened(tmp_path / "a").split("all")
    expected = [*batches(tabular.opened(tmp_path / "a").split("all"), "threads")]
    assert_same(batches(split, "processes"), expected)
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", None)  # The workers have done it all.
    assert_same(batches(split, "threads"), expected)

    split = tabular.opened(tmp_path / "b").split("train")
    assert_same(*(batches(split, x, stream_window=96) for x in ("threads", "processes")))
