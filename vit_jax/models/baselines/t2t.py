"""Tokens-to-Token ViT (Yuan et al., 2021, arXiv 2101.11986).

A deep, narrow ViT whose patch embedding is the T2T module of `t2t_tokens.py`. What is stored but
never trained lies in the collection `batch_stats`.
"""

import dataclasses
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
from vit_jax.models.transformer import BlockOptions
from vit_jax.models.vit import Encoder
from vit_jax.ops.positions import Grid, resize_table

_INIT = nn.initializers.normal(0.02)


class TokensToTokenViT(nn.Module):
    """T2T-ViT. The fields that ViT also has mean the same.

    Attributes:
      token_block: the attention of the two narrow blocks, `performer` or `transformer`.
      token_size: their width.
      performer_dropout_rate: the only dropout in them, which the transformer form lacks.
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
        return (
            Dense((self.num_classes,), "float32", _INIT, name="head")(x) if self.num_classes else x
        )

    @nn.compact
    def features(self, inputs: Images, *, train: bool) -> list[Map]:
        """Returns one map: the tokens after the closing norm."""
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
        sizes = (self.num_layers, self.num_heads, self.mlp_dim)
        positions = ("none", stored, self.position_resize)  # They are added already.
        encoder = Encoder(*sizes, options, self.drop_path_rate, *positions, name="Transformer")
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
        """That of the tokens after the last soft split."""
        rows, columns = size
        for window, stride, padding in SOFT_SPLITS:
            rows, columns = ((n + 2 * padding - window) // stride + 1 for n in (rows, columns))
        if rows < 1 or columns < 1:
            raise UserError(f"A {size[0]}x{size[1]} image is too small for T2T-ViT's first window.")
        return rows, columns

    @nn.nowrap
    def position_grids(self, size: tuple[int, int]) -> dict[str, Grid]:
        """The table is resized like a learned one, since a model is trained on its values."""
        return {f"{STATISTICS}/positions": self.grid(size)}

    @nn.nowrap
    def layer_depths(self, names: Collection[str]) -> dict[str, int]:
        """As in ViT, all that comes before the first block is one layer."""
        return known_depths(names)

    @property
    def idle_fields(self) -> dict[str, str]:
        """Those that the others leave with no effect."""
        return checks.idle(
            performer_dropout_rate=(self.token_block != "performer", "there is no performer"),
            drop_path_rate=(self.num_layers < 2, "it rises from 0 in the first block"),
        )

    @property
    def widths(self) -> tuple[int, int]:
        """Those of the narrow blocks and of the body."""
        return self.token_size, self.hidden_size

    @property
    def head_inputs(self) -> int:
        """The width of what the classification head reads."""
        return self.hidden_size

    @property
    def head_sizes(self) -> set[int]:
        """The widths of the heads that attend with a softmax."""
        narrow = {self.token_size} if self.token_block == "transformer" else set()
        return {self.hidden_size // self.num_heads, *narrow}


def sinusoids(tokens: int, width: int) -> Float[Array, "1 tokens width"]:
    """The Transformer's table (Vaswani et al., 2017): sines in even channels, cosines in odd."""
    channels = np.arange(width)
    angles = np.arange(tokens)[:, None] / 10_000 ** (channels // 2 * 2 / width)
    return jnp.asarray(np.where(channels % 2, np.cos(angles), np.sin(angles))[None], jnp.float32)
