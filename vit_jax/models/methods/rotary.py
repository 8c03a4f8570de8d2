"""Rotary positions (Su et al., arXiv 2104.09864), in the forms that published ViTs have.

Pairs of channels of each query and key turn by angles that follow their patch's place, so that
attention sees how far apart two patches are. A ViT's field `rotary` names one of these forms:

  dinov3       Rows and columns run from -1 to 1 at any size (arXiv 2508.10104).
  eva          Half of the pairs follow the row's number, and half the column's (arXiv 2303.11331).
  axial        The same, with the column first (Heo et al., arXiv 2403.13298).
  perception   As `axial`, but counted from 1 (Perception Encoder, arXiv 2504.13181).
  mixed        Each pair of each head follows both, at learned frequencies (Heo et al.).

An ending such as `eva:16` stretches the numbers to those of a 16x16 grid, at any image size.
"""

import dataclasses
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from vit_jax.errors import UserError
from vit_jax.models.layers import parameter
from vit_jax.ops.positions import Grid

FREQUENCIES = "rotary_frequencies"  # The parameter that `mixed` adds to each attention layer.
_NAME = re.compile(r"(dinov3|mixed)|(eva|axial|perception)(?::([1-9][0-9]*))?")


@dataclasses.dataclass(frozen=True)
class Rotary:
    """One form of rotary positions. The periods run from 1 towards `base`."""

    kind: str
    base: float
    reference_side: int | None = None

    @classmethod
    def named(cls, name: str, base: float) -> "Rotary":
        """Returns the form that a name such as `eva:16` stands for."""
        if not (found := _NAME.fullmatch(name)):
            raise UserError(
                "rotary must be dinov3, mixed, eva, axial or perception, and the last three may "
                f"end in a grid's side, as in eva:16. It is {name!r}."
            )
        return cls(found[1] or found[2], base, int(found[3]) if found[3] else None)

    def turn(
        self,
        layer: nn.Module,
        x: Float[Array, "batch first heads d"],
        grid: Grid,
        num_tokens: int,
        places: Int[Array, "batch remaining"] | None = None,
    ) -> Float[Array, "batch first heads d"]:
        """Turns the queries or the keys of an attention `layer`, which holds any parameters.

        The whole sequence has `num_tokens` tokens and ends with the `grid`; those in front do not
        turn. `x` has its first tokens or, if some were merged away, the first of those at `places`.
        """
        angles = self._angles(layer, grid, *x.shape[2:])
        numbers = np if isinstance(angles, np.ndarray) else jnp  # NumPy's angles are in float64.
        angles = numbers.pad(angles, ((num_tokens - len(angles), 0), (0, 0), (0, 0)))
        tables = (jnp.asarray(f(angles), jnp.float32) for f in (numbers.cos, numbers.sin))
        count = x.shape[1]
        cos, sin = (y[:count] if places is None else y[places[:, :count]] for y in tables)
        if self.kind == "dinov3":  # Channel i is paired with i + d/2.
            a, b = jnp.split(x, 2, axis=-1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
        a, b = x[..., ::2], x[..., 1::2]  # Each channel is paired with its neighbour.
        return jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1).reshape(x.shape)

    def _angles(
        self, layer: nn.Module, grid: Grid, heads: int, head_size: int
    ) -> Array | np.ndarray:
        """Returns an angle for each patch, each head or all heads alike, and each pair."""
        points: np.ndarray = np.indices(grid).reshape(2, -1).T  # Each patch's row and column.
        if self.kind == "mixed":
            learned = parameter(layer, FREQUENCIES, self._random_waves, (2, heads, head_size // 2))
            rows, columns = points.T[..., None, None].astype(np.float32)
            return columns * learned[0] + rows * learned[1]
        if self.kind == "dinov3":
            points = 2 * np.pi * (2 * (points + 0.5) / grid - 1)
        else:
            points = points + 1 if self.kind == "perception" else points
            points = points * self.reference_side / grid if self.reference_side else points
            points = points if self.kind == "eva" else points[:, ::-1]
        return (points[..., None] * self._frequencies(head_size // 4)).reshape(len(points), 1, -1)

    def _frequencies(self, count: int) -> np.ndarray:
        return self.base ** -np.linspace(0, 1, count, endpoint=False)

    def _random_waves(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Starts `mixed` as `axial`, with each head's two axes turned by a random angle."""
        _, heads, pairs = shape
        directions = jax.random.uniform(key, (heads, 1), maxval=2 * np.pi)
        directions += np.repeat([0, np.pi / 2], pairs // 2)
        lengths = np.tile(self._frequencies(pairs // 2), 2)
        return lengths * jnp.stack([jnp.cos(directions), jnp.sin(directions)])
