"""`--dry_run --target`. Compiling needs JAX's CUDA plugin, so `make gpu-check` tests that."""

import importlib.util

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
