"""The Pyramid Vision Transformer (Wang et al., 2021: arXiv 2102.12122; v2: arXiv 2106.13797)."""

import functools
from collections.abc import Collection
from typing import ClassVar

import flax.linen as nn
from jaxtyping import Array, Float

from vit_jax.config.preprocessing import PVT_AUTHORS, Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import checks
from vit_jax.models.layers import (
    HE_NORMAL,
    Conv,
    Dense,
    LayerNorm,
    PositionEmbedding,
    prepend,
    to_map,
    to_tokens,
)
from vit_jax.models.params.depths import known_depths
from vit_jax.models.shapes import Images, Map, Tokens
from vit_jax.models.stack import apply_blocks
from vit_jax.models.transformer import (
    Attention,
    BlockOptions,
    EncoderBlock,
    Layer,
    Mlp,
    drop_path_rates,
)
from vit_jax.ops.activations import gelu
from vit_jax.ops.convolution import depthwise_3x3
from vit_jax.ops.positions import Grid
from vit_jax.ops.resize import resize

STAGE_STRIDES = (4, 2, 2, 2)
POOLED_GRID = (7, 7)
_NORMAL = nn.initializers.normal(0.02)
_CONV_INIT = {
    1: nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"),  # torch's default
    2: HE_NORMAL,
}


class SpatialReduction(nn.Module):
    """SR(x) = Norm(Reshape(x, R) W^S) (Eq. 3). PVTv2's linear form pools to 7x7 instead."""

    grid: Grid
    ratio: int
    linear: bool
    norm_eps: float
    options: BlockOptions
    kernel_init: nn.initializers.Initializer

    @nn.compact
    def __call__(self, tokens: Tokens) -> Float[Array, "batch fewer_tokens width"]:
        x, window = to_map(tokens, self.grid), (self.ratio, self.ratio)
        if self.linear:
            x, window = resize(x, POOLED_GRID, "adaptive_mean"), (1, 1)
        width, precision = x.shape[-1], self.options.precision
        x = Conv(width, window, window, precision, 0, self.kernel_init, name="conv")(x)
        x = LayerNorm(self.norm_eps, name="norm")(to_tokens(x)[0])
        return gelu(x, self.options.gelu) if self.linear else x


class DepthwiseMixing(nn.Module):
    """PVTv2's 3x3 depthwise convolution, whose zero padding stands in for position tables."""

    grid: Grid
    relu_first: bool
    precision: str

    @nn.compact
    def __call__(self, x: Tokens) -> Tokens:
        width = x.shape[-1]
        kernel = self.param("kernel", nn.initializers.normal((2 / 9) ** 0.5), (3, 3, 1, width))
        bias = self.param("bias", nn.initializers.zeros, (width,))
        x = to_map(nn.relu(x) if self.relu_first else x, self.grid)
        return to_tokens(depthwise_3x3(x, kernel, self.precision, bias))[0]


