"""Anchor boxes as mmdetection makes them, centred on the top left corners of a map's cells."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from vit_jax.ops import hardware

_RATIOS = np.array([0.5, 1.0, 2.0], np.float32)  # Height over width.
_PADDING_STEP = 32


class Anchors(NamedTuple):
    """The anchors of each level of a pyramid, ordered by row, column, aspect ratio and scale."""

    levels: list[Float[Array, "anchors 4"]]

    @classmethod
    def on(
        cls, maps: Sequence[Array], strides: Sequence[int], scales: Sequence[float]
    ) -> "Anchors":
        """Builds the anchors for some maps. A scale is a square anchor's side, in strides."""
        levels, roots = [], np.sqrt(_RATIOS)[:, None]
        for x, stride in zip(maps, strides, strict=True):
            widths, heights = (
                stride * r * np.array(scales, np.float32) for r in (1 / roots, roots)
            )
            shapes = np.stack([-widths, -heights, widths, heights], axis=-1).reshape(-1, 4) / 2
            centres = jnp.tile(jnp.indices(x.shape[1:3])[::-1].reshape(2, -1).T * stride, 2)
            levels.append((centres[:, None] + shapes).reshape(-1, 4))
        return cls(hardware.materialise(levels))  # XLA would fold them slowly into constants.

    @property
    def boxes(self) -> Float[Array, "anchors 4"]:
        """The anchors of all the levels, in one array."""
        return jnp.concatenate(self.levels)

    def on_image(self, size: Int[Array, " 2"]) -> Bool[Array, " anchors"]:
        """Returns which anchors are centred on an image of `size`, padded to a multiple of 32."""
        centres = jnp.round((self.boxes[:, :2] + self.boxes[:, 2:]) / 2)
        return (centres < -(-size[::-1] // _PADDING_STEP) * _PADDING_STEP).all(axis=1)
