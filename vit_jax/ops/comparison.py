"""Compares a fast implementation with a plain one, forward and backward, on the local device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from vit_jax.ops import attention, hardware

Function = Callable[..., Array]

# As a share of an array's largest value.
TOLERANCES = {"float32": 2e-4, "bfloat16": 2**-5}
_LEAST_SCALE = 0.01  # Some gradients are zero but for rounding, such as a lone key's.
_PERIOD = 1_000_003  # A prime, so that a large array's rows do not repeat.


def relative_errors(
    fast: Function, plain: Function, shapes: Mapping[str, Sequence[int]], precision: str
) -> dict[str, float]:
    """Returns the relative error of `fast` in the output, and in each input's gradient.

    `shapes` names the inputs, which are drawn from a normal distribution.
    """

    def output_and_gradients(
        function: Function, cotangent: Array, *inputs: Array
    ) -> tuple[Array, ...]:
        output, backward = jax.vjp(function, *inputs)
        return output, *backward(cotangent)

    rng = np.random.default_rng(0)
    inputs = [_normal(shape, rng) for shape in shapes.values()]
    cotangent = _normal(jax.eval_shape(plain, *inputs).shape, rng)
    options: Any = hardware.compiler_options(precision)
    run = jax.jit(output_and_gradients, static_argnums=0, compiler_options=options)
    actual, expected = (run(function, cotangent, *inputs) for function in (fast, plain))
    names = ["the output", *(f"the gradient of the {name}" for name in shapes)]
    return dict(zip(names, map(_error, actual, expected), strict=True))


def describe_fault(errors: Mapping[str, float], precision: str) -> str | None:
    """Describes the first error that is too large to be rounding, or returns None if none is."""
    for name, error in errors.items():
        if not np.isfinite(error):
            return f"{name} is not finite"
        if error > TOLERANCES[precision]:
            return f"{name} is off by {error:.2g} of its largest value"
    return None


def attention_errors(shape: attention.Shape, precision: str) -> dict[str, float]:
    """Returns the relative errors of the kernel that `attention` chooses for this shape.

    Every other query has all its logits near -128, which a softmax ignores. A kernel that lets in
    the padding of its last tile, whose logits are 0, then goes plainly wrong.
    """
    batch, queries, keys, heads, size = shape
    far = 2.0 ** round(np.log2(128 * size**0.5) / 2)

    def shifted(attend: Function) -> Function:
        def run(query: Array, key: Array, value: Array) -> Array:
            query = query.at[..., 0].set(far * (np.arange(queries)[:, None] % 2 == 0))
            return attend(query, key.at[..., 0].set(-far), value)

        return run

    def plain(*operands: Array) -> Array:
        return jax.lax.map(jax.checkpoint(lambda image: _plain_attention(*image)), operands)

    fast = shifted(lambda query, key, value: attention.attention(query, key, value, precision))
    lengths = {"query": queries, "key": keys, "value": keys}
    shapes = {name: (batch, length, heads, size) for name, length in lengths.items()}
    return relative_errors(fast, shifted(plain), shapes, precision)


def _plain_attention(query: Array, key: Array, value: Array) -> Array:
    logits = jnp.einsum("qhd,khd->hqk", query, key, precision="highest") * key.shape[-1] ** -0.5
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(logits), value, precision="highest")


def _normal(shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """Draws normally distributed values that bfloat16 holds exactly."""
    values = rng.standard_normal(min(int(np.prod(shape)), _PERIOD), np.float32)
    return np.resize(values.astype(jnp.bfloat16).astype(np.float32), shape)


def _error(actual: Any, expected: Any) -> float:
    actual, expected = np.asarray(actual), np.asarray(expected)  # A device's `max` may drop a NaN.
    return float(abs(actual - expected).max() / max(abs(expected).max(), _LEAST_SCALE))
