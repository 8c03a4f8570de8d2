"""Matrix products whose operands may be bfloat16 and whose results have the type float32."""

import contextlib
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.ops import hardware
from vit_jax.ops.derivatives import differentiable
from vit_jax.ops.gpu import dense as gpu_dense

_FLOAT64 = "F64_F64_F64"


def wide_sums(precision: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a CPU sums float32 products in float64, and so rounds once."""
    if precision == "float32" and hardware.platform() == "cpu":
        return jax.default_matmul_precision(_FLOAT64)
    return contextlib.nullcontext()


def has_wide_sums() -> bool:
    """Returns whether `wide_sums` has asked for float32 products to be summed in float64."""
    return jax.default_matmul_precision.value == _FLOAT64


@functools.partial(jax.jit, static_argnames=("spec", "precision"), inline=True)  # Traces once.
def contract(spec: str, a: Array, b: Array, precision: str) -> Array:
    """Computes `einsum(spec, a, b)`. Every axis must appear in at least two of the three terms."""
    a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    if precision == "bfloat16":
        return _contract_bfloat16(a, b, spec)
    # At the default precision, GPUs and TPUs round float32 operands to 10 and 7 bits.
    return jnp.einsum(spec, a, b, precision=_FLOAT64 if has_wide_sums() else "highest")


@hardware.replaceable
def matmul(
    x: Float[Array, "*batch inputs"], kernel: Float[Array, "inputs outputs"], precision: str
) -> Float[Array, "*batch outputs"]:
    """Computes `x @ kernel`, as one two-dimensional product."""
    rows, (inputs, outputs) = x.reshape(-1, x.shape[-1]), kernel.shape
    if precision == "float32" and inputs >= 4 * outputs and hardware.platform() == "cpu":
        y = _narrowing_product(rows.astype(jnp.float32), kernel.astype(jnp.float32))
    else:
        y = contract("ni,io->no", rows, kernel, precision)
    return y.reshape(*x.shape[:-1], outputs)


@hardware.replaceable
def affine(
    x: Float[Array, "*batch inputs"],
    kernel: Float[Array, "inputs outputs"],
    bias: Float[Array, " outputs"],
    precision: str,
) -> Float[Array, "*batch outputs"]:
    """Computes `x @ kernel + bias`. All three gradients read one stored copy of the cotangent."""
    if precision == "bfloat16" and hardware.platform() == "gpu":
        return gpu_dense.affine(*(array.astype(jnp.float32) for array in (x, kernel, bias)))
    y = matmul(x.reshape(-1, x.shape[-1]), kernel, precision) + bias
    return _store_cotangent(y, precision).reshape(*x.shape[:-1], len(bias))


# The identity, except that its cotangent is rounded to `precision` and computed only once.
_store_cotangent = differentiable(
    lambda x, precision: (x, ()),
    lambda _, tangent, precision: tangent,
    lambda _, cotangent, precision: (hardware.stored(cotangent, precision).astype(jnp.float32),),
    arrays=1,
)


def _product(x: Array, kernel: Array) -> Array:
    return contract("ni,io->no", x, kernel, "float32")


def _narrowing_backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """Transposes the kernel's gradient, since XLA on a CPU is twice as fast if it is wide."""
    x, kernel = saved
    transposed = hardware.materialise(contract("no,ni->oi", cotangent, x, "float32"))
    return contract("no,io->ni", cotangent, kernel, "float32"), transposed.T


_narrowing_product = differentiable(
    lambda x, kernel: (_product(x, kernel), (x, kernel)),
    lambda saved, dx, dkernel: _product(dx, saved[1]) + _product(saved[0], dkernel),
    _narrowing_backward,
    arrays=2,
)


def _bfloat16_forward(a: Array, b: Array, spec: str) -> tuple[Array, tuple[Array, Array]]:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.einsum(spec, a, b, preferred_element_type=jnp.float32), (a, b)


def _bfloat16_tangent(operands: tuple[Array, Array], da: Array, db: Array, spec: str) -> Array:
    a, b = operands
    return _bfloat16_forward(da, b, spec)[0] + _bfloat16_forward(a, db, spec)[0]


def _bfloat16_backward(
    operands: tuple[Array, Array], cotangent: Array, spec: str
) -> tuple[Array, Array]:
    a, b = operands
    a_axes, b_axes, out_axes = spec.replace("->", ",").split(",")
    return (
        _bfloat16_forward(cotangent, b, f"{out_axes},{b_axes}->{a_axes}")[0],
        _bfloat16_forward(a, cotangent, f"{a_axes},{out_axes}->{b_axes}")[0],
    )


# Autodiff would multiply a float32 cotangent by a bfloat16 operand, which runs at float32 speed.
# This rule rounds the cotangent too.
_contract_bfloat16 = differentiable(
    _bfloat16_forward, _bfloat16_tangent, _bfloat16_backward, arrays=2
)
