"""The examples in the docstrings of `Reader` and `Weights` run as they are written."""

import inspect
import textwrap

import flax.serialization
import jax
import numpy as np

import vit_jax
from tests.samples import random_params, tiny_vit
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.models.params.tree import flatten
from vit_jax.weights import sources
from vit_jax.weights.reader import Reader
from vit_jax.weights.weights import Weights


def run_example(documented, monkeypatch):
    """Runs a docstring's example with a tiny ViT in place of ViT-S_16, and returns its `model`."""
    monkeypatch.setitem(vit_jax.models.VARIANTS, "ViT-S_16", tiny_vit(image_size=224))
    names = {"vit_jax": vit_jax, "jax": jax, "flax": flax, "np": np}
    names |= {"Weights": Weights, "Preprocessing": Preprocessing}
    exec(textwrap.dedent(inspect.getdoc(documented).partition("Example:")[2]), names)
    return names["model"]


def test_a_registered_reader_loads_its_format(tmp_path, monkeypatch):
    params = random_params(tiny_vit(image_size=224, num_classes=10))
    (tmp_path / "my_vit.msgpack").write_bytes(flax.serialization.msgpack_serialize(params))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "REGISTERED", {})
    model = run_example(Reader, monkeypatch)
    np.testing.assert_equal(flatten(model.to_weights().params), flatten(params))
    assert vit_jax.load("my_vit.msgpack#gelu=exact").module.gelu == "exact"


def test_weights_made_by_hand(monkeypatch):
    assert run_example(Weights, monkeypatch).labels == ("cat", "dog")
