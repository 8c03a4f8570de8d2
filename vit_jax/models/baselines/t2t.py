"""Tokens-to-Token ViT (Yuan et al., 2021, arXiv 2101.11986).

A deep, narrow ViT whose patch embedding is the T2T module of `t2t_tokens.py`. What is stored but
never trained lies in the collection `batch_stats`.
"""

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.config.preprocessing import PVT_AUTHORS
from vit_jax.errors import UserError
from vit_jax.models import checks
from vit_jax.models.baselines.t2t_tokens import SOFT_SPLITS, TokensToToken
from vit_jax.models.layers import Dense, prepend, to_map
from vit_jax.models.params.depths import known_depths
from vit_jax.models.params.tree import STATISTICS
from vit_jax.models.shapes import Images, Map, Tokens
from vit_jax.models.transformer import BlockOptions, EncoderBlock
from vit_jax.models.vit import Encoder
from vit_jax.ops.positions import Grid, resize_table

_INIT = nn.initializers.normal(0.02)


class TokensToTokenViT(nn.Module):
    """T2T-ViT. The fields that `VisionTransformer` also has mean the same here.

    Attributes:
      token_block: the attention in the T2T module's two blocks, `performer` or `transformer`.
      token_size: the width of those two blocks.
      performer_dropout_rate: their dropout. The `transformer` form has none.
    """

    hidden_size: int
    num_layers: int
    mlp_dim: int
    num_heads: int
    token_block: str = "performer"
    token_size: int = 64
    num_classes: int = 1000
    image_size: tuple[int, int] = (224, 224)
    position_resize: str = "bicubic_aliased"
    gelu: str = "exact"
    norm_eps: float = 1e-5
    dropout_rate: float = 0.0
    attention_dropout_rate: float = 0.0
    performer_dropout_rate: float = 0.1
    drop_path_rate: float = 0.0
    precision: str = "float32"
    remat: bool = False
    scan_layers: bool = False
    in_channels: int = 3

    default_preprocessing: ClassVar = dataclasses.replace(PVT_AUTHORS, crop_fraction=0.9)
    strides: ClassVar = (math.prod(stride for _, stride, _ in SOFT_SPLITS),)

    @nn.compact
    def __call__(self, inputs: Images, *, train: bool) -> Float[Array, "batch classes"]:
        """Returns logits. Training with dropout or stochastic depth needs a `dropout` key."""
        x = self._encode(inputs, train, class_token_only=True)[:, 0]
        if not self.num_classes:
            return x
        return Dense((self.num_classes,), "float32", _INIT, name="head")(x)

    @nn.compact
    def features(self, inputs: Images, *, train: bool) -> list[Map]:
        """Returns a list of one map: the encoder's output for each patch."""
        x = self._encode(inputs, train, class_token_only=False)
        return [to_map(x[:, 1:], self.grid(inputs.shape[1:3]))]

    @nn.nowrap
    def _encode(self, images: Images, train: bool, *, class_token_only: bool) -> Tokens:
        checks.check_images(images, self.in_channels)
        grid, stored = self.grid(images.shape[1:3]), self.grid(self.image_size)
        width, numerics = self.hidden_size, (self.precision, self.gelu, self.norm_eps)
        rate = self.performer_dropout_rate if self.token_block == "performer" else 0.0
        narrow = BlockOptions(*numerics, 0.0, 0.0, _INIT, remat=self.remat)
        t2t = TokensToToken(
            width, self.token_block, self.token_size, rate, narrow, name="embedding"
        )

        x = prepend(self.param("cls", _INIT, (1, 1, width)), t2t(images, train=train))
        table = self.variable(STATISTICS, "positions", sinusoids, 1 + math.prod(stored), width)
        x += resize_table(table.value, stored, grid, self.position_resize)
        options = dataclasses.replace(
            narrow,
            dropout_rate=self.dropout_rate,
            attention_dropout_rate=self.attention_dropout_rate,
            scan_layers=self.scan_layers,
            qkv_bias=False,
        )
        block = functools.partial(EncoderBlock, self.num_heads, self.mlp_dim)
        encoder = Encoder(block, self.num_layers, options, self.drop_path_rate, name="Transformer")
        return encoder(x, grid, train=train, class_token_only=class_token_only)

    def __post_init__(self) -> None:
        checks.check_size(self, "image_size")
        checks.check_counts(self, "hidden_size", "num_layers", "mlp_dim", "in_channels")
        checks.check_counts(self, "token_size", least=2)
        checks.check_blocks(self, [self.hidden_size], [self.num_heads])
        checks.check_choice(self, "token_block", ("performer", "transformer"))
        checks.check_rates(self, "performer_dropout_rate")
        super().__post_init__()

    @nn.nowrap
    def grid(self, size: tuple[int, ...]) -> Grid:
        """Returns the rows and columns of tokens after the last soft split."""
        rows, columns = size
        for window, stride, padding in SOFT_SPLITS:
            rows, columns = ((n + 2 * padding - window) // stride + 1 for n in (rows, columns))
        if rows < 1 or columns < 1:
            raise UserError(f"A {size[0]}x{size[1]} image is too small for T2T-ViT's first window.")
        return rows, columns

    @nn.nowrap
    def position_grids(self, size: tuple[int, int]) -> dict[str, Grid]:
        """Returns the fixed table's name and grid. It is resized just as a learned one would be."""
        return {f"{STATISTICS}/positions": self.grid(size)}

    @nn.nowrap
    def layer_depths(self, names: Collection[str]) -> dict[str, int]:
        """Returns how many layers below the head each named parameter lies."""
        return known_depths(names)

    @property
    def widths(self) -> tuple[int, int]:
        """The widths of the T2T module's blocks and of the encoder."""
        return self.token_size, self.hidden_size

    @property
    def head_inputs(self) -> int:
        """The width of the vector that the classification head reads."""
        return self.hidden_size

    @property
    def head_sizes(self) -> set[int]:
        """The widths of the heads that attend with a softmax."""
        narrow = {self.token_size} if self.token_block == "transformer" else set()
        return {self.hidden_size // self.num_heads, *narrow}


def sinusoids(tokens: int, width: int) -> Float[Array, "1 tokens width"]:
    """Returns the table of Vaswani et al. (2017): sines in even channels, and cosines in odd."""
    channels = np.arange(width)
    angles = np.arange(tokens)[:, None] / 10_000 ** (channels // 2 * 2 / width)
    return jnp.asarray(np.where(channels % 2, np.cos(angles), np.sin(angles))[None], jnp.float32)
