"""Checkpoints that are cut off or damaged, that have an older format, or that lie in a bucket."""

import dataclasses
import errno
import os
import random
import shutil

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

import vit_jax
from tests.checkpoints.files import flip_a_value, opened_by_orbax
from tests.paths import FIXTURES
from tests.samples import flip, model_of, params_of, tiny_vit
from vit_jax.checkpoints import digests, orbax_io
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.devices.sharding import LAYOUTS
from vit_jax.errors import UserError
from vit_jax.io import storage
from vit_jax.training.monitor import NotFiniteError
from vit_jax.training.resume import restore_newest
from vit_jax.training.saver import Saver
from vit_jax.weights import description

STATE = {
    "count": np.array(7, np.int32),
    "moments": (np.arange(12.0).reshape(3, 4).astype(ml_dtypes.bfloat16), np.zeros((0, 2), "f4")),
}


# When one read fails, TensorStore reports those beside it to a loop that Orbax has closed.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(scope="module")
def weights():
    return jax.device_get(model_of(tiny_vit(num_layers=1, mlp_dim=64)).to_weights())


@pytest.fixture(params=["folder", "bucket"])
def workdir(request, tmp_path, bucket):
    return storage.locate(f"{bucket}/run" if request.param == "bucket" else tmp_path)


@pytest.fixture(autouse=True)
def _no_client_of_googles(monkeypatch):
    """Orbax would make one to ask what kind of bucket it has, and it can't use the emulator."""

    def refuse(_):
        pytest.fail("Orbax asked about the bucket.")

    for name in ("_get_bucket_info", "get_bucket"):
        monkeypatch.setattr(f"orbax.checkpoint._src.path.gcs_utils.{name}", refuse, raising=False)


def contents(saved):
    return saved.weights({}).params, saved.optimizer(STATE), saved.description()["run"]


def resume(saved):
    return restore_newest(saved, LAYOUTS["pmap"].restore_sharding)


def test_a_checkpoint_counts_once_it_has_its_commit_file(workdir, weights):
    saved = SavedRun(workdir, kept=1)
    for step in (1, 2):
        saved.save(step, weights, STATE, {"step": step})
    assert [path.name for path in saved.folder.iterdir()] == ["2"]
    np.testing.assert_equal(contents(saved), (weights.params, STATE, {"step": 2}))
    with pytest.raises(UserError, match="already has"):
        saved.save(2, weights, STATE, {})
    with pytest.raises(UserError, match=r"\(count\), so the optimizer's code has changed"):
        saved.optimizer(STATE | {"count": np.zeros(1, np.int32)})

    (saved.folder / "2/commit_success.txt").unlink()
    assert saved.steps() == []
    with pytest.raises(UserError, match="2 is not whole"):
        SavedRun(workdir, 2).description()
    saved.tidy()
    assert not storage.files_under(workdir)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_plain_orbax_opens_the_stored_weights(tmp_path, weights, layout):
    placed = dataclasses.replace(weights, params=layout.place(weights.params))
    with Saver(layout) as saver:
        saver.save(SavedRun(tmp_path), 1, placed, layout.place(STATE), {}, None)
    np.testing.assert_equal(opened_by_orbax(tmp_path), weights.params)
    with ocp.CheckpointManager(tmp_path / "checkpoints") as manager:
        np.testing.assert_equal(manager.restore(1)["params"], weights.params)


def test_a_digest_tells_apart_values_that_are_moved_or_changed_alike():
    ones = np.ones((4, 256), np.float32)
    ramp = np.arange(1024, dtype=np.float32).reshape(4, 256)
    arrays = [ones, -ones, 2 * ones, ramp, ramp[::-1], ramp[:, ::-1], ramp * 0]
    listing = digests.list_arrays(dict(enumerate(arrays)))
    assert len({entry["digest"] for entry in listing.values()}) == len(arrays)


def test_a_local_folder_is_never_taken_for_a_bucket():
    path = orbax_io._orbax_path(storage.locate("/gs/home/run"))
    assert os.path.normpath(path) == "/gs/home/run"


