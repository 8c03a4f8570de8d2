"""`--dry_run --target`. Compiling needs JAX's CUDA plugin, and is skipped without it."""

import importlib.util
import json
import subprocess
import sys

import pytest

has_plugin = importlib.util.find_spec("jax_plugins") is not None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dry_run", "--target=v100"], "The GPUs are a100"),
        (["--dry_run", "--target=h100:0"], "a GPU and a count"),
        (["--dry_run", "--target=H100:512"], "at most 64 GPUs"),
        (["--target=h100"], "go with --dry_run"),
    ],
)
def test_refusals(train, flags, message):
    assert message in train(*flags).refusal()


@pytest.mark.skipif(has_plugin, reason="the CUDA plugin is installed")
def test_a_missing_plugin_is_named(train):
    assert "pip install 'jax[cuda13]'" in train("--dry_run", "--target=h100:8").refusal()


@pytest.mark.slow
@pytest.mark.skipif(not has_plugin, reason="the CUDA plugin is not installed")
@pytest.mark.parametrize(("target", "sharding"), [("a100:2", "pmap"), ("b200:4", "fsdp")])
def test_a_step_compiles_for_absent_gpus(target, sharding):
    flags = ["--config=demo", f"--config.sharding={sharding}", f"--target={target}"]
    command = [sys.executable, "-m", "vit_jax.main", *flags, "--dry_run", "--json"]
    figures = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert figures["devices"] == int(target[-1]) and figures["fits"]
    assert figures["bytes_written"] > figures["temporary_bytes_per_device"] > 0
