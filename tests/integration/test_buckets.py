"""Each command with gs:// addresses, on the emulator."""

import json
import re
import shutil
import socket
import threading
import time

import numpy as np
import pytest

import vit_jax
from tests.checkpoints.files import stored_arrays
from tests.paths import FIXTURES
from tests.samples import (
    TINY_RUN,
    finish,
    flags_of,
    launch,
    list_folder,
    model_of,
    params_of,
    read_metrics,
    read_results,
    settings_of,
    tiny_vit,
    wait_until,
)
from tests.tabular import contents, opened, write
from tests.training.test_trackers import Fake
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.data.layouts.tfds import prepare as preparing
from vit_jax.errors import UserError
from vit_jax.io import storage
from vit_jax.training.logging import mirror, tracking
from vit_jax.training.workdir import Workdir

pytestmark = pytest.mark.slow

TFRECORDS = FIXTURES / "tfds"


@pytest.fixture(autouse=True)
def _nothing_is_taken_for_a_local_path(tmp_path, monkeypatch, bucket):
    """Nor is any object renamed or appended to, which would be a copy or a composition."""
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    yield
    assert not list(here.iterdir())
    copies = [url for _, url in bucket.requests if re.search("/(copyTo|rewriteTo|compose)", url)]
    assert all("/o/models/a/" in url for url in copies)  # A timm export's files are staged.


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
        model_of(tiny_vit(num_layers=1)).export(address, format)


def test_weights_need_no_right_to_list_and_an_unchecked_copy_is_only_offered(bucket):
    model_of(tiny_vit(), labels=(*"abc",)).export(f"{bucket}/a.npz", "npz")
    bucket.before = lambda _, url, __: 403 if "/o?" in url else None
    assert vit_jax.load(f"{bucket}/a.npz").labels == ("a", "b", "c")
    bucket.before = lambda *_: 403
    with pytest.raises(UserError, match="can't be checked") as refusal:
        vit_jax.load(f"{bucket}/a.npz")
    copy = str(refusal.value).rpartition(", load ")[2].removesuffix(".")
    assert vit_jax.load(copy).labels == ("a", "b", "c")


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


def test_growing_files_are_copied_up_until_another_process_takes_over(bucket, monkeypatch):
    monkeypatch.setattr(mirror, "PERIOD_SECONDS", 0.05)
    workdir = Workdir(f"{bucket}/run", settings_of(*TINY_RUN, "--config.dataset=digits"))
    with pytest.raises(UserError, match="took over"), workdir.logging(), workdir.claim(0):
        workdir.report(1, {"lr": 0.5})
        deadline = time.monotonic() + 60
        while not bucket.files()["run/metrics.jsonl"]:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        (held,) = workdir.path.glob(".lock-*")
        held.with_suffix(".broken").write_bytes(b"")
        workdir.report(2, {"lr": 0.5})
        workdir.finish({})
    assert read_metrics(workdir.path) == [{"step": 1, "lr": 0.5}] and not workdir.has_results()


def test_a_workdir_that_is_copied_to_a_bucket_ends_there_as_on_a_disk(
    bucket, train, trained, colours, command, tmp_path, monkeypatch
):
    monkeypatch.setattr(mirror, "PERIOD_SECONDS", 1000)
    run, metrics_at_saves = storage.locate(f"{bucket}/run"), []
    upload(trained, str(run))
    for name in ("checkpoints/12", "results.json", "classes.csv"):
        storage.remove(run / name)

    def watch(method, url, body):
        if method == "POST" and b"checkpoints/12/commit" in body:
            metrics_at_saves.append(bucket.files()["run/metrics.jsonl"])

    bucket.before = watch
    monkeypatch.setattr(tracking, "require_installed", lambda _: None)
    monkeypatch.setitem(tracking.TRACKERS, "wandb", tracker := Fake())
    flags = (f"--workdir={run}", *flags_of(profile_steps=1, tracker="wandb"))
    assert "Resuming after step 8" in train(*flags).err
    assert tracker.runs["0"]["rows"] == read_metrics(run)
    assert json.loads(bucket.files()["run/wandb_run.json"])["has_results"]
    assert [json.loads(x.splitlines()[-1])["step"] for x in metrics_at_saves] == [10]
    np.testing.assert_equal(params_of(run), params_of(trained))
    rows = [[(x["step"], x["train_loss"]) for x in read_metrics(y)] for y in (run, trained)]
    assert rows[0] == rows[1]
    assert re.search("Step 1/12.*Resuming.*Use it with", (run / "train.log").read_text(), re.DOTALL)
    assert [b"accuracy_test" in x.read_bytes() for x in run.glob("events.*")] == [True, True]
    assert any(run.glob("plugins/profile/*/*.xplane.pb")) and (run / "classes.csv").exists()
    assert not any(run.glob(".lock-*"))
    assert "different run" in train(f"--workdir={run}", "--config.seed=1").refusal()

    image = min(colours.glob("test/red/*"))
    (expected,) = vit_jax.load(trained).predict([image])
    for source in (run, run / "checkpoints" / "12"):
        outcome = command("predict", f"--model={source}", "--precision=float32", "--json", image)
        assert outcome.json() == expected
    assert command("curves", f"--out={bucket}/curves.svg", run, trained).status == 0
    assert b"<svg" in bucket.files()["curves.svg"]