def test_orbax_lists_and_writes_a_bucket_with_our_own_client(bucket):
    folder = storage.locate(f"{bucket}/run")
    assert type(epath.Path(orbax_io._orbax_path(folder)) / "1") is type(folder)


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
    """At each stage, the checkpoints that count are sound, and one of them is left."""
    saved, seen = SavedRun(tmp_path, kept=1), []
    saved.save(1, weights, STATE, {})

    def checking(function):
        def checked(*arguments, **options):
            seen.append(tuple(saved.steps()))
            for step in seen[-1]:
                SavedRun(tmp_path, step).optimizer(STATE)
            return function(*arguments, **options)

        return checked

    with monkeypatch.context() as patch:
        finalize = ocp.PyTreeCheckpointHandler.finalize
        patch.setattr(ocp.PyTreeCheckpointHandler, "finalize", checking(finalize))
        patch.setattr(storage, "remove", checking(storage.remove))
        for name in ("os.rename", "os.replace"):  # A mounted bucket can't rename a folder.
            patch.delattr(name)
        saved.save(2, weights, STATE, {})
    assert seen == [(1,)] * 3 + [(1, 2)] + [(2,)] * 2


@pytest.mark.slow
def test_every_flipped_bit_is_caught_or_changes_nothing(tmp_path, weights, caplog):
    saved = SavedRun(tmp_path)
    for step in (1, 2):
        saved.save(step, weights, STATE, {"step": step})
    sound, rng = resume(saved), random.Random(0)
    files = sorted(path for path in (saved.folder / "2").rglob("*") if path.is_file())
    for path in files * 3:
        flip(path, bit := rng.randrange(8 * path.stat().st_size))
        caplog.clear()
        restored = resume(SavedRun(tmp_path))
        if restored.step == 2:
            np.testing.assert_equal(restored.arrays, sound.arrays)
            assert restored.checkpoint.description == sound.checkpoint.description
        else:
            assert restored.record == {"step": 1} and "2 is damaged" in caplog.text
            with pytest.raises(UserError, match="2 is damaged"):
                contents(saved)
        flip(path, bit)

    flip_a_value(saved.folder / "2", "params")  # Orbax itself reads this without complaint.
    assert opened_by_orbax(tmp_path)
    with pytest.raises(UserError, match="does not match its digest"):
        contents(saved)


def test_no_flipped_bit_of_a_description_makes_it_another_format(tmp_path, weights):
    (saved := SavedRun(tmp_path)).save(1, weights, None, {})
    path = saved.folder / "1/description/metadata"
    bits = 8 * path.stat().st_size
    for bit in (*range(200), *range(bits - 200, bits)):  # The version is first, the checksum last.
        flip(path, bit)
        with pytest.raises(UserError, match="1 is damaged"):
            saved.description()
        flip(path, bit)


def test_a_lost_file_is_damage_and_a_refused_request_is_not(bucket, weights):
    saved = SavedRun(storage.locate(f"{bucket}/run"))
    for step in (1, 2):
        saved.save(step, weights, STATE, {})
    for refused in ("2/params/_METADATA", "2/params/head.bias/.zarray", "2/params/head.bias/0"):
        bucket.before = lambda _, url, __, refused=refused: 403 * (refused in url)
        with pytest.raises(OSError, match="2/params"):
            resume(saved)
    bucket.before = lambda method, *_: 403 * (method == "POST")
    with pytest.raises(UserError, match=r"Can't save step 3 .* step 2 is whole. Mend that"):
        saved.save(3, weights, STATE, {})
    assert saved.steps() == [1, 2]
    bucket.before = lambda *_: None
    storage.remove(saved.folder / "2/params/head.bias/0")
    assert resume(saved).step == 1 and saved.steps() == [1]


