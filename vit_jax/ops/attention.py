"""Scaled dot-product attention: softmax(q k^T / sqrt(d)) v (ViT Eq. 6-7, PVT Eq. 4)."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from vit_jax.ops import hardware
from vit_jax.ops.gpu import attention as gpu_attention
from vit_jax.ops.gpu.cudnn import with_all_derivatives
from vit_jax.ops.matmul import contract


class Shape(NamedTuple):
    """The sizes of one call of `attention`."""

    batch: int
    queries: int
    keys: int
    heads: int
    head_size: int

    def __str__(self) -> str:
        return f"{self.queries} queries, {self.keys} keys and heads of {self.head_size}"


# Inside `with fused_attention(False):`, nothing is traced with cuDNN's kernel.
fused_attention = jax.make_user_context(True)
_MAY_FUSE = contextvars.ContextVar[Callable[[Shape], bool]]("may_fuse", default=lambda _: True)


@contextlib.contextmanager
def fusing_only(may_fuse: Callable[[Shape], bool]) -> Iterator[None]:
    """Limits cuDNN's fused kernel, in code traced inside, to the shapes that `may_fuse` accepts."""
    token = _MAY_FUSE.set(may_fuse)
    try:
        yield
    finally:
        _MAY_FUSE.reset(token)


def kernel_name(head_size: int, precision: str, *, drops_weights: bool = False) -> str:
    """Returns "cudnn" where its fused kernel applies, and otherwise "xla".

    `drops_weights` says that there is attention dropout, which that kernel does not offer here.
    """
    fits = precision == "bfloat16" and head_size % 8 == 0 and head_size <= 128
    is_wanted = fused_attention.value and not drops_weights
    return "cudnn" if fits and is_wanted and hardware.is_ampere_or_newer() else "xla"


@hardware.replaceable
def attention(
    query: Float[Array, "batch queries heads d"],
    key: Float[Array, "batch keys heads d"],
    value: Float[Array, "batch keys heads d"],
    precision: str,
    dropout: Callable[[Array], Array] | None = None,
    visible: Bool[Array, "batch keys"] | None = None,
    bias: Float[Array, "batch keys"] | None = None,
) -> Float[Array, "batch queries heads d"]:
    """Returns dropout(softmax(q k^T / sqrt(d) + bias)) v over the `visible` keys, in float32."""
    batch, queries, heads, head_size = query.shape
    shape = Shape(batch, queries, key.shape[1], heads, head_size)
    kernel = kernel_name(head_size, precision, drops_weights=dropout is not None)
    if kernel == "cudnn" and visible is None and bias is None and _MAY_FUSE.get()(shape):
        operands = (x.astype(jnp.bfloat16) for x in (query, key, value))
        fused = functools.partial(padded_attention, implementation="cudnn")
        return with_all_derivatives(fused, _unfused)(*operands).astype(jnp.float32)
    if visible is not None:
        bias = jnp.where(visible, 0.0 if bias is None else bias, -jnp.inf)
    if precision == "bfloat16" and hardware.platform() == "gpu":
        return gpu_attention.attention(query, key, value, dropout, bias)

    # Images and heads share an axis, because XLA on CPU widens bfloat16 if there are two.
    query, key, value = (
        jax.lax.collapse(x.swapaxes(1, 2), 0, 2) for x in (query * head_size**-0.5, key, value)
    )
    logits = contract("nqd,nkd->nqk", query, key, precision)
    if bias is not None:
        logits += bias.repeat(heads, axis=0)[:, None]
    weights = jax.nn.softmax(logits)
    if dropout is not None:
        weights = dropout(weights.reshape(batch, heads, *weights.shape[1:])).reshape(weights.shape)
    attended = contract("nqk,nkd->nqd", weights, value, precision)
    return attended.reshape(batch, heads, *attended.shape[1:]).swapaxes(1, 2)


def _unfused(query: Array, key: Array, value: Array) -> Array:
    return gpu_attention.attention(query, key, value, None, None).astype(query.dtype)


def padded_attention(
    query: Float[Array, "batch queries heads d"],
    key: Float[Array, "batch keys heads d"],
    value: Float[Array, "batch keys heads d"],
    *,
    implementation: Literal["cudnn", "xla"],
) -> Float[Array, "batch queries heads d"]:
    """Calls JAX's attention with even lengths, the only ones that cuDNN's backward pass accepts.

    An added key is masked out. An added query is computed and then dropped. At 64 keys modulo
    128, cuDNN is reported to give NaN gradients on an H100 unless it is told the lengths
    (NVIDIA/cudnn-frontend pull request 628).
    """
    batch, queries, keys = query.shape[0], query.shape[1], key.shape[1]
    query, key, value = (
        jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in (query, key, value)
    )
    lengths = jnp.full(batch, keys, jnp.int32) if keys % 2 or keys % 128 == 64 else None
    attended = jax.nn.dot_product_attention(
        query, key, value, key_value_seq_lengths=lengths, implementation=implementation
    )
    return attended[:, :queries]
