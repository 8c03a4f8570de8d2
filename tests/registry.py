"""What a test registers is forgotten after it."""

import contextlib
import runpy
import types
from pathlib import Path
from unittest import mock

import pytest

from vit_jax import models
from vit_jax.data import datasets
from vit_jax.data.augment import custom as augmentations
from vit_jax.metrics import custom as metrics
from vit_jax.optim import optimizer
from vit_jax.tasks import table
from vit_jax.weights import sources

OWN = Path(__file__).with_name("own.py")
IMPORT = f"--import={OWN}"
KEYS = {"pp.crop": 16, "batch": 8, "total_steps": 8, "base_lr": 0.01, "checkpoint_every": 4}


@contextlib.contextmanager
def forgetting():
    tables = [models.VARIANTS, models.HEADS, table.TASKS]
    with contextlib.ExitStack() as stack:
        for names in (
            *tables,
            *(x.REGISTERED for x in (sources, datasets, optimizer, augmentations, metrics)),
        ):
            stack.enter_context(mock.patch.dict(names))
        yield


@pytest.fixture(autouse=True)
def _forget():
    with forgetting():
        yield


@pytest.fixture
def own():
    """The names in tests/own.py, which is registered."""
    return types.SimpleNamespace(**runpy.run_path(str(OWN)))
