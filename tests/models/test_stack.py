"""Rematerialisation and scanned layers change memory and compilation, and nothing else."""

import functools

import jax
import numpy as np
import pytest

from tests.samples import random_images, random_params, tiny_pvt, tiny_vit
from vit_jax import models
from vit_jax.devices.sharding import LAYOUTS
from vit_jax.models.params.tree import flatten, nest, param_shapes
from vit_jax.ops import hardware


def loss_and_gradient(module):
    def loss(params, images):
        rngs = {"dropout": jax.random.key(0)}
        return (module.apply({"params": params}, images, train=True, rngs=rngs) ** 2).mean()

    return jax.jit(jax.value_and_grad(loss))


def assert_same_gradients(module, **changes):
    inputs = random_params(module), random_images(2, 32, 32)
    changed = models.with_fields(module, **changes)
    assert param_shapes(changed) == param_shapes(module)
    (loss, gradient), (our_loss, ours) = (loss_and_gradient(m)(*inputs) for m in (module, changed))
    np.testing.assert_allclose(our_loss, loss, rtol=1e-5)
    largest = max(abs(x).max() for x in jax.tree.leaves(gradient))
    for name, expected in flatten(gradient).items():
        np.testing.assert_allclose(flatten(ours)[name], expected, 0, 1e-5 * largest, err_msg=name)


@pytest.mark.slow
def test_remat_keeps_the_gradients_and_the_dropout_masks():
    module = tiny_vit(num_layers=2, dropout_rate=0.2, drop_path_rate=0.5)
    assert_same_gradients(module, remat=True)


@pytest.mark.parametrize(
    ("module", "remat"),
    [(tiny_vit(), False), (tiny_pvt("pvt_v2_b0", depths=(2, 1, 1, 1), drop_path_rate=0.0), True)],
)
@pytest.mark.slow
def test_scanned_layers_take_the_same_weights_and_give_the_same_gradients(module, remat):
    assert_same_gradients(module, scan_layers=True, remat=remat)


def test_a_scan_compiles_one_block():
    def products(layers):
        module = tiny_vit(num_layers=layers, scan_layers=True)
        lowered = loss_and_gradient(module).lower(random_params(module), random_images(1, 16, 16))
        return lowered.as_text().count("dot_general")

    assert products(3) == products(6) > 0


def test_each_scanned_layer_drops_paths_at_its_own_rate_and_with_its_own_mask():
    module = tiny_vit(classifier="gap", drop_path_rate=0.6, scan_layers=True)
    images, rngs = random_images(1, 16, 16).repeat(512, axis=0), {"dropout": jax.random.key(0)}
    apply = jax.jit(functools.partial(module.apply, train=True))
    logits = apply({"params": random_params(module)}, images, rngs=rngs)
    _, counts = np.unique(np.asarray(logits)[:, 0].round(4), return_counts=True)
    assert 16 <= len(counts) < 20  # Four branches can drop; rounding may split a value in two.
    assert counts.max() / 512 == pytest.approx(0.7**2 * 0.6**2, abs=0.05)


@pytest.mark.slow
def test_remat_at_least_halves_the_activations_of_vit_b16():
    def temporary_bytes(remat):
        module = models.get_model("ViT-B_16", image_size=224, precision="bfloat16", remat=remat)
        shapes = param_shapes(module).items()
        params = nest({name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes})
        images = jax.ShapeDtypeStruct((32, 224, 224, 3), np.float32)
        lowered = loss_and_gradient(module).lower(params, images)
        program = lowered.compile(hardware.compiler_options("bfloat16"))  # As a run does.
        return program.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(remat=True) <= temporary_bytes(remat=False) / 2


@pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="Only a CPU's compiler would copy")
def test_an_update_needs_no_copy_of_the_state():
    def update(state, gradient):
        momentum = 0.9 * state[1] + gradient
        return state[0] - momentum, momentum

    layout, array = LAYOUTS["pmap"], np.zeros((512, 512), np.float32)
    lowered = layout.on_state(update, donate=True).lower(*layout.abstract(((array, array), array)))
    program = lowered.compile(hardware.compiler_options("float32"))
    assert program.memory_analysis().temp_size_in_bytes < array.nbytes
