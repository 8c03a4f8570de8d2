"""Runs that are killed, stopped, short of disk or collapsing."""

import math
import os
import random
import shutil
import signal
import threading
import time

import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import vit_jax
from tests.checkpoints.files import flip_a_value, stored_arrays
from tests.samples import (
    AUGMENTED,
    TINY_RUN,
    finish,
    flip,
    launch,
    params_of,
    read_metrics,
    read_results,
    tiny_vit,
    wait_until,
)
from vit_jax.checkpoints import checkpoint
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.data.datasets import open_dataset
from vit_jax.tasks.classification.losses import Classification
from vit_jax.training.collapse import CollapseWatch
from vit_jax.training.monitor import Monitor

KILLS = int(os.environ.get("VIT_JAX_KILLS", "2"))
ON_A_SLOW_DISK = """
import time
from orbax.checkpoint import PyTreeCheckpointHandler as Handler
from vit_jax.main import launch
finalize = Handler.finalize
Handler.finalize = lambda *arguments: time.sleep(0.1) or finalize(*arguments)
launch()
"""


def assert_identical(workdir, unbroken):
    np.testing.assert_equal(params_of(workdir), params_of(unbroken))
    ours, theirs = (
        [(row["step"], row["train_loss"], row.get("test_loss")) for row in read_metrics(path)]
        for path in (workdir, unbroken)
    )
    assert ours == theirs


@pytest.mark.slow
def test_kills_a_move_and_other_workers_change_no_bit(colours, tmp_path):
    keys = [f"dataset={colours}", f"total_steps={30 * KILLS}", "checkpoint_every=5"]
    keys += ["eval_every=25", "optimizer=muon", "ema_decay=0.9", "model.drop_path_rate=0.1"]
    keys += ["model.num_layers=2"]  # The first block drops no paths.
    flags = [*TINY_RUN, *AUGMENTED, *(f"--config.{key}" for key in keys)]
    finish(launch(*flags, f"--workdir={tmp_path}/unbroken"))

    workdir, rng, in_a_save = tmp_path / "first", random.Random(0), 0

    def half_saved():
        begun = (int(path.name) for path in workdir.glob("checkpoints/*"))
        return max(begun, default=0) > max(SavedRun(workdir).steps(), default=0)

    def is_reached(step):
        return max(SavedRun(workdir).steps(), default=0) >= step

    for kill in range(KILLS):
        own = [f"--workdir={workdir}", f"--config.workers={1 + kill % 3}"]
        process = launch(ON_A_SLOW_DISK, *flags, *own, python=["-c"])
        newest = max(SavedRun(workdir).steps(), default=0)
        wait_until(lambda step=newest + 5: is_reached(step), process)
        if kill % 2:
            wait_until(half_saved, process)
        time.sleep(rng.uniform(0, 0.05 if kill % 2 else 0.3))
        process.kill()
        finish(process, -signal.SIGKILL)
        in_a_save += bool(half_saved())
        if kill == KILLS // 2:
            workdir = workdir.rename(tmp_path / "moved")
    finish(launch(*flags, f"--workdir={workdir}", "--config.workers=5"))

    print(f"{in_a_save} of {KILLS} kills fell in a save.")
    assert in_a_save
    assert_identical(workdir, tmp_path / "unbroken")
    assert len(list(workdir.glob("checkpoints/*"))) == 2


def test_sigterm_saves_and_exits(train, trained, monkeypatch):
    record = Monitor.record

    def terminate(self, step, *arguments, **options):
        if step == 5:
            signal.raise_signal(signal.SIGTERM)
        record(self, step, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "record", terminate)
        outcome = train()
    assert (outcome.status, SavedRun(train.workdir).steps()) == (143, [4, 6])
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert train().status == 0
    assert_identical(train.workdir, trained)


def test_steps_go_on_while_a_save_is_written_and_change_none_of_it(train, trained, monkeypatch):
    record, is_later = Monitor.record, threading.Event()
    write = ocp.type_handlers.NumpyHandler._background_serialize

    def note(self, step, *arguments, **options):
        record(self, step, *arguments, **options)
        if step == 11:
            assert SavedRun(train.workdir).steps() == [4]
            is_later.set()

    async def slow(self, values, infos, *arguments):
        assert infos[0].parent_dir.parent.name != "8" or is_later.wait(60)
        assert not (train.workdir / "results.json").exists()
        await write(self, values, infos, *arguments)

    monkeypatch.setattr(Monitor, "record", note)
    monkeypatch.setattr(ocp.type_handlers.NumpyHandler, "_background_serialize", slow)
    assert train().status == 0
    np.testing.assert_equal(*(stored_arrays(x / "checkpoints/8") for x in (train.workdir, trained)))


