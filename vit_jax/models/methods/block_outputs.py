"""Collects the outputs of chosen blocks of a ViT, which may attend within windows.

Windows are those of LW-DETR (Chen et al., arXiv 2406.03459) and RF-DETR. They add no parameters.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.shapes import Tokens
from vit_jax.models.stack import apply_blocks
from vit_jax.models.transformer import EncoderBlock


@dataclasses.dataclass(frozen=True)
class BlockOutputs:
    """A `run_blocks` for `VisionTransformer.features`, whose map then has each output's channels.

    Attributes:
      chosen: the blocks whose outputs are kept, counted from 0.
      windows: the number of windows along each side. It must divide the grid's rows and columns.
      global_blocks: the blocks that attend across all the windows.
    """

    chosen: tuple[int, ...]
    windows: int = 1
    global_blocks: tuple[int, ...] = ()

    def __call__(
        self, blocks: Sequence[EncoderBlock], x: Tokens, *, train: bool
    ) -> Float[Array, "batch patches chosen width"]:
        """Applies the blocks, and returns the chosen outputs of each patch."""
        assert blocks[0].options.grid
        (batch, tokens, width), side, grid = x.shape, self.windows, blocks[0].options.grid
        rows, columns, prefix = grid[0] // side, grid[1] // side, tokens - math.prod(grid)

        def swap(patches: Array, *sizes: int) -> Array:
            """Reorders patches from row by row to window by window, or back."""
            if side == 1:
                return patches
            return patches.reshape(batch * side, *sizes, -1).swapaxes(1, 2)

        # Each window gets its own copy of the tokens in front of the patches.
        patches = swap(x[:, prefix:], rows, side).reshape(-1, rows * columns, width)
        x = jnp.concatenate([x[:, :prefix].repeat(side**2, axis=0), patches], axis=1)
        outputs = {}
        for index, block in enumerate(blocks):
            sequences = x.reshape(batch, -1, width) if index in self.global_blocks else x
            x = apply_blocks([block], sequences, train=train).reshape(x.shape)
            if index in self.chosen:
                outputs[index] = swap(x[:, prefix:], side, rows).reshape(batch, -1, width)
        return jnp.stack([outputs[index] for index in self.chosen], axis=2)
