"""Layer normalisation (Ba et al., 2016), with a gradient that saves only one large array."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.ops import hardware
from vit_jax.ops.derivatives import differentiable
from vit_jax.ops.gpu import norm as gpu_norm
from vit_jax.ops.matmul import matmul

_Saved = tuple[Array, Array, Array]


@hardware.replaceable
def layer_norm(
    x: Float[Array, "*batch width"],
    scale: Float[Array, " width"],
    bias: Float[Array, " width"],
    eps: float,
    precision: str = "float32",
) -> Float[Array, "*batch width"]:
    """Returns (x - mean) / sqrt(variance + eps) * scale + bias, over the last axis.

    It computes in float32. A GPU keeps what the gradient needs in `precision`.
    """
    if hardware.platform() == "gpu":
        return gpu_norm.layer_norm(x, scale, bias, eps, precision)
    return _layer_norm(x, scale, bias, eps)


def _forward(x: Array, scale: Array, bias: Array, eps: float) -> tuple[Array, _Saved]:
    mean = x.mean(axis=-1, keepdims=True)
    variance = jnp.maximum((x * x).mean(axis=-1, keepdims=True) - mean * mean, 0)
    inverse_std = jax.lax.rsqrt(variance + eps)
    normalised = hardware.materialise((x - mean) * inverse_std)
    return normalised * scale + bias, (normalised, inverse_std, scale)


def _tangent(saved: _Saved, dx: Array, dscale: Array, dbias: Array, eps: float) -> Array:
    normalised, inverse_std, scale = saved
    along = (dx * normalised).mean(axis=-1, keepdims=True)
    centred = dx - dx.mean(axis=-1, keepdims=True) - normalised * along
    return inverse_std * centred * scale + normalised * dscale + dbias


def _backward(saved: _Saved, cotangent: Array, eps: float) -> _Saved:
    normalised, inverse_std, scale = saved
    cotangent = hardware.materialise(cotangent)
    product, batch_axes = cotangent * normalised, tuple(range(cotangent.ndim - 1))

    def scaled_mean(x: Array) -> Array:
        return matmul(x, scale[:, None], "float32") / len(scale)

    centred = cotangent * scale - scaled_mean(cotangent) - normalised * scaled_mean(product)
    return inverse_std * centred, product.sum(batch_axes), cotangent.sum(batch_axes)


_layer_norm = differentiable(_forward, _tangent, _backward, arrays=3)
