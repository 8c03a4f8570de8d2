"""Checkpoints that several hosts write, that are cut off or damaged, or that lie in a bucket."""

import dataclasses
import errno
import random
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest

import vit_jax
from tests.paths import FIXTURES
from tests.samples import flip, model_of, params_of, tiny_vit
from vit_jax.checkpoints import checksummed, pieces
from vit_jax.checkpoints.checksummed import Writer
from vit_jax.checkpoints.pieces import Piece, Share
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.devices.sharding import LAYOUTS
from vit_jax.errors import UserError
from vit_jax.io import storage
from vit_jax.training.monitor import NotFiniteError
from vit_jax.training.saver import Saver
from vit_jax.weights import description

STATE = {
    "count": np.array(7, np.int32),
    "moments": (np.arange(12.0).reshape(3, 4).astype(ml_dtypes.bfloat16), np.zeros((0, 2), "f4")),
}


@pytest.fixture(scope="module")
def weights():
    return jax.device_get(model_of(tiny_vit(num_layers=1)).to_weights())


@pytest.fixture(params=["folder", "bucket"])
def workdir(request, tmp_path, bucket):
    return storage.locate(f"{bucket}/run" if request.param == "bucket" else tmp_path)


def save_half(saved, step, weights, host, attempt="a"):
    """As one of two hosts, which has every array's left or right half."""

    def half(x):
        if not x.ndim:
            return Share((), x.dtype, [Piece((), x)] * host)
        start = (0,) * (x.ndim - 1) + (host * (x.shape[-1] // 2),)
        return Share(x.shape, x.dtype, [Piece(start, np.split(x, [x.shape[-1] // 2], -1)[host])])

    params, state = jax.tree.map(half, (weights.params, STATE))
    weights = dataclasses.replace(weights, params=params)
    saved.save(step, weights, state, {"step": step}, writer=Writer(host, 2, attempt))


def contents(saved):
    return saved.weights({}).params, saved.optimizer(STATE), saved.run()


def test_a_checkpoint_counts_once_every_host_has_written(workdir, weights, monkeypatch):
    monkeypatch.setattr(pieces, "_FILE_BYTES", 4000)
    saved = SavedRun(workdir, kept=1)
    saved.save(1, weights, STATE, {})
    save_half(saved, 2, weights, 0)
    saved.prune()
    assert saved.steps() == [1]
    with pytest.raises(UserError, match="2 is not whole"):
        SavedRun(workdir, 2).run()
    save_half(saved, 2, weights, 1)
    saved.prune()
    assert [path.name for path in saved.folder.iterdir()] == ["2"]
    assert (saved.folder / "2/params-1-1.bin").exists()
    np.testing.assert_equal(contents(saved), (weights.params, STATE, {"step": 2}))
    with pytest.raises(UserError, match="already has"):
        saved.save(2, weights, STATE, {})
    with pytest.raises(UserError, match=r"\(count\), so the optimizer's code has changed"):
        saved.optimizer(STATE | {"count": np.zeros(1, np.int32)})


def test_hosts_of_two_launches_make_no_checkpoint(workdir, weights):
    saved = SavedRun(workdir)
    save_half(saved, 1, weights, 1, "killed")
    saved.tidy()
    assert not storage.files_under(workdir)
    save_half(saved, 1, weights, 1, "killed")
    save_half(saved, 1, weights, 0)
    with pytest.raises(UserError, match="several saves"):
        saved.run()


def test_pieces_that_leave_a_gap_are_never_loaded(tmp_path, weights):
    state = {"x": Share((4,), np.dtype("f4"), [Piece((0,), np.ones(2, "f4"))])}
    SavedRun(tmp_path).save(1, weights, state, {})
    with pytest.raises(UserError, match="do not add up"):
        SavedRun(tmp_path).optimizer({"x": np.ones(4, "f4")})


def test_a_linked_checkpoint_is_deleted_only_as_a_link(tmp_path, weights):
    original, linking = SavedRun(tmp_path / "a"), SavedRun(tmp_path / "b", kept=1)
    original.save(1, weights, None, {})
    linking.folder.mkdir(parents=True)
    (linking.folder / "1").symlink_to(original.folder / "1")
    linking.save(2, weights, None, {})
    assert (original.steps(), linking.steps()) == ([1], [2])
    with pytest.raises(UserError, match="FOLDER/checkpoints/STEP"):
        vit_jax.load(shutil.copytree(original.folder / "1", tmp_path / "1"))


def test_a_save_or_a_deletion_may_be_cut_off_anywhere(tmp_path, weights, monkeypatch):
    """After each file, the checkpoints that count are sound, and one of them is left."""
    saved, seen = SavedRun(tmp_path, kept=1), []
    saved.save(1, weights, STATE, {})

    def checking(function):
        def checked(*arguments, **options):
            result = function(*arguments, **options)
            seen.append(tuple(saved.steps()))
            for step in seen[-1]:
                SavedRun(tmp_path, step).optimizer(STATE)
            return result

        return checked

    with monkeypatch.context() as patch:
        patch.setattr(checksummed, "_put", checking(checksummed._put))
        patch.setattr("os.unlink", checking(shutil.os.unlink))
        for name in ("os.rename", "os.replace", "fcntl.flock"):  # A mounted bucket has none.
            patch.delattr(name)
        saved.save(2, weights, STATE, {})
    assert seen == [(1,)] * 4 + [(1, 2)] + [(2,)] * 5


def test_every_flipped_bit_is_caught_or_changes_nothing(tmp_path, weights, caplog):
    saved = SavedRun(tmp_path)
    saved.save(1, weights, STATE, {"step": 1})
    for host in (0, 1):
        save_half(saved, 2, weights, host)
    sound, rng = contents(saved), random.Random(0)
    files = sorted(path for path in (saved.folder / "2").rglob("*") if path.is_file())
    assert len(files) == 9
    for path in files * 12:
        flip(path, bit := rng.randrange(8 * path.stat().st_size))
        caplog.clear()
        (resumed := SavedRun(tmp_path)).skip_damaged()
        if path.name.startswith("done"):  # Only a marker's name is read.
            np.testing.assert_equal(contents(resumed), sound)
        else:
            assert resumed.run() == {"step": 1}
            assert f"2 is damaged ({path.relative_to(saved.folder / '2')} does not" in caplog.text
            with pytest.raises(UserError, match="2 is damaged"):
                contents(saved)
        flip(path, bit)


def test_a_lost_file_is_damage_and_a_refused_request_is_not(bucket, weights):
    saved = SavedRun(storage.locate(f"{bucket}/run"))
    for step in (1, 2):
        saved.save(step, weights, STATE, {})
    bucket.before = lambda _, url, __: 403 * ("2/params" in url)
    with pytest.raises(OSError, match="params-0-0"):
        saved.skip_damaged()
    bucket.before = lambda method, *_: 403 * (method == "POST")
    with pytest.raises(UserError, match=r"Can't save step 3 .* step 2 is whole. Mend that"):
        saved.save(3, weights, STATE, {})
    assert saved.steps() == [1, 2]
    (saved.folder / "2/params-0-0.bin").unlink()
    saved.skip_damaged()
    assert saved.steps() == [1]


def test_a_later_format_is_refused_and_left_alone(tmp_path, weights, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(description, "FORMAT_VERSION", 99)
        SavedRun(tmp_path).save(1, weights, None, {})
    for _ in range(2):
        SavedRun(tmp_path).tidy()
        for read in (SavedRun(tmp_path).skip_damaged, lambda: vit_jax.load(tmp_path)):
            with pytest.raises(UserError, match="upgrade"):
                read()
        for marker in tmp_path.glob("checkpoints/1/done*"):
            marker.rename(marker.with_name("another_marker"))


@pytest.mark.parametrize("damaged", ["description/metadata", "optimizer/manifest.ocdbt"])
def test_an_orbax_checkpoint_that_is_cut_off_is_passed_over(tmp_path, damaged, caplog):
    workdir = shutil.copytree(FIXTURES / "workdir_format_3", tmp_path / "run")
    (workdir / "checkpoints/8" / damaged).write_text("[" * 100_000)
    (workdir / "checkpoints/12.orbax-checkpoint-tmp").mkdir()
    (saved := SavedRun(workdir)).skip_damaged()
    saved.tidy()
    assert "8 is damaged" in caplog.text
    assert [path.name for path in saved.folder.iterdir()] == ["4"]


@pytest.mark.parametrize(
    "cause",
    [MemoryError(), OSError(errno.EIO, "?"), ValueError("Failed to open [os_error_code='24']")],
)
def test_a_failure_of_the_machine_is_no_damage_to_an_orbax_checkpoint(cause, monkeypatch):
    def fail(*_, **__):
        raise Exception("Encountered error while reading array index") from cause

    monkeypatch.setattr("orbax.checkpoint.StandardCheckpointHandler.restore", fail)
    with pytest.raises(OSError, match="8/params"):
        SavedRun(FIXTURES / "workdir_format_3").skip_damaged()


def test_an_orbax_checkpoint_opens_in_a_bucket(bucket):
    stored, workdir = FIXTURES / "workdir_format_3", storage.locate(f"{bucket}/run")
    for name in storage.files_under(stored):
        if name.startswith(("checkpoints/8/params", "checkpoints/8/description")):
            (workdir / name).write_bytes((stored / name).read_bytes())
    np.testing.assert_equal(params_of(workdir), params_of(stored))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_no_save_follows_one_that_is_not_finite(tmp_path, weights, layout):
    best, last = SavedRun(tmp_path / "best"), SavedRun(tmp_path)
    placed = dataclasses.replace(weights, params=layout.place(weights.params))
    with Saver(layout) as saver:
        saver.save(last, 1, placed, layout.place(STATE), {}, None)
        saver.save(best, 2, placed, layout.place({"x": np.float32("inf")}), {}, None)
        with pytest.raises(NotFiniteError, match="2"):
            saver.wait()
        saver.save(best, 3, placed, layout.place({"x": np.float32("nan")}), {}, None)
        saver.save(last, 3, placed, layout.place(STATE), {}, None)
    assert (best.steps(), last.steps()) == ([], [1])
    np.testing.assert_equal(contents(last), (weights.params, STATE, {}))


def test_a_process_that_has_lost_its_workdir_neither_writes_nor_deletes(tmp_path, weights):
    def refuse():
        raise UserError("Taken over.")

    saved, layout = SavedRun(tmp_path), LAYOUTS["pmap"]
    save_half(saved, 5, weights, 0, "the new holder's")
    files = storage.files_under(tmp_path)
    placed = dataclasses.replace(weights, params=layout.place(weights.params))
    with Saver(layout, refuse) as saver, pytest.raises(UserError, match="Taken over"):
        saver.save(saved, 1, placed, None, {}, None)
        saver.wait()
    assert storage.files_under(tmp_path) == files