class PyramidVisionTransformer(nn.Module):
    """Four stages, each a patch embedding that shrinks the map and a run of encoder blocks.

    Version 2 overlaps the patches, replaces the position tables by a convolution in the MLP,
    ends each stage with a norm, and classifies the mean token rather than a class token.

    Attributes:
      num_classes: outputs of the head. With 0 there is no head, and the model returns its input.
      sr_ratios: how much each stage shrinks the map that gives its keys and values.
      linear_attention: pool that map to 7x7 instead, as PVTv2-B2-Linear does.
      image_size: the size that version 1's position tables are stored for.
      precision: the type of matmul operands. Parameters and results are always float32.
      remat: recompute each block for the gradient, rather than keep its activations.
      scan_layers: compile one block and loop over it. The parameters are the same either way.
      attention_layer, mlp_layer, embedding_layer: the classes of those parts.
      in_channels: those of the images; 1 is grey.
    """

    version: int
    depths: tuple[int, ...]
    widths: tuple[int, ...] = (64, 128, 320, 512)
    num_heads: tuple[int, ...] = (1, 2, 5, 8)
    mlp_ratios: tuple[float, ...] = (8, 8, 4, 4)
    sr_ratios: tuple[int, ...] = (8, 4, 2, 1)
    linear_attention: bool = False
    num_classes: int = 1000
    image_size: tuple[int, int] = (224, 224)
    position_resize: str = "bilinear_aliased"
    gelu: str = "exact"
    norm_eps: float = 1e-6
    patch_norm_eps: float = 1e-5
    reduction_norm_eps: float = 1e-5
    dropout_rate: float = 0.0
    attention_dropout_rate: float = 0.0
    drop_path_rate: float = 0.0
    precision: str = "float32"
    remat: bool = False
    scan_layers: bool = False
    attention_layer: Layer = Attention
    mlp_layer: Layer = Mlp
    embedding_layer: Layer = Conv
    in_channels: int = 3

    default_preprocessing: ClassVar[Preprocessing] = PVT_AUTHORS
    # Chunks bound the memory of a large batch. Smaller ones would leave the last stage few tokens.
    cpu_chunk_pixels: ClassVar[int] = 4 * 224 * 224

    def __post_init__(self) -> None:
        for field in ("depths", "widths", "num_heads", "mlp_ratios", "sr_ratios"):
            if not isinstance(value := getattr(self, field), tuple) or len(value) != 4:
                raise UserError(f"{field} needs one value for each of PVT's 4 stages, not {value}.")
        checks.check_size(self, "image_size")
        checks.check_counts(self, "widths", "sr_ratios", "in_channels")
        checks.check_counts(self, "depths", least=0)
        if any(round(x * y) < 1 for x, y in zip(self.widths, self.mlp_ratios, strict=True)):
            raise UserError(f"mlp_ratios must leave each MLP a width, and are {self.mlp_ratios}.")
        checks.check_blocks(self, self.widths, self.num_heads)
        if self.version not in (1, 2):
            raise UserError(f"PVT's version is 1 or 2, not {self.version}.")
        if self.version == 1 and (self.linear_attention or self.sr_ratios[-1] != 1):
            raise UserError("PVT v1 can't reduce its last stage, which holds the class token.")
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: Images, *, train: bool) -> Float[Array, "batch classes"]:
        """Returns logits. Training with dropout or stochastic depth needs a `dropout` key."""
        x = self._stages(inputs, train=train, class_token=self.version == 1)[-1]
        if self.version == 1:
            x = LayerNorm(self.norm_eps, name="norm")(x[:, 0, 0])
        else:
            x = x.mean(axis=(1, 2))
        if not self.num_classes:
            return x
        return Dense((self.num_classes,), "float32", _NORMAL, name="head")(x)

    @nn.compact
    def features(self, inputs: Images, *, train: bool) -> list[Map]:
        """Returns the pyramid as the authors' dense backbones compute it: with no class token."""
        return self._stages(inputs, train=train, class_token=False)

    @nn.nowrap
    def _stages(self, x: Images, *, train: bool, class_token: bool) -> list[Map]:
        """Each stage's map. With `class_token`, the last is that token alone, as a 1x1 map."""
        checks.check_images(x, self.in_channels)
        self.grids(x.shape[1:3])
        if class_token and not self.depths[-1]:
            raise UserError(
                "PVT v1's class token needs a block in the last stage, to see the image."
            )
        maps = []
        for stage in range(4):
            classifies = class_token and stage == 3
            x, grid = self._embed(x, stage, classifies)
            x = nn.Dropout(self.dropout_rate)(x, not train)
            blocks = [self._block(stage, n, grid, classifies) for n in range(self.depths[stage])]
            x = apply_blocks(blocks, x, train=train)
            if self.version == 2:
                x = LayerNorm(self.norm_eps, name=f"stage{stage + 1}_norm")(x)
            x = to_map(x, (1, 1) if classifies else grid)
            maps.append(x)
        return maps

    @nn.nowrap
    def _embed(self, x: Map, stage: int, classifies: bool) -> tuple[Tokens, Grid]:
        """Turns the previous map's patches into this stage's tokens."""
        name, width, stride = f"stage{stage + 1}", self.widths[stage], STAGE_STRIDES[stage]
        overlap = stride - 1 if self.version == 2 else 0
        x = self.embedding_layer(
            width,
            (stride + overlap, stride + overlap),
            (stride, stride),
            self.precision,
            padding=overlap,
            kernel_init=_CONV_INIT[self.version],
            name=f"{name}_embedding",
        )(x)
        x, grid = to_tokens(LayerNorm(self.patch_norm_eps, name=f"{name}_embedding_norm")(x))
        if classifies:
            x = prepend(self.param("cls", _NORMAL, (1, 1, width)), x)
        if self.version == 1:
            stored_grid = self.grids(self.image_size)[stage]
            add = PositionEmbedding(stored_grid, self.position_resize, name=f"{name}_positions")
            x = add(x, grid, class_slot=stage == 3)
        return x, grid

    @nn.nowrap
    def _block(self, stage: int, index: int, grid: Grid, classifies: bool) -> EncoderBlock:
        """ViT's block, with spatial-reduction attention and, in version 2, a convolution."""
        options = BlockOptions(
            self.precision,
            self.gelu,
            self.norm_eps,
            self.dropout_rate,
            self.attention_dropout_rate,
            kernel_init=_NORMAL,
            remat=self.remat,
            scan_layers=self.scan_layers,
            grid=grid,
        )
        ratio, linear = self.sr_ratios[stage], self.linear_attention
        reduction = functools.partial(
            SpatialReduction,
            grid,
            ratio,
            linear,
            self.reduction_norm_eps,
            options,
            _CONV_INIT[self.version],
            name="reduction",
        )
        mixing = functools.partial(DepthwiseMixing, grid, linear, self.precision, name="depthwise")
        rates = drop_path_rates(self.drop_path_rate, sum(self.depths))
        return EncoderBlock(
            self.num_heads[stage],
            round(self.widths[stage] * self.mlp_ratios[stage]),
            options,
            drop_path_rate=rates[sum(self.depths[:stage]) + index],
            reduction=reduction if ratio > 1 or linear else None,
            mixing=mixing if self.version == 2 else None,
            class_token_only=classifies and index == self.depths[stage] - 1,
            attention_layer=self.attention_layer,
            mlp_layer=self.mlp_layer,
            name=f"stage{stage + 1}_block{index}",
        )

    @nn.nowrap
    def grids(self, size: tuple[int, ...]) -> list[Grid]:
        """Each stage's grid. Version 1 rounds sizes down and version 2 rounds them up."""
        grids = []
        for stage, (stride, ratio) in enumerate(zip(self.strides, self.sr_ratios, strict=True)):
            rows, columns = (n // stride if self.version == 1 else -(-n // stride) for n in size)
            needed = 1 if self.linear_attention else ratio
            if min(rows, columns) < needed:
                raise UserError(
                    f"A {size[0]}x{size[1]} image is too small for this PVT: stage {stage + 1} "
                    f"needs a map of {needed}x{needed} or more, and gets {rows}x{columns}."
                )
            grids.append((rows, columns))
        return grids

    @nn.nowrap
    def position_grids(self, size: tuple[int, int]) -> dict[str, Grid]:
        """The grid of each learned position table, by parameter name, at an image size."""
        grids = self.grids(size) if self.version == 1 else []
        return {f"stage{n}_positions/pos_embedding": grid for n, grid in enumerate(grids, 1)}

    @nn.nowrap
    def layer_depths(self, names: Collection[str]) -> dict[str, int]:
        """How far below the head each of these parameters lies."""
        return known_depths(names)

    @property
    def unused_fields(self) -> dict[str, str]:
        """Those that the others leave with no effect."""
        reduces = self.linear_attention or max(self.sr_ratios) > 1
        return checks.reasons_for_unused(
            sr_ratios=(self.linear_attention, "linear attention pools to 7x7 instead"),
            reduction_norm_eps=(not reduces, "no stage is reduced"),
            position_resize=(self.version == 2, "PVTv2 has no position tables"),
        )

    @property
    def strides(self) -> tuple[int, ...]:
        """Input rows for each row of the maps that `features` returns."""
        return (4, 8, 16, 32)

    @property
    def head_inputs(self) -> int:
        """The width of what the classification head reads."""
        return self.widths[-1]

    @property
    def head_sizes(self) -> set[int]:
        """The widths of the attention heads."""
        return {width // heads for width, heads in zip(self.widths, self.num_heads, strict=True)}
