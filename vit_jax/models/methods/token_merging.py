"""Token merging (Bolya et al., 2023, arXiv 2210.09461): blocks join their most similar tokens.

It wraps around ordinary encoder blocks and adds no parameters, so it works on trained weights.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vit_jax.models.layers import identity
from vit_jax.models.methods.differential import DifferentialAttention
from vit_jax.models.shapes import Tokens
from vit_jax.models.transformer import Attention, EncoderBlock, Layer
from vit_jax.ops.matmul import contract


@dataclasses.dataclass(eq=False)
class TokenMerging:
    """Merges tokens during one forward pass, and keeps track of what each token stands for."""

    count: int  # The tokens that each merging block removes, up to half of the patches.
    num_prefix: int  # The tokens in front of the patches, which are never merged.
    proportional_attention: bool  # Whether a key counts once for each patch that it stands for.
    blocks: Sequence[int] = ()  # The indices of the blocks that merge. Empty means all.
    full_patches: int | None = None  # If set, `count` is for this many, and scales with the input.

    def apply_blocks(self, blocks: Sequence[EncoderBlock], x: Tokens, *, train: bool) -> Tokens:
        """Applies blocks whose attention came from `wrap`, and merges after that attention."""
        self.start(x)
        for index, block in enumerate(blocks):
            merges = not self.blocks or index in self.blocks
            x = block(x, train=train, after_attention=self.merge if merges else identity)
        return x

    def wrap(self, attention_layer: Layer) -> Layer:
        """Returns the form of plain or differential attention that reports to this object."""
        is_differential = attention_layer is DifferentialAttention
        wrapped = _MergingDifferentialAttention if is_differential else _MergingAttention
        return functools.partial(wrapped, merging=self)

    def start(self, x: Tokens) -> None:
        """Begins with tokens that each stand for one patch."""
        self.num_tokens = x.shape[1]
        if self.full_patches:
            self.count = round(self.count * (self.num_tokens - self.num_prefix) / self.full_patches)
        # The number of patches in each token, and the index at which each token began.
        self.sizes: Float[Array, "batch tokens"] = jnp.ones_like(x[..., 0], jnp.float32)
        self.places: Int[Array, "batch tokens"] = self.sizes.astype(int) * jnp.arange(x.shape[1])

    def record_keys(self, keys: Float[Array, "batch tokens heads d"]) -> None:
        """Keeps each token's mean key, by which the next merge measures similarity."""
        self._keys = keys.astype(jnp.float32).mean(axis=2)

    def attention_bias(self, num_keys: int) -> Float[Array, "batch keys"] | None:
        """Returns log(size) of the last `num_keys` tokens, or None if no bias is needed."""
        if self.proportional_attention and self.sizes.shape[1] < self.num_tokens:
            return jnp.log(self.sizes[:, -num_keys:])
        return None

    def mean(self, x: Tokens) -> Float[Array, "batch width"]:
        """Averages `x`, the last tokens of the sequence, weighting each by its size."""
        sizes = self.sizes[:, -x.shape[1] :, None]
        return (x * sizes).sum(axis=1) / sizes.sum(axis=1)

    def merge(self, x: Tokens) -> Tokens:
        """Merges `count` tokens at even indices into their most similar tokens at odd indices.

        This is the paper's bipartite soft matching. A merged token is the mean of its patches.
        """
        prefix = self.num_prefix
        count = min(self.count, (x.shape[1] - prefix) // 2)
        if count < 1:
            return x
        even, odd = (slice(prefix + (prefix + parity) % 2, None, 2) for parity in (0, 1))
        squares = jnp.square(self._keys).sum(axis=-1, keepdims=True)
        unit_keys = self._keys * jax.lax.rsqrt(squares + 1e-30)
        similarity = contract("bed,bod->beo", unit_keys[:, even], unit_keys[:, odd], "float32")
        num_even, num_odd = similarity.shape[1:]
        _, leaving = jax.lax.top_k(similarity.max(axis=-1), count)
        rank = jnp.arange(num_even) + num_even * jax.nn.one_hot(leaving, num_even).sum(axis=1)
        _, staying_first = jax.lax.top_k(-rank, num_even)

        def join(values: Array, odd_values: Array) -> Array:
            """Concatenates the prefix, the even tokens that stay, and the new odd tokens."""
            parts = [values[:, :prefix]] if prefix else []  # ONNX can't take an empty array.
            if count < num_even:
                parts.append(_take(values[:, even], staying_first[:, :-count]))
            return jnp.concatenate([*parts, odd_values], axis=1)

        # The number of patches that each leaving token brings to each odd token.
        moved = jax.nn.one_hot(_take(similarity.argmax(axis=-1), leaving), num_odd)
        moved *= _take(self.sizes[:, even], leaving)[..., None]
        sizes = self.sizes[:, odd] + moved.sum(axis=1)
        sums = contract("bco,bcw->bow", moved, _take(x[:, even], leaving), "float32")
        x = join(x, (x[:, odd] * self.sizes[:, odd, None] + sums) / sizes[..., None])
        self.sizes = join(self.sizes, sizes)
        self.places = join(self.places, self.places[:, odd])
        return x


class _MergingAttention(Attention):
    """Attention that reports its keys to `merging`, and allows for the tokens merged so far."""

    merging: TokenMerging

    def prepare_qk(self, query: Array, key: Array) -> tuple[Array, Array]:
        self.merging.record_keys(key)
        return super().prepare_qk(query, key)

    @nn.nowrap
    def rotate(self, x: Array, *_: Any, **__: Any) -> Array:
        return super().rotate(x, self.merging.num_tokens, self.merging.places)

    @nn.nowrap
    def attend(self, query: Array, key: Array, value: Array, **kwargs: Any) -> Array:
        bias = self.merging.attention_bias(key.shape[1])
        return super().attend(query, key, value, bias=bias, **kwargs)


class _MergingDifferentialAttention(_MergingAttention, DifferentialAttention):
    """Differential attention, with the same additions."""


def supports_merging(vit: Any) -> bool:
    """Returns whether a ViT has the built-in attention, and a head that pools its tokens."""
    return vit.attention_layer is Attention and "unpooled" not in vit.classifier


def _take(values: Array, indices: Int[Array, "batch some"]) -> Array:
    """Returns each image's tokens, or its numbers for those tokens, at `indices`."""
    return jnp.take_along_axis(values, indices[..., None] if values.ndim == 3 else indices, axis=1)
