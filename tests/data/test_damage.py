"""A damaged image may be skipped. Data that can't be reached stops the run, and loses nothing."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.samples import TINY_RUN, params_of, read_results
from vit_jax.data.pipeline.batch import Batch
from vit_jax.errors import UserError
from vit_jax.training.monitor import Monitor, Tally
from vit_jax.training.workdir import Workdir


@pytest.fixture
def run_on_copy(command, colours, tmp_path):
    def run(*flags):
        place = f"--config.dataset={run.data}", f"--workdir={run.workdir}"
        return command(*TINY_RUN, *place, "--config.cache_mb=0", *flags)

    run.data, run.workdir = shutil.copytree(colours, tmp_path / "data"), tmp_path / "run"
    return run


@pytest.mark.parametrize("number", [errno.ESTALE, errno.ENOENT, None], ids=errno.errorcode.get)
@pytest.mark.parametrize("step", [2, 12], ids=["in_training", "in_scoring"])
@pytest.mark.slow
def test_an_outage_stops_the_run_and_it_then_ends_as_an_unbroken_one(
    run_on_copy, trained, monkeypatch, number, step
):
    read_bytes, report, reported = Path.read_bytes, Workdir.report, [0]
    if step == 12:  # The last report comes after the evaluation.
        step, prefix = 10, run_on_copy.data / "test"
    else:
        prefix = run_on_copy.data

    def failing(path):
        if reported[-1] >= step and path.is_relative_to(prefix):
            if number:
                raise OSError(number, os.strerror(number))
            if path == min(prefix.rglob("*.png")) or path == max(prefix.rglob("*.png")):
                return b"<html>503 Service Unavailable</html>"  # Few enough to pass for damage.
        return read_bytes(path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", failing)
        patch.setattr(Workdir, "report", lambda *x: (reported.append(x[1]), report(*x))[1])
        message = run_on_copy("--config.checkpoint_every=1", "--config.workers=1").refusal()
    cause = os.strerror(number) if number else "was sound when the run began"
    assert cause in message and "repeat the command" in message
    assert not (run_on_copy.workdir / "results.json").exists()

    assert "Resuming after step" in run_on_copy().err
    np.testing.assert_equal(params_of(run_on_copy.workdir), params_of(trained))
    results = read_results(run_on_copy.workdir)
    assert (results["skipped"], results["train_images_skipped"]) == (0, 0)


@pytest.mark.parametrize(("split", "size"), [("train", 48), ("test", 21)])
def test_many_damaged_images_are_refused_before_the_first_step(run_on_copy, split, size):
    for path in sorted((run_on_copy.data / split).rglob("*.png"))[:3]:
        path.write_bytes(b"")
    assert f"3 of the {size} images in {split} can't be read" in run_on_copy().refusal()
    assert not run_on_copy.workdir.exists()


def test_eval_skips_only_a_few(command, trained, run_on_copy):
    flags = f"--model={trained}", f"--dataset={run_on_copy.data}", "--skip_unreadable", "--json"
    paths = sorted((run_on_copy.data / "test").rglob("*.png"))
    for path in paths[:2]:
        path.write_bytes(b"")
    assert command("eval", *flags).json()["skipped"] == 2
    paths[2].write_bytes(b"")
    assert "too many to skip" in command("eval", *flags).refusal()


def test_images_that_go_bad_during_training_stop_it():
    messages = [f"Can't read the image {n}." for n in range(16)]
    with pytest.raises(UserError, match="16 of the 100 images in training"):
        Monitor(Tally(), train_size=100).note_unreadable(messages)
    batch = Batch({"image": np.zeros((1, 16, 8, 8, 3))}, messages)
    with pytest.raises(UserError, match="16 of the 16 images in the batch of step 5"):
        Monitor(Tally(), train_size=10**6).record(5, None, batch)