def test_a_resume_names_a_damaged_checkpoint_and_goes_back(train, trained, monkeypatch):
    def checked(*arguments, write=checkpoint.start_write):
        assert not (train.workdir / "results.json").exists()  # Those were the deleted one's.
        return write(*arguments)

    monkeypatch.setattr(checkpoint, "start_write", checked)
    folder = shutil.copytree(trained, train.workdir) / "checkpoints"
    flip_a_value(folder / "12", "optimizer")
    flip(folder / "8/description/metadata", 77)
    refusal = train().refusal()
    assert "12 is damaged (the array" in refusal and "8 is damaged (description" in refusal
    assert SavedRun(train.workdir).steps() == [8, 12]

    flip(folder / "8/description/metadata", 77)
    outcome = train()
    assert f"{folder / '12'} is damaged" in outcome.err
    assert "Resuming after step 8" in outcome.err
    assert_identical(train.workdir, trained)
    assert "is damaged" not in train().err


@pytest.mark.slow
def test_a_failed_save_fails_the_run_and_leaves_the_last_checkpoint(train, trained, colours):
    program = """
import resource
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.main import launch
save = SavedRun.start_save
def short_of_room(self, step, *arguments):
    if step == 8:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    return save(self, step, *arguments)
SavedRun.start_save = short_of_room
launch()
"""
    flags = [*TINY_RUN, f"--config.dataset={colours}", f"--workdir={train.workdir}"]
    output = finish(launch(program, *flags, python=["-c"]), status=1)
    assert "Traceback" not in output
    assert "Can't save step 8" in output
    assert "(File too large)" in output and "Make room" in output
    assert "checkpoints/8, which is not whole" in output and SavedRun(train.workdir).steps() == [4]
    assert not (train.workdir / "results.json").exists()
    assert "Resuming after step 4" in train().err
    assert_identical(train.workdir, trained)


@pytest.mark.parametrize(
    ("losses", "collapsed_at"),
    [
        ([2.3] * 200, None),  # It never learned.
        ([1.0] * 100 + [2.3] * 20 + [1.0] * 80, None),
        ([1.0] * 100 + [2.3] * 100, 101),
        ([1.0] * 100 + [9.0] * 30 + [1.0] + [2.3] * 30 + [1.0] * 40, 101),
    ],
)
def test_only_a_lasting_return_to_chance_is_a_collapse(losses, collapsed_at):
    watch = CollapseWatch(math.log(10))
    for step, loss in enumerate(losses, 1):
        watch.observe(step, loss)
    assert watch.collapsed_at == collapsed_at


@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
def test_chance_is_the_loss_of_guessing_by_the_class_sizes(colours, tmp_path, loss):
    data = shutil.copytree(colours, tmp_path / "data")
    for path in sorted(data.glob("train/green/*"))[2:]:
        path.unlink()
    sizes = open_dataset(str(data)).split("train").class_sizes
    assert sizes == (16, 2, 16)
    targets = optax.smooth_labels(np.eye(3).repeat(sizes, axis=0), 0.1)
    guess = np.broadcast_to(targets.mean(axis=0), targets.shape)
    if loss == "softmax":
        losses = optax.softmax_cross_entropy(np.log(guess), targets)
    else:
        losses = optax.sigmoid_binary_cross_entropy(np.log(guess / (1 - guess)), targets).sum(-1)
    task = Classification(tiny_vit(num_classes=3), None, range(3), loss, label_smoothing=0.1)
    assert task.chance_loss(sizes) == pytest.approx(float(losses.mean()), rel=1e-5)


def test_a_damaged_line_of_metrics_is_named(train, trained):
    metrics = shutil.copytree(trained, train.workdir) / "metrics.jsonl"
    (train.workdir / "results.json").unlink()
    metrics.write_bytes(b'{"step": 1\0\0\n' + metrics.read_bytes())
    assert f"Line 1 of {metrics} is damaged" in train().refusal()


def test_a_collapse_is_flagged_and_the_last_good_checkpoint_is_kept(train, monkeypatch):
    observe = CollapseWatch.observe

    def scripted(self, step, _):
        if step == 45 and not interrupted:
            interrupted.append(step)
            raise KeyboardInterrupt
        observe(self, step, 0.2 if step < 25 else math.log(3))

    interrupted, flags = [], ["--config.total_steps=80", "--config.checkpoint_every=10"]
    monkeypatch.setattr(CollapseWatch, "observe", scripted)
    assert train(*flags).status == 130
    assert "since step 25 it is back at chance" in train(*flags).err
    assert read_results(train.workdir)["collapsed_at_step"] == 25
    assert SavedRun(train.workdir).steps() == [20, 70, 80]
    good = vit_jax.load(train.workdir / "checkpoints" / "20").variables["params"]
    np.testing.assert_array_equal(
        good["head"]["kernel"], SavedRun(train.workdir, 20).weights({}).params["head"]["kernel"]
    )
    assert (good["head"]["kernel"] != params_of(train.workdir)["head/kernel"]).all()
