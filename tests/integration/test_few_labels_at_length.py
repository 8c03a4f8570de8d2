"""MAE and distillation as long runs need them: killed and resumed, and split among hosts."""

import signal

import numpy as np
import pytest

from tests.integration.test_hosts import two_hosts
from tests.samples import TINY_RUN, finish, flags_of, launch, params_of, read_results, wait_until
from tests.tasks.test_mae import MAE
from tests.training.test_resume import assert_identical
from vit_jax import cli
from vit_jax.checkpoints.saved import SavedRun

pytestmark = pytest.mark.slow


@pytest.fixture
def runs(colours, trained):
    taught = flags_of(teacher=trained, unlabelled=colours, pp__train="train[:12]", aug__mixup=0.8)
    taught += flags_of(optimizer="sgd", optim_dtype="float32", base_lr=0.01)
    taught += flags_of(model__transformer__dropout_rate=0, model__hidden_size=12)
    every = {"mae": MAE, "teacher": [*TINY_RUN, *taught]}
    every["once"] = [*every["teacher"], "--config.distillation.once"]
    return {name: [*flags, f"--config.dataset={colours}"] for name, flags in every.items()}


@pytest.mark.parametrize("name", ["mae", "teacher", "once"])
def test_a_killed_run_resumes_bit_for_bit(runs, tmp_path, name):
    flags = [*runs[name], *flags_of(total_steps=200, checkpoint_every=50, progress_every=50)]
    workdir = tmp_path / "killed"
    assert cli.run([*flags, f"--workdir={tmp_path}/unbroken"]) == 0
    process = launch(*flags, f"--workdir={workdir}")
    wait_until(lambda: SavedRun(workdir).steps(), process)
    process.kill()
    finish(process, -signal.SIGKILL)
    assert max(SavedRun(workdir).steps()) < 200
    assert cli.run([*flags, f"--workdir={workdir}"]) == 0
    assert_identical(workdir, tmp_path / "unbroken")


def test_two_hosts_with_split_weights(runs, tmp_path):
    """MAE's masks follow the devices, so its rate is 0 and only its scores are compared."""
    runs["mae"].append("--config.base_lr=0")
    program = """
import sys
from vit_jax import cli
for number, run in enumerate(x.split("\\n") for x in sys.argv[1:-3]):
    assert cli.run([*run, *sys.argv[-3:] * (number == 0)]) == 0
"""
    commands = [
        "\n".join([*flags, "--config.sharding=fsdp", f"--workdir={tmp_path}/{name}"])
        for name, flags in runs.items()
    ]
    hosts = two_hosts(*commands, devices=(1, 1), python=("-c", program))
    first, _ = map(finish, hosts)
    assert first.count("on 2 hosts") == len(runs)
    for name, flags in runs.items():
        assert cli.run([*flags, f"--workdir={tmp_path}/{name}_alone"]) == 0
        ours = params_of(tmp_path / name)
        for path, array in params_of(tmp_path / f"{name}_alone").items():
            np.testing.assert_allclose(ours[path], array, atol=1e-5, err_msg=path)
        losses = [read_results(tmp_path / x)["loss"] for x in (name, f"{name}_alone")]
        assert losses[0] == pytest.approx(losses[1], abs=1e-5)
