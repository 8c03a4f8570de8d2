"""Token merging (Bolya et al., 2023, arXiv 2210.09461): each block joins its most alike tokens."""

import logging
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vit_jax.models.shapes import Tokens
from vit_jax.ops.matmul import contract

_LOG = logging.getLogger(__name__)

_NOTABLE_SHARE = 0.1


def blocks_at(depths: Sequence[float], num_blocks: int) -> tuple[int, ...]:
    """Those that end at some shares of the depth. Merging in the last would save too little."""
    counts = (min(int(depth * num_blocks + 0.5), num_blocks - 1) for depth in depths)
    return tuple(sorted({max(count - 1, 0) for count in counts}))


def count_for(share: float, patches: int, blocks: int) -> int:
    """The count with which so many blocks come nearest to merging away that share."""

    def merged(count: int) -> float:
        left = patches
        for _ in range(blocks):
            left -= min(count, left // 2)
        return 1 - left / patches

    count = min(range(patches // 2 + 1), key=lambda count: abs(merged(count) - share))
    if count and abs(merged(count) - share) > _NOTABLE_SHARE:
        reached = blocks, merged(count), share
        _LOG.warning("In %d block(s), %.2f of the patches are merged away, and not %g.", *reached)
    return count


class Merging:
    """Follows the tokens of one call through the blocks. The first `prefix` are never merged.

    Each block calls it once, and merges `count` tokens if it is among `blocks` or those are empty.

    Attributes:
      tokens: their number at the start.
      sizes: the number of patches that each token stands for.
      places: where each token began. A merged one has the place of the token that took it in.
    """

    def __init__(
        self,
        x: Tokens,
        count: int,
        prefix: int,
        *,
        is_proportional: bool,
        blocks: Sequence[int] = (),
    ) -> None:
        self._count, self._prefix, self._is_proportional = count, prefix, is_proportional
        self._blocks, self._block = blocks, -1
        self.tokens = x.shape[1]
        self.sizes: Float[Array, "batch tokens"] = jnp.ones_like(x[..., 0], jnp.float32)
        self.places: Int[Array, "batch tokens"] = self.sizes.astype(int) * jnp.arange(x.shape[1])

    def observe(self, keys: Float[Array, "batch tokens heads d"]) -> None:
        """Tokens are compared by their keys."""
        self._signatures = keys.astype(jnp.float32).mean(axis=2)

    def bias(self, tokens: int) -> Float[Array, "batch keys"] | None:
        """For attention to the last so many tokens: each counts once for each of its patches."""
        has_merged = self.sizes.shape[1] < self.tokens
        return jnp.log(self.sizes[:, -tokens:]) if self._is_proportional and has_merged else None

    def mean(self, x: Tokens) -> Float[Array, "batch width"]:
        """Of the last tokens, which are `x`, as if each were there once for each of its patches."""
        sizes = self.sizes[:, -x.shape[1] :, None]
        return (x * sizes).sum(axis=1) / sizes.sum(axis=1)

    def __call__(self, x: Tokens) -> Tokens:
        """Each token at an even place picks one at an odd place, and the best pairs are merged."""
        prefix, count = self._prefix, min(self._count, (x.shape[1] - self._prefix) // 2)
        self._block += 1
        if count < 1 or (self._blocks and self._block not in self._blocks):
            return x
        even, odd = (slice(prefix + (prefix + n) % 2, None, 2) for n in (0, 1))
        squares = jnp.square(self._signatures).sum(axis=-1, keepdims=True)
        unit = self._signatures * jax.lax.rsqrt(squares + 1e-30)
        likeness = contract("bed,bod->beo", unit[:, even], unit[:, odd], "float32")
        evens, odds = likeness.shape[1:]
        leaving = jax.lax.top_k(likeness.max(axis=-1), count)[1]
        last_if_leaving = jnp.arange(evens) + evens * jax.nn.one_hot(leaving, evens).sum(axis=1)
        order = jax.lax.top_k(-last_if_leaving, evens)[1]

        def rows(y: Array, which: Array) -> Array:
            return jnp.take_along_axis(y, which[..., None] if y.ndim == 3 else which, axis=1)

        def reordered(y: Array, odd_ones: Array) -> Array:
            front = [y[:, :prefix]] if prefix else []  # ONNX can't take an empty array.
            staying = [rows(y[:, even], order[:, :-count])] if count < evens else []
            return jnp.concatenate([*front, *staying, odd_ones], axis=1)

        moved = jax.nn.one_hot(rows(likeness.argmax(axis=-1), leaving), odds)
        moved *= rows(self.sizes[:, even], leaving)[..., None]
        sizes = self.sizes[:, odd] + moved.sum(axis=1)
        sums = contract("bco,bcw->bow", moved, rows(x[:, even], leaving), "float32")
        x = reordered(x, (x[:, odd] * self.sizes[:, odd, None] + sums) / sizes[..., None])
        self.sizes = reordered(self.sizes, sizes)
        self.places = reordered(self.places, self.places[:, odd])
        return x
