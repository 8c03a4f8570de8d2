"""Scaled dot-product attention: softmax(q k^T / sqrt(d)) v (ViT Eq. 6-7, PVT Eq. 4)."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from vit_jax.ops import hardware
from vit_jax.ops.matmul import contract


def kernel_name(head_size: int, precision: str, *, drops_weights: bool = False) -> str:
    """Returns "cudnn" where its fused kernel applies, and "xla" elsewhere."""
    fits = precision == "bfloat16" and head_size % 8 == 0 and head_size <= 128
    return "cudnn" if fits and not drops_weights and hardware.is_ampere_or_newer() else "xla"


def attention(
    query: Float[Array, "batch queries heads d"],
    key: Float[Array, "batch keys heads d"],
    value: Float[Array, "batch keys heads d"],
    precision: str,
    dropout: Callable[[Array], Array] | None = None,
    visible: Bool[Array, "batch keys"] | None = None,
) -> Float[Array, "batch queries heads d"]:
    """Attends with a float32 softmax. `dropout`, if given, is applied to the attention weights."""
    batch, _, heads, head_size = query.shape
    kernel = kernel_name(head_size, precision, drops_weights=dropout is not None)
    if kernel == "cudnn" and visible is None:
        operands = (x.astype(jnp.bfloat16) for x in (query, key, value))
        return padded_attention(*operands, implementation="cudnn").astype(jnp.float32)

    # Images and heads share an axis, because XLA on CPU widens bfloat16 if there are two.
    query, key, value = (
        jax.lax.collapse(x.swapaxes(1, 2), 0, 2) for x in (query * head_size**-0.5, key, value)
    )
    logits = contract("nqd,nkd->nqk", query, key, precision)
    if visible is not None:
        logits = jnp.where(visible.repeat(heads, axis=0)[:, None], logits, -jnp.inf)
    weights = jax.nn.softmax(logits)
    if dropout is not None:
        weights = dropout(weights.reshape(batch, heads, *weights.shape[1:])).reshape(weights.shape)
    attended = contract("nqk,nkd->nqd", weights, value, precision)
    return attended.reshape(batch, heads, *attended.shape[1:]).swapaxes(1, 2)


def padded_attention(
    query: Float[Array, "batch queries heads d"],
    key: Float[Array, "batch keys heads d"],
    value: Float[Array, "batch keys heads d"],
    *,
    implementation: Literal["cudnn", "xla"],
) -> Float[Array, "batch queries heads d"]:
    """JAX's attention on even lengths, the only ones that cuDNN's backward pass accepts.

    An added key is masked out. An added query is computed and then dropped.
    """
    batch, queries, keys = query.shape[0], query.shape[1], key.shape[1]
    query, key, value = (
        jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in (query, key, value)
    )
    lengths = jnp.full(batch, keys, jnp.int32) if keys % 2 else None
    attended = jax.nn.dot_product_attention(
        query, key, value, key_value_seq_lengths=lengths, implementation=implementation
    )
    return attended[:, :queries]
