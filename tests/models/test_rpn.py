"""The proposals' head, on windows around some anchors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.models.dense import rpn
from vit_jax.models.dense.base import Targets


def test_windows_give_the_losses_and_gradients_of_whole_maps():
    """With so many samples, every edge and corner of every level is read."""
    rng, head = np.random.default_rng(0), rpn.RpnHead(4, "float32")
    sides = [(6, 8), (3, 4), (2, 2), (1, 1), (1, 1)]
    pyramid = [rng.normal(size=(2, *side, 5)).astype("f") for side in sides]
    shapes = jax.eval_shape(head.init, jax.random.key(0), pyramid[0])
    variables = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), shapes)
    boxes = jnp.array([[[1.0, 2, 30, 22]], [[8, 0, 25, 24]]])
    targets = Targets(jnp.array([[24, 32]] * 2), jnp.ones(2, bool), jnp.zeros((2, 1), int), boxes)

    def total(variables, pyramid, by_windows):
        apply, rest = functools.partial(head.apply, variables), (targets, jax.random.key(0), 198)
        if by_windows:
            at = functools.partial(rpn.outputs_at, apply, pyramid)
            terms = rpn.sampled_losses(at, pyramid, *rest)
        else:
            terms = rpn.losses(*zip(*map(apply, pyramid), strict=True), *rest)
        return sum(x.sum() for x in terms.values())

    run = jax.jit(jax.value_and_grad(total, (0, 1)), static_argnums=2)
    ours, whole = (jax.tree.leaves(run(variables, pyramid, x)) for x in (True, False))
    for found, expected in zip(ours, whole, strict=True):
        assert np.any(expected)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
