"""Forward mode, second derivatives and `vmap`, through the hand-written gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.samples import random_images, random_params, tiny_pvt, tiny_vit
from vit_jax.ops import convolution
from vit_jax.ops.activations import gelu
from vit_jax.ops.detection.roi_align import roi_align
from vit_jax.ops.matmul import affine
from vit_jax.ops.norm import layer_norm

BOXES = np.float32([[[1, 2, 20, 25]]])
OPS = {
    "gelu": (lambda x: gelu(x, "exact") + gelu(x, "tanh"), [(3, 4)]),
    "layer_norm": (lambda *x: layer_norm(*x, 1e-6), [(3, 8), (8,), (8,)]),
    "bfloat16": (lambda *x: affine(*x, "bfloat16"), [(3, 4), (4, 5), (5,)]),
    "depthwise": (
        lambda x, kernel, bias: convolution.depthwise_3x3(x, kernel, "float32", bias),
        [(1, 2, 3, 2), (3, 3, 1, 2), (2,)],
    ),
    "3x3": (lambda *x: convolution.convolve_padded(*x, 1, "float32"), [(1, 4, 4, 2), (3, 3, 2, 2)]),
    "roi_align": (lambda x: roi_align([x], [4], BOXES, 2), [(1, 8, 8, 2)]),
}


def assert_close(actual, expected, tolerance):
    error = optax.tree.norm(optax.tree.sub(actual, expected))
    assert error < tolerance * optax.tree.norm(expected)


@pytest.mark.parametrize(
    "module",
    [tiny_vit(num_layers=1), tiny_pvt("pvt_v2_b0", depths=(1, 0, 0, 0))],
    ids=["vit", "pvt_v2"],
)
@pytest.mark.slow
def test_jvp_and_a_hessian_vector_product_agree_with_finite_differences(module):
    params, images = random_params(module), random_images(2, *module.image_size)
    direction, step = random_params(module, seed=1), 2e-3

    def logits(params):
        return module.apply({"params": params}, images, train=False)

    def both(params):
        return logits(params), jax.grad(lambda x: jax.nn.logsumexp(logits(x), axis=1).sum())(params)

    push = jax.jit(lambda params: jax.jvp(both, (params,), (direction,)))
    ahead, behind = (
        push(jax.tree.map(lambda x, y, h=h: x + h * y, params, direction))[0] for h in (step, -step)
    )
    differences = jax.tree.map(lambda x, y: (x - y) / (2 * step), ahead, behind)
    for actual, expected in zip(push(params)[1], differences, strict=True):
        assert_close(actual, expected, 2e-3)


@pytest.mark.parametrize("name", OPS)
def test_every_order_of_the_transformations_agrees(name):
    (function, shapes), rng = OPS[name], np.random.default_rng(0)
    x, v = (tuple(rng.normal(size=shape).astype(np.float32) for shape in shapes) for _ in "xv")
    v = optax.tree.add(x, v)  # Partly along x, so that the slope's terms do not cancel.

    def loss(x):
        return jnp.square(function(*x)).sum()

    def slope(x):
        return jax.jvp(loss, (x,), (v,))[1]

    @jax.jit
    def pairs(x):
        gradient, curvature = jax.jvp(jax.grad(loss), (x,), (v,))
        twice = jax.tree.map(lambda x: jnp.stack([x, x]), x)
        mapped = jax.grad(
            lambda x: (
                jax.vmap(loss, ((0, *[None] * len(x[1:])),))((twice[0], *x[1:])).sum() + loss(x)
            )
        )
        return [
            (slope(x), optax.tree.vdot(gradient, v)),
            (jax.grad(slope)(x), curvature),
            (jax.grad(lambda x: optax.tree.vdot(jax.grad(loss)(x), v))(x), curvature),
            (jax.vmap(slope)(twice)[1], slope(x)),
            (mapped(x), (gradient[0], *(3 * y for y in gradient[1:]))),
        ]

    for actual, expected in pairs(x):
        assert_close(actual, expected, 2e-2 if name == "bfloat16" else 1e-4)