def test_a_later_format_is_refused_and_left_alone(tmp_path, weights, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(description, "FORMAT_VERSION", 99)
        SavedRun(tmp_path).save(1, weights, None, {})
    for _ in range(2):
        SavedRun(tmp_path).tidy()
        for read in (lambda: resume(SavedRun(tmp_path)), lambda: vit_jax.load(tmp_path)):
            with pytest.raises(UserError, match="upgrade"):
                read()
        (tmp_path / "checkpoints/1/commit_success.txt").unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("version", "damaged"),
    [
        (3, "description/metadata"),
        (3, "optimizer/manifest.ocdbt"),
        (4, "description/metadata"),
        (4, "index-1.json"),
        (4, "optimizer-1-0.bin"),
    ],
)
def test_a_damaged_checkpoint_of_an_older_format_is_passed_over(tmp_path, version, damaged, caplog):
    workdir = shutil.copytree(FIXTURES / f"workdir_format_{version}", tmp_path / "run")
    (workdir / "checkpoints/8" / damaged).write_text("[" * 100_000)
    (workdir / "checkpoints/12.orbax-checkpoint-tmp").mkdir()
    saved = SavedRun(workdir)
    assert resume(saved).step == 4
    saved.tidy()
    assert "8 is damaged" in caplog.text
    assert [path.name for path in saved.folder.iterdir()] == ["4"]


@pytest.mark.parametrize(
    ("version", "lost", "steps"), [(3, "commit_success.txt", [4, 8]), (4, "done-1-*", [4])]
)
def test_an_older_format_is_whole_by_its_own_rule(tmp_path, version, lost, steps):
    workdir = shutil.copytree(FIXTURES / f"workdir_format_{version}", tmp_path / "run")
    next(workdir.glob(f"checkpoints/8/{lost}")).unlink()
    assert SavedRun(workdir).steps() == steps


@pytest.mark.parametrize(
    "cause",
    [
        MemoryError(),
        OSError(errno.EIO, "?"),
        ValueError("Failed to open [os_error_code='24']"),
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory on the device"),
    ],
)
def test_a_failure_of_the_machine_is_no_damage(cause, monkeypatch):
    def fail(*_, **__):
        raise Exception("Encountered error while reading array index") from cause

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", fail)
    with pytest.raises(OSError, match="8/params"):
        resume(SavedRun(FIXTURES / "workdir_format_3"))


@pytest.mark.parametrize("version", [3, 4])
def test_an_older_format_opens_in_a_bucket(bucket, version):
    stored, workdir = FIXTURES / f"workdir_format_{version}", storage.locate(f"{bucket}/run")
    for name in storage.files_under(stored):
        if name.startswith("checkpoints/8/") and "optimizer" not in name:
            (workdir / name).write_bytes((stored / name).read_bytes())
    np.testing.assert_equal(params_of(workdir), params_of(stored))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_state_that_is_not_finite_is_not_saved(tmp_path, weights, layout):
    saved = SavedRun(tmp_path)
    placed = dataclasses.replace(weights, params=layout.place(weights.params))
    with Saver(layout) as saver:
        saver.save(saved, 1, placed, layout.place(STATE), {}, None)
        for value in ("inf", "nan"):
            with pytest.raises(NotFiniteError, match="2"):
                saver.save(saved, 2, placed, layout.place({"x": np.float32(value)}), {}, None)
    assert [path.name for path in saved.folder.iterdir()] == ["1"]
    np.testing.assert_equal(contents(saved), (weights.params, STATE, {}))


def test_a_process_that_has_lost_its_workdir_neither_writes_nor_deletes(tmp_path, weights):
    def refuse():
        raise UserError("Taken over.")

    saved, layout = SavedRun(tmp_path), LAYOUTS["pmap"]
    saved.save(1, weights, STATE, {})
    (saved.folder / "1/commit_success.txt").unlink()  # The new holder is still writing it.
    files = storage.files_under(tmp_path)
    placed = dataclasses.replace(weights, params=layout.place(weights.params))
    with Saver(layout, refuse) as saver, pytest.raises(UserError, match="Taken over"):
        saver.save(saved, 1, placed, None, {}, None)
    assert storage.files_under(tmp_path) == files
