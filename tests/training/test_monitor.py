import types

import numpy as np
import pytest

from vit_jax.data.pipeline.batch import Batch
from vit_jax.devices import parallel
from vit_jax.training import monitor
from vit_jax.visualize.curves import thin_rows


@pytest.mark.parametrize(("devices_idle", "fraction"), [(True, 3 / 12), (False, 2 / 12)])
def test_speed_and_wait_leave_out_compiling_and_evaluating(monkeypatch, devices_idle, fraction):
    """Busy devices still wait for the batches that follow the compilation and the evaluation."""
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(monitor, "time", clock)

    def batches():
        for _ in range(4):
            clock.now += 1
            yield Batch({"image": np.zeros((1, 8, 2, 2, 3))}, [])

    monkeypatch.setattr(parallel, "unreplicate", lambda _: 2.0)
    watcher = monitor.Monitor(monitor.Tally())
    loss = types.SimpleNamespace(is_ready=lambda: devices_idle)
    for step, batch in enumerate(watcher.timing(batches()), 1):
        clock.now += 100 if step == 1 else 3
        watcher.record(step, loss, batch)
        if step == 3:
            with watcher.paused():
                clock.now += 50
    scalars = watcher.scalars()
    assert (scalars["images_per_second"], scalars["data_wait_fraction"]) == (2, fraction)


def test_timings_stored_without_the_wait_start_again():
    old = {"timed_images": 8, "seconds": 2.0, "unreadable": ["x"]}
    assert monitor.Tally.restored(old) == monitor.Tally(unreadable=["x"])
    assert monitor.Tally.restored(old | {"seconds_waiting": 0.5}).wait_fraction == 0.25


def test_a_long_runs_curves_keep_a_bounded_spread_of_lines():
    rows = [{"step": step, "train_loss": 1.0} for step in range(1, 20_001)]
    for row in rows[4999::5000]:
        row["test_loss"] = 2.0
    kept = thin_rows(rows)
    assert 1000 <= len(kept) < 1010
    assert [row["step"] for row in kept if "test_loss" in row] == [5000, 10_000, 15_000, 20_000]
    assert thin_rows(rows[:100]) == rows[:100]