def test_a_sweep_runs_in_a_bucket_and_its_model_is_fine_tuned(bucket, train, command):
    flags = (f"--workdir={bucket}/sweep", "--config.sweep=weight_decay=0.01,0.02")
    assert train(*flags).status == 0
    assert train(*flags).err.count("That run has ended already") == 3
    assert [
        x for x in bucket.files() if "/commit_success" in x and "seed0/checkpoints/12" not in x
    ] == []
    assert f"{bucket}/sweep/seed0" in train(f"--config.pretrained={bucket}/sweep").refusal()
    tuned = train(f"--config.pretrained={bucket}/sweep/seed0", f"--workdir={bucket}/tuned")
    assert tuned.status == 0, tuned.err
    assert bucket.files()["tuned/results.json"]


def test_vtab_and_the_other_commands_write_to_a_bucket(bucket, command, backbone, tmp_path):
    data = list_folder(tmp_path / "data" / "cifar")
    storage.locate(weights := f"{bucket}/start.npz").upload(backbone)
    keys = flags_of(pretrained=weights, tasks="cifar100", batch=8, total_steps=10)
    vtab = (
        "--config=vtab:linear",
        f"--workdir={bucket}/vtab",
        "--config.sweep=base_lr=0,0.1",
        *keys,
    )
    assert "copy" in command(*vtab, f"--config.dataset={bucket}/data").refusal()
    assert command(*vtab, f"--config.dataset={data.parent}").status == 0
    assert read_results(storage.locate(f"{bucket}/vtab"))["tasks"]["cifar"]["top1"] == 1
    model, image = f"--model={bucket}/vtab/cifar/seed0", min(data.rglob("*.png"))
    assert command("embed", model, f"--out={bucket}/e.npz", image).status == 0
    assert command("predict", model, "--attention", f"--out={bucket}/p", image).status == 0
    written = {"vtab/results.csv", "vtab/results.png", "e.npz", f"p/{image.name}.attention.png"}
    assert written <= bucket.files().keys()


def test_a_set_of_tfrecords_is_found_under_its_name(bucket):
    upload(TFRECORDS, f"{bucket}/tfds")
    here, there = (opened("swatches", tfds_data_dir=str(x)) for x in (TFRECORDS, f"{bucket}/tfds"))
    np.testing.assert_equal(there.split("train").read(3), here.split("train").read(3))


def test_two_hosts_with_no_shared_folder_are_killed_in_a_save_and_resume_bit_for_bit(
    bucket, colours, command, tmp_path, monkeypatch
):
    """The kill falls before the last save's commit file, so its arrays are an unbroken run's."""
    run, data = storage.locate(f"{bucket}/run"), f"{bucket}/data"
    assert command("prepare", f"--dataset={colours}", f"--out={data}").status == 0
    flags = [*TINY_RUN, *flags_of(dataset=data, sharding="fsdp"), f"--workdir={run}"]

    def two_hosts(attempt):
        with socket.create_server(("127.0.0.1", 0)) as server:
            joining = [f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--num_processes=2"]
        for host in range(2):
            (own := tmp_path / f"{attempt}-{host}").mkdir()
            with monkeypatch.context() as patch:
                patch.chdir(own)
                for name in ("TMPDIR", "VIT_JAX_CACHE"):
                    patch.setenv(name, str(own))
                process = launch(*flags, *joining, f"--process_id={host}")
            yield process

    is_saving, is_dead = threading.Event(), threading.Event()

    def hold_back(method, url, body):
        if method == "POST" and b"checkpoints/12/commit" in body and not is_dead.is_set():
            is_saving.set()
            is_dead.wait(600)
            return 400

    bucket.before, hosts = hold_back, list(two_hosts("first"))
    try:
        wait_until(is_saving.is_set, hosts[0])
    finally:
        for host in hosts:
            host.kill()
        is_dead.set()
    for host in hosts:
        host.communicate()
    unbroken, rows = stored_arrays(run / "checkpoints/12"), read_metrics(run)
    files = [name for name in bucket.files() if "/12/" in name]
    assert SavedRun(run).steps() == [4, 8] and not (run / "results.json").exists()
    shards = re.findall(r"params/embedding.kernel/(\d)", " ".join(files))
    assert sorted(shards) == ["0", "1"]  # Each host wrote its own.

    since = len(bucket.requests)
    log, _ = map(finish, list(two_hosts("second")))
    assert "Resuming after step 8" in log
    deleted = " ".join(url for method, url in bucket.requests[since:] if method == "DELETE")
    assert all(name in deleted for name in files)  # So they have been computed again.
    np.testing.assert_equal(stored_arrays(run / "checkpoints/12"), unbroken)
    assert SavedRun(run).steps() == [8, 12]
    assert [row["step"] for row in read_metrics(run)] == [1, 2, 4, 6, 8, 10, 12]
    assert [x["train_loss"] for x in read_metrics(run)[:6]] == [x["train_loss"] for x in rows]
    assert (run / "curves.png").exists()

    flags = ["--json", "--precision=float32", f"--out={run}/eval"]
    scores = command("eval", f"--model={run}", f"--dataset={data}", *flags)
    assert scores.json()["loss"] == pytest.approx(read_results(run)["loss"], abs=1e-5)
    assert "run/eval/confusion.png" in bucket.files()
    assert command("export", f"--model={run}", "--format=npz", f"--out={run}.npz").status == 0
    images = np.random.default_rng(0).normal(size=(2, 16, 16, 3)).astype(np.float32)
    np.testing.assert_allclose(*(vit_jax.load(x)(images) for x in (run, f"{run}.npz")), atol=1e-5)
