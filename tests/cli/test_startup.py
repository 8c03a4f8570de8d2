import os
import subprocess
import sys

import pytest

from tests.samples import TINY_RUN
from vit_jax.cli import compilation


@pytest.mark.parametrize("arguments", [["--help"], ["models"], ["eval", "-h"], ["train", "--help"]])
def test_help_and_the_catalogue_load_no_heavy_library(arguments):
    program = (
        f"import sys; from vit_jax import cli; assert cli.run({arguments}) == 0;"
        "print({'jax', 'flax', 'grain', 'cv2', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("set()\n")


@pytest.mark.slow
def test_a_second_run_does_not_compile_the_step_again(colours, tmp_path):
    def misses_and_hits(workdir):
        flags = [f"--config.dataset={colours}", "--config.total_steps=2", f"--workdir={workdir}"]
        command = [sys.executable, "-m", "vit_jax.main", *TINY_RUN, *flags]
        settings = {"VIT_JAX_CACHE": str(tmp_path), "JAX_DEBUG_LOG_MODULES": "jax._src.compiler"}
        run = subprocess.run(command, env=os.environ | settings, capture_output=True, check=True)
        return run.stderr.count(b"CACHE MISS for"), run.stderr.count(b"cache hit for")

    misses, hits = misses_and_hits(tmp_path / "first")
    kept = len([*tmp_path.glob("compiled/*-cache")])
    assert 0 < kept < misses  # Programs that compile in no time are not worth an entry.
    assert misses_and_hits(tmp_path / "second")[1] >= hits + kept


def test_the_cache_keeps_only_the_programs_that_were_used_last(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "_MOST_PROGRAMS", 2)
    for age, name in enumerate("bac"):
        for path in (tmp_path / f"{name}-cache", tmp_path / f"{name}-atime"):
            path.touch()
            os.utime(path, (100 - age, 100 - age))
    compilation._drop_least_recent(tmp_path)
    assert sorted(x.name for x in tmp_path.iterdir()) == [
        "a-atime",
        "a-cache",
        "b-atime",
        "b-cache",
    ]


@pytest.mark.slow
def test_an_export_starts_no_accelerator(trained, tmp_path):
    flags = ["export", f"--model={trained}", "--format=npz", f"--out={tmp_path}/model.npz"]
    environment = os.environ | {"JAX_PLATFORMS": "tpu"}  # Starting this one would fail.
    subprocess.run([sys.executable, "-m", "vit_jax.main", *flags], env=environment, check=True)
    assert (tmp_path / "model.npz").exists()


def test_a_cache_folder_that_cannot_be_made_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    program = "import jax, vit_jax.cli.compilation as c; c.use_cache(); jax.jit(abs)(1)"
    environment = os.environ | {"VIT_JAX_CACHE": str(tmp_path / "file")}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert (run.returncode, run.stderr.count(b"\n")) == (0, 1)
    assert b"can't be kept in" in run.stderr
