"""Having a folder to oneself on a disk, on Lustre, which may lack `flock`, and in a bucket."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.samples import params_of, read_metrics
from vit_jax.errors import UserError
from vit_jax.io import lease, storage
from vit_jax.io.files import locked


@pytest.fixture(params=["no flock", "no lock daemon", "flock on one machine", "bucket"])
def folder(request, tmp_path, bucket, monkeypatch):
    def flock(*_):
        if code := {"no flock": errno.ENOSYS, "no lock daemon": errno.ENOLCK}.get(request.param):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    if request.param == "flock on one machine":  # Each lease is then on a machine of its own.
        machines, here = itertools.count(), lease._pid_namespace()
        monkeypatch.setattr(lease, "_boot_id", lambda: next(machines))
        monkeypatch.setattr(lease, "_pid_namespace", lambda: here)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
    return storage.locate(f"{bucket}/run" if request.param == "bucket" else tmp_path)


def leases(folder):
    return [path for path in folder.glob(".lock-*") if not path.suffix]


def test_one_process_has_it_at_a_time(folder):
    with locked(folder, "unused") as held:
        with pytest.raises(UserError, match="taken"), locked(folder, "taken"):
            pass
        held.require()
    with locked(folder, "unused"):
        assert len(leases(folder)) == 1
    assert not leases(folder)


def test_of_several_that_start_together_no_two_have_it(folder):
    start, inside = threading.Barrier(4), []

    def compete(number):
        start.wait()
        with contextlib.suppress(UserError), locked(folder, "taken"):
            inside.append(number)
            time.sleep(0.3)
            assert inside == [number]
            inside.remove(number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compete, range(4)))
    assert not leases(folder)


def test_that_of_a_process_that_died_here_is_free_at_once(folder, caplog):
    with subprocess.Popen(["true"]) as dead:
        owner = {"machine": lease._pid_namespace(), "pid": dead.pid, "flock": None}
    storage.write_whole(folder / ".lock-1", json.dumps(owner).encode())
    with locked(folder, "taken"):
        assert len(leases(folder)) == 1
    assert "waiting" not in caplog.text


def test_a_restarted_container_does_not_wait_though_the_pid_is_in_use(tmp_path, caplog):
    with locked(tmp_path, "unused"):
        (left,) = leases(tmp_path)
        owner = json.loads(left.read_bytes()) | {"machine": "another container"}
    left.write_text(json.dumps(owner))
    with locked(tmp_path, "taken"):
        assert "waiting" not in caplog.text and not left.exists()


def test_a_paused_process_loses_it_and_is_told(folder, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 300)
    with locked(folder, "unused") as paused:
        monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.2)
        with locked(folder, "taken") as successor:
            paused._renew()  # It may have been about to.
            with pytest.raises(UserError, match="took over"):
                paused.require()
            successor.require()
        with locked(folder, "taken"):
            pass


def test_one_that_expired_long_ago_costs_no_wait(tmp_path, caplog):
    (tmp_path / ".lock-1").write_text('{"machine": "another", "pid": 1}')
    os.utime(tmp_path / ".lock-1", (0, time.time() - 61))
    with locked(tmp_path, "taken"):
        assert "waiting" not in caplog.text


def test_a_run_needs_no_flock_and_outlives_a_rename_that_is_cut_off(
    train, trained, command, tmp_path, monkeypatch
):
    """As in a mounted bucket, a file is moved by a copy and a deletion, and a folder not at all."""
    cut_off = {"metrics.jsonl"}

    def move(source, target):
        Path(target).write_bytes(Path(source).read_bytes())
        if Path(target).name in cut_off:
            cut_off.clear()
            raise KeyboardInterrupt
        Path(source).unlink()

    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    shutil.rmtree(shutil.copytree(trained, train.workdir) / "checkpoints" / "12")
    (train.workdir / "results.json").unlink()
    with monkeypatch.context() as patch:
        patch.setattr("vit_jax.io.files.fcntl", SimpleNamespace(**vars(fcntl) | {"flock": flock}))
        for name in ("rename", "replace"):
            patch.setattr(os, name, move)
        assert [train().status, train().status] == [130, 0]
        export = (f"--model={train.workdir}", "--format=timm", f"--out={tmp_path}/timm")
        assert command("export", *export).status == 0
    np.testing.assert_equal(params_of(train.workdir), params_of(trained))
    assert [row["step"] for row in read_metrics(train.workdir)] == [1, 2, 4, 6, 8, 10, 12]
