"""Fitting the step to a device. A CPU states no limit, so these tests give it one."""

import json
import shutil
import types

import jax
import numpy as np
import pytest

from tests.samples import params_of, tiny_vit
from vit_jax.cli.train import read_settings
from vit_jax.training import memory


def fitted(limit, *flags):
    """Each image takes 10 bytes, or 4 with remat, and the weights take 20."""

    def set_up(settings):
        return types.SimpleNamespace(
            settings=settings, weights=types.SimpleNamespace(module=tiny_vit())
        )

    def size(setup):
        settings = setup.settings
        images = settings.batch // settings.accum_steps
        parts = {"weights": 20, memory._TEMPORARIES: images * (4 if settings.remat else 10)}
        return memory.SizedStep(None, parts, (), [])

    settings = read_settings(["--config=demo", "--config.batch=12", *flags])
    setup, _, fits = memory.fit_to_memory(set_up, settings, limit, size)
    return setup.settings.remat, setup.settings.accum_steps, fits


def test_remat_comes_first_and_the_users_keys_stay():
    assert fitted(200) == (False, 1, True)
    assert fitted(100) == (True, 1, True)
    assert fitted(40) == (True, 4, True)
    assert fitted(100, "--noconfig.remat") == (False, 2, True)
    assert fitted(40, "--config.accum_steps=1") == (True, 1, False)
    assert fitted(26, "--config.aug.mixup=0.2") == (True, 6, False)
    assert fitted(15) == (False, 1, False)  # The weights alone are too large.


@pytest.mark.slow
def test_a_run_stores_what_fitted_and_resumes_with_it(train, monkeypatch, tmp_path):
    flags = ["--config.total_steps=4", "--config.checkpoint_every=2", "--config.batch=32"]
    figures = train(*flags, "--dry_run", "--json").json()
    monkeypatch.setattr(memory, "device_limit", lambda: 1000)
    assert "weights and optimizer state" in train(*flags).refusal()

    limit = figures["bytes_per_device"] - 0.4 * figures["temporary_bytes_per_device"]
    monkeypatch.setattr(memory, "device_limit", lambda: limit)
    assert "so the run tries remat=True" in train(*flags).err
    stored, whole = (
        json.loads((train.workdir / "config.json").read_text()),
        params_of(train.workdir),
    )
    assert stored["remat"] and stored["accum_steps"] > 1

    monkeypatch.setattr(memory, "device_limit", lambda: 10**12)
    shutil.rmtree(train.workdir / "checkpoints" / "4")
    assert "Resuming after step 2" in train(*flags).err
    jax.tree.map(np.testing.assert_array_equal, params_of(train.workdir), whole)
