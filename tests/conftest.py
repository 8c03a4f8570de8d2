import gc
import json
import os
import shutil
import socket
import tarfile
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import jax
import pytest
from filelock import FileLock
from hypothesis import settings

from tests import compiler
from tests.bucket import bucket  # noqa: F401 - A fixture. Its import keeps every client on loopback.
from tests.registry import _forget, own  # noqa: F401 - They are fixtures.
from tests.samples import TINY_RUN, colour_folders, google_arrays, save_npz, tiny_vit
from vit_jax import cli

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")
# torch's threads spin while they wait for a core that another worker has.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It would reach beyond loopback, unseen by Python.
# Tracing makes objects by the million, and each full collection walks all that JAX has cached.
gc.set_threshold(50_000, 20, 20)


def pytest_collection_finish(session):
    """XLA's flags hold for a whole process, so `make` gives the `optimised` tests their own."""
    if not any(item.get_closest_marker("optimised") for item in session.items):
        compiler.set_quick_flags()


@pytest.fixture(scope="session")
def shared_folder(request, tmp_path_factory):
    """The same for all the workers of one run of pytest."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if hasattr(request.config, "workerinput") else base


@pytest.fixture(scope="session")
def made_once(shared_folder):
    """The folder of some name, which the first worker to ask for it makes with `make(folder)`."""

    def folder_of(name, make):
        folder, done = shared_folder / name, shared_folder / f"{name}.done"
        with FileLock(shared_folder / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                done.touch()
        return folder

    return folder_of


@pytest.fixture(scope="session", autouse=True)
def _caches(tmp_path_factory, shared_folder):
    """Nothing is written to the user's caches, and equal programs are compiled once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VIT_JAX_CACHE", str(tmp_path_factory.mktemp("downloads")))
        patch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
        compiler.keep_programs_in(shared_folder / "compiled")
        yield


@pytest.fixture(scope="module", autouse=True)
def _compile_quickly(request):
    """Only the modules marked `optimised` are compiled as a user's programs are."""
    with nullcontext() if request.node.get_closest_marker("optimised") else compiler.quickly():
        yield


@pytest.fixture(scope="module", autouse=True)
def _free_compiled_programs():
    """Each program takes some of the 65,530 memory maps that Linux allows a process."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    """Drawing them takes longer than a tiny run does. Runs that fixtures share still draw them."""
    monkeypatch.setattr("vit_jax.training.workdir.Workdir.draw_curves", lambda _: None)


@pytest.fixture(autouse=True)
def _loopback_only(request, monkeypatch):
    """Fails any test that looks up another host, unless it is marked as using the model hub."""
    if request.node.get_closest_marker("hub"):
        return
    look_up = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        if host not in ("127.0.0.1", "localhost"):
            pytest.fail(f"The test tried to reach {host}.")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture(scope="session")
def reference():
    if not os.environ.get("VIT_JAX_REFERENCE_DIR"):
        pytest.skip("VIT_JAX_REFERENCE_DIR does not name the folder of golden outputs and data")
    return Path(os.environ["VIT_JAX_REFERENCE_DIR"])


@pytest.fixture(scope="session")
def real_data(reference, tmp_path_factory):
    def unpack(name):
        folder = tmp_path_factory.mktemp("data")
        with tarfile.open(reference / "data" / f"{name}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        return folder / name

    return unpack


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refusal(self):
        """The message of a command that must have failed cleanly."""
        assert self.status == 1
        assert "Traceback" not in self.err
        return self.err[self.err.rindex("Error: ") :]


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = cli.run([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def colours(made_once):
    def make(root):
        colour_folders(root / "train", 16)
        colour_folders(root / "test", 7, seed=1)

    return made_once("colours", make)


@pytest.fixture(scope="session")
def trained(colours, made_once):
    """The workdir of a finished run on `colours`. Tests copy it before they change it."""

    def make(root):
        with compiler.quickly():
            assert cli.run([*TINY_RUN, f"--config.dataset={colours}", f"--workdir={root}/run"]) == 0

    return made_once("trained", make) / "run"


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """A file of random weights to transfer from."""
    arrays = google_arrays(tiny_vit(num_layers=1))
    arrays = {name: array + name.endswith("scale") for name, array in arrays.items()}
    return save_npz(tmp_path_factory.mktemp("backbone") / "tiny.npz", arrays)


@pytest.fixture
def train(command, colours, tmp_path):
    def run(*flags, recipe=TINY_RUN):
        return command(*recipe, f"--config.dataset={colours}", f"--workdir={tmp_path}/run", *flags)

    run.workdir = tmp_path / "run"
    return run
