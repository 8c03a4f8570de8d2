import os
import subprocess
import sys

import pytest

from tests.samples import TINY_RUN


@pytest.mark.parametrize("arguments", [["--help"], ["models"], ["eval", "-h"], ["train", "--help"]])
def test_help_and_the_catalogue_load_no_heavy_library(arguments):
    program = (
        f"import sys; from vit_jax import cli; assert cli.run({arguments}) == 0;"
        "print({'jax', 'flax', 'grain', 'cv2', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("set()\n")


def test_a_second_run_compiles_nothing(colours, tmp_path):
    def programs_after(workdir):
        flags = [f"--config.dataset={colours}", "--config.total_steps=2", f"--workdir={workdir}"]
        command = [sys.executable, "-m", "vit_jax.main", *TINY_RUN, *flags]
        subprocess.run(command, env=os.environ | {"VIT_JAX_CACHE": str(tmp_path)}, check=True)
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("compiled/*-cache")}

    first = programs_after(tmp_path / "first")
    assert max(path.stat().st_size for path in first) > 200_000  # The training step.
    assert programs_after(tmp_path / "second") == first
