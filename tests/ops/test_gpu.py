"""The forms of the operations that a GPU gets, run on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from tests.samples import random_params, tiny_vit
from vit_jax.models.layers import PaddedConv
from vit_jax.ops import attention, hardware


@pytest.fixture
def on_gpu():
    def run(function, *arguments):
        with hardware.as_on_gpu("H100"), attention.fused_attention(False):
            return jax.jit(lambda *x: function(*x))(*arguments)

    return run


def relative_error(ours, exact):
    ours, exact = ravel_pytree(ours)[0], ravel_pytree(exact)[0]
    return float(np.linalg.norm(ours - exact) / np.linalg.norm(exact))


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
def test_a_vit_has_the_cpus_outputs_and_derivatives(on_gpu, precision, tolerance):
    module = tiny_vit(num_layers=2)
    params = random_params(module)
    images = np.random.default_rng(0).normal(size=(3, 8, 8, 3)).astype(np.float32)

    def derivatives(precision):
        def logits(params):
            return module.clone(precision=precision).apply({"params": params}, images, train=False)

        gradient = jax.grad(lambda params: jnp.sin(logits(params)).sum())
        return lambda params: (*jax.jvp(logits, (params,), (params,)), gradient(params))

    exact = jax.jit(derivatives("float32"))(params)
    for ours, theirs in zip(on_gpu(derivatives(precision), params), exact, strict=True):
        assert relative_error(ours, theirs) < tolerance


def test_attention_masks_keys_and_keeps_large_logits_apart(on_gpu):
    query, key, value = np.random.default_rng(0).normal(size=(3, 2, 6, 2, 4)).astype(np.float32)
    query[..., 0], key[..., 0] = 16, -16  # Every logit is near -128.
    visible = np.arange(6) < np.array([[4], [6]])

    def attend(precision):
        return lambda: attention.attention(query, key, value, precision, visible=visible)

    assert relative_error(on_gpu(attend("bfloat16")), attend("float32")()) < 0.01


@pytest.mark.parametrize("is_last", [False, True])
def test_only_a_last_convolution_gives_float32(is_last):
    layer, x = PaddedConv(4, 3, "bfloat16", is_last=is_last), np.ones((1, 4, 4, 2), np.float32)
    with hardware.as_on_gpu("H100"):
        steps = jax.make_jaxpr(lambda: layer.init_with_output(jax.random.key(0), x))().eqns
    (result,) = next(x.outvars for x in steps if x.primitive.name == "conv_general_dilated")
    assert result.aval.dtype == ("float32" if is_last else "bfloat16")
