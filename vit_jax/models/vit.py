"""The Vision Transformer (Dosovitskiy et al., 2021, arXiv 2010.11929)."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.errors import UserError
from vit_jax.models import checks, hybrid, vit_checks
from vit_jax.models.differential import DifferentialAttention
from vit_jax.models.layers import Conv, Dense, PositionEmbedding, prepend, to_map, to_tokens
from vit_jax.models.methods.patch_dropout import random_patches, some_patches
from vit_jax.models.methods.token_merging import Merging, blocks_at, count_for
from vit_jax.models.params.depths import known_depths
from vit_jax.models.pooling import AttentionPooling
from vit_jax.models.shapes import Images, Map, Tokens
from vit_jax.models.stack import apply_blocks
from vit_jax.models.stem import ConvStem, StridedStem
from vit_jax.models.transformer import (
    Attention,
    BlockOptions,
    EncoderBlock,
    Layer,
    Mlp,
    drop_path_rates,
)
from vit_jax.ops.positions import Grid, sincos_table


class VisionTransformer(nn.Module):
    """ViT, or a hybrid of a ResNet and ViT. The defaults are those of Google's code.

    Attributes:
      num_classes: outputs of the head. With 0 there is no head, and the model returns its input.
      classifier: the head reads the class `token`, the mean of the patches (`gap`) or their pooling
        by attention (`map`). `unpooled` and `token_unpooled` apply it to every token, without and
        with a class token. `token_gap` reads the token and the mean side by side, as in DINOv2.
      position_embedding: `learned`, `sincos2d`, `rotary` or `none`.
      representation_size: width of the tanh layer before the head, `pre_logits`, if there is one.
      resnet_layers: units in each stage of a hybrid's ResNet; `()` is its stem alone.
      image_size: the size that the learned table is stored for. None takes it from the input.
      position_resize: the rule of `ops.resize` that fits the table to other sizes.
      precision: the type of matmul operands. Parameters and results are always float32.
      remat: recompute each block for the gradient, rather than keep its activations.
      scan_layers: compile one block and loop over it. The parameters are the same either way.
      stem_widths: the convolutions, if any, in front of the patches. Each halves the map.
      attention_layer, mlp_layer, embedding_layer: the classes of those parts.
      in_channels: those of the images; 1 is grey.

    Later papers' changes, which are all off by default:
      class_token: whether there is one. With None, there is if the classifier reads it.
      distillation_token: DeiT's. Its two heads are one layer, on the two tokens side by side.
      registers: more learned tokens. With those two, they are the prefix to the patches.
      prefix_positions, pool_prefix: whether the learned table, and the pooling, cover the prefix.
      patch_norm, pre_norm: a norm on the patches' tokens; one just before the blocks.
      final_norm: on all the `tokens`, on the `pooled` one, or `none`.
      projection_size: the width of CLIP's linear map before the head, if there is one.
      block: `pre_norm`; `post_norm`, at each branch's end; or `parallel` branches with one norm.
      norm: `layer` or `rms`.
      layer_scale: the first value of a learned factor on each branch, if there is one.
      swiglu: gate the MLP's `mlp_dim` hidden units, in place of the GELU.
      qk_norm, attention_norm, mlp_norm: norms on queries and keys; before each branch's last layer.
      qkv_bias, key_bias, proj_bias, patch_bias: whether those layers have biases. The keys' needs
        the first two, and `proj` is the other dense layers of a block.
      differential: each head is the difference of two attention maps.
      rotary_base: the rotary periods run from 1 towards it.
      stem_strides: if given, the stem has these strides and BatchNorm, and no pooling.
      resnet_numerics: the epsilons of a hybrid's ResNet: `google` or `timm`.
      merge_tokens: how many each block merges into others, for speed.
      merge_blocks: if any are given, counted from 0, only these do.
      proportional_attention: a merged token is attended to once for each of its patches.
      patch_drop_rate: the share of each image's patches that a classifier never sees in training.
    """

    patch_size: tuple[int, int]
    hidden_size: int
    num_layers: int
    mlp_dim: int
    num_heads: int
    num_classes: int = 1000
    classifier: str = "token"
    position_embedding: str = "learned"
    representation_size: int | None = None
    resnet_layers: tuple[int, ...] | None = None
    resnet_width_factor: float = 1.0
    image_size: tuple[int, int] | None = None
    position_resize: str = "bilinear_corners"
    gelu: str = "tanh"
    norm_eps: float = 1e-6
    dropout_rate: float = 0.0
    attention_dropout_rate: float = 0.0
    drop_path_rate: float = 0.0
    head_bias_init: float = 0.0
    precision: str = "float32"
    remat: bool = False
    scan_layers: bool = False
    stem_widths: tuple[int, ...] = ()
    attention_layer: Layer = Attention
    mlp_layer: Layer = Mlp
    embedding_layer: Layer = Conv
    in_channels: int = 3
    class_token: bool | None = None
    distillation_token: bool = False
    registers: int = 0
    prefix_positions: bool = True
    pool_prefix: bool = False
    patch_norm: bool = False
    pre_norm: bool = False
    final_norm: str = "tokens"
    projection_size: int | None = None
    block: str = "pre_norm"
    norm: str = "layer"
    layer_scale: float | None = None
    swiglu: bool = False
    qk_norm: bool = False
    attention_norm: bool = False
    mlp_norm: bool = False
    qkv_bias: bool = True
    key_bias: bool = True
    proj_bias: bool = True
    patch_bias: bool = True
    differential: bool = False
    rotary_base: float = 100.0
    stem_strides: tuple[int, ...] = ()
    resnet_numerics: str = "google"
    merge_tokens: int = 0
    proportional_attention: bool = True
    patch_drop_rate: float = 0.0
    merge_blocks: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, inputs: Images, *, train: bool) -> Float[Array, "batch classes"]:
        """Returns logits. Training with dropout or stochastic depth needs a `dropout` key."""
        reads_one = self.classifier == "token" and not self.distillation_token
        x = self._embed(inputs, train)  # Eq. 1
        fewer = self._fewer(x, train)
        x = self._encode(x, inputs, train, class_token_only=reads_one, **fewer)  # Eq. 2-4
        return self._classify(self._pool(x, fewer.get("merging")))

    @nn.nowrap
    def _embed(self, x: Images, train: bool = False) -> Tokens:
        """[x_class; x_p^1 E; ...; x_p^N E]. A hybrid cuts its patches from a ResNet's map."""
        checks.check_images(x, self.in_channels)
        self.grid(x.shape[1:3])
        patch, width, precision = self.patch_size, self.hidden_size, self.precision
        if (layers := self.resnet_layers) is not None:
            x = hybrid.resnet(x, layers, self.resnet_width_factor, precision, self.resnet_numerics)
        elif self.stem_strides:
            x = StridedStem(self.stem_widths, self.stem_strides, precision, name="stem")(x, train)
        elif self.stem_widths:
            x = ConvStem(self.stem_widths, self.gelu, self.norm_eps, precision, name="stem")(x)
        bias = {} if self.patch_bias else {"use_bias": False}
        x = self.embedding_layer(width, patch, patch, precision, name="embedding", **bias)(x)
        x, _ = to_tokens(x)
        if self.patch_norm:
            x = self._options().norm_layer("embedding_norm")(x)
        for name, count in reversed(self.prefix_tokens.items()):
            # Equal registers with no positions would stay equal.
            init = nn.initializers.normal(0.02) if name == "registers" else nn.initializers.zeros
            x = prepend(self.param(name, init, (1, count, width)), x)
        return x

    @nn.nowrap
    def _encode(
        self,
        x: Tokens,
        images: Images,
        train: bool,
        *,
        class_token_only: bool,
        **fewer: Any,
    ) -> Tokens:
        """The `Encoder` below."""
        grid = self.grid(images.shape[1:3])
        return Encoder(
            self.num_layers,
            self.num_heads,
            self.mlp_dim,
            self._options(grid),
            self.drop_path_rate,
            self.position_embedding,
            self.grid(self.image_size) if self.image_size else grid,
            self.position_resize,
            DifferentialAttention if self.differential else self.attention_layer,
            self.mlp_layer,
            self.prefix_positions,
            self.pre_norm,
            self.final_norm == "tokens",
            name="Transformer",
        )(x, grid, train=train, class_token_only=class_token_only, **fewer)

    @nn.nowrap
    def _pool(self, x: Tokens, merging: Merging | None = None) -> Float[Array, "batch width"]:
        """y = LN(z_L^0), or what takes its place."""
        pooled = x if self.pool_prefix else x[:, sum(self.prefix_tokens.values()) :]
        mean = merging.mean if merging else lambda y: y.mean(axis=1)
        if self.distillation_token:  # With no head, timm gives their mean.
            x = x[:, :2].reshape(-1, 2 * x.shape[2]) if self.num_classes else x[:, :2].mean(axis=1)
        elif self.classifier == "token":
            x = x[:, 0]
        elif self.classifier == "gap":
            x = mean(pooled)
        elif self.classifier == "token_gap":
            x = jnp.concatenate([x[:, 0], mean(pooled)], axis=-1)
        elif self.classifier == "map":
            pool = AttentionPooling(self.num_heads, self.mlp_dim, self._options(), name="pooling")
            x = pool(pooled, merging)
        return self._options().norm_layer("pooled_norm")(x) if self.final_norm == "pooled" else x

    @nn.nowrap
    def _classify(self, x: Float[Array, "batch width"]) -> Float[Array, "batch classes"]:
        """The head, and any layers in front of it."""
        if self.projection_size:
            x = Dense((self.projection_size,), self.precision, use_bias=False, name="projection")(x)
        if self.representation_size:
            x = jnp.tanh(Dense((self.representation_size,), self.precision, name="pre_logits")(x))
        if not self.num_classes:
            return x
        zeros, bias = nn.initializers.zeros, nn.initializers.constant(self.head_bias_init)
        return Dense((self.num_classes,), "float32", zeros, bias, name="head")(x)

    @nn.compact
    def features(self, inputs: Images, *, train: bool) -> list[Map]:
        """Returns one map: the patches' tokens, after the closing norm if that is on the tokens."""
        if self.merge_tokens:
            raise UserError("Merged tokens lie on no grid, so a map needs merge_tokens=0.")
        rows, columns = self.grid(inputs.shape[1:3])
        x = self._encode(self._embed(inputs, train), inputs, train, class_token_only=False)
        return [to_map(x[:, -rows * columns :], (rows, columns))]

    @nn.compact
    def token_logits(self, inputs: Images, *, train: bool) -> Float[Array, "2 batch classes"]:
        """Those of DeiT's class token and of its distillation token. The model gives their mean."""
        x = self._embed(inputs, train)
        x = self._encode(x, inputs, train, class_token_only=False, **self._fewer(x, train))
        return self._classify(2 * jnp.eye(2).repeat(self.hidden_size, 1)[:, None] * self._pool(x))

    def __post_init__(self) -> None:
        vit_checks.check(self)
        super().__post_init__()

    @nn.nowrap
    def _fewer(self, x: Tokens, train: bool) -> dict[str, Any]:
        """The patches that are `kept`, and their `merging`, if the blocks get less than all."""
        prefix, fewer = sum(self.prefix_tokens.values()), dict[str, Any]()
        if train and self.patch_drop_rate:
            key = self.make_rng("dropout")
            fewer["kept"] = random_patches(key, len(x), x.shape[1] - prefix, self.patch_drop_rate)
            x = x[:, : prefix + fewer["kept"].shape[1]]
        if self.merge_tokens:
            count, weighs = self.merge_tokens, self.proportional_attention
            if train and self.image_size:  # A step with fewer patches merges the same share.
                count = round(count * (x.shape[1] - prefix) / math.prod(self.grid(self.image_size)))
            fewer["merging"] = Merging(
                x, count, prefix, is_proportional=weighs, blocks=self.merge_blocks
            )
        return fewer

    @nn.nowrap
    def _options(self, grid: Grid | None = None) -> BlockOptions:
        """Most are the fields of the same names."""
        names = {x.name for x in dataclasses.fields(BlockOptions)} & _FIELDS - {"rotary_base"}
        return BlockOptions(
            **{name: getattr(self, name) for name in names},
            kernel_init=nn.initializers.xavier_uniform(),
            mlp_bias_init=nn.initializers.normal(1e-6),
            grid=grid,
            rotary_base=self.rotary_base if self.position_embedding == "rotary" else None,
            depth=0 if self.differential else None,
        )

    @nn.nowrap
    def grid(self, size: tuple[int, ...]) -> Grid:
        """The ResNet rounds sizes up, and the stem and the patch embedding round them down."""
        up, down = hybrid.resnet_stride(self.resnet_layers), self._stem_stride
        rows, columns = (-(-size[axis] // up) // down // self.patch_size[axis] for axis in (0, 1))
        if rows < 1 or columns < 1:
            raise UserError(
                f"A {size[0]}x{size[1]} image is smaller than one of this model's patches, "
                f"which are {self.strides[0]} pixels high."
            )
        return rows, columns

    @nn.nowrap
    def position_grids(self, size: tuple[int, int]) -> dict[str, Grid]:
        """The grid of each learned position table, by parameter name, at an image size."""
        name = "Transformer/posembed_input/pos_embedding"
        return {name: self.grid(size)} if self.position_embedding == "learned" else {}

    @nn.nowrap
    def merging_fields(
        self, share: float, size: tuple[int, int], depths: Sequence[float] = ()
    ) -> dict[str, Any]:
        """Those that merge away a share of the patches, at some depths or in `merge_blocks`."""
        blocks = blocks_at(depths, self.num_layers) or self.merge_blocks
        count = count_for(share, math.prod(self.grid(size)), len(blocks) or self.num_layers)
        fields = {"merge_tokens": count, "merge_blocks": blocks}
        return fields if count and vit_checks.can_merge(self) else {}

    @nn.nowrap
    def layer_depths(self, names: Collection[str]) -> dict[str, int]:
        """How far below the head each of these parameters lies."""
        return known_depths(names)

    @property
    def idle_fields(self) -> dict[str, str]:
        """Those that the others leave with no effect."""
        return vit_checks.idle_fields(self)

    @property
    def fine_tuning_lr(self) -> float | None:
        """At the usual rate DINOv2, which has LayerScale, loses much of what it knows."""
        return None if self.layer_scale is None else 1e-5

    @property
    def prefix_tokens(self) -> dict[str, int]:
        """The tokens in front of the patches, in order: each parameter's name, and their number."""
        has_class = self.class_token or self.classifier.startswith("token")
        counts = {"cls": has_class, "dist": self.distillation_token, "registers": self.registers}
        return {name: int(count) for name, count in counts.items() if count}

    @property
    def _stem_stride(self) -> int:
        return math.prod(self.stem_strides or [2] * len(self.stem_widths))

    @property
    def strides(self) -> tuple[int, ...]:
        """Input rows for each row of the maps that `features` returns."""
        return (hybrid.resnet_stride(self.resnet_layers) * self._stem_stride * self.patch_size[0],)

    @property
    def head_inputs(self) -> int:
        """The width of what the classification head reads."""
        vectors = 2 if self.distillation_token or self.classifier == "token_gap" else 1
        return self.representation_size or self.projection_size or vectors * self.hidden_size

    @property
    def head_sizes(self) -> set[int]:
        """The widths of the attention heads."""
        return {self.hidden_size // self.num_heads}


_FIELDS = {field.name for field in dataclasses.fields(VisionTransformer)}


class Encoder(nn.Module):
    """Adds the positions, and applies the blocks and the closing norm to all `kept` patches."""

    num_layers: int
    num_heads: int
    mlp_dim: int
    options: BlockOptions
    drop_path_rate: float
    position_embedding: str
    stored_grid: Grid
    position_resize: str
    attention_layer: Layer = Attention
    mlp_layer: Layer = Mlp
    prefix_positions: bool = True
    pre_norm: bool = False
    closing_norm: bool = True

    @nn.compact
    def __call__(
        self,
        x: Tokens,
        grid: Grid,
        *,
        train: bool,
        class_token_only: bool,
        kept: Array | None = None,
        merging: Merging | None = None,
    ) -> Tokens:
        options, prefix = self.options, x.shape[1] - grid[0] * grid[1]
        if self.position_embedding == "learned":  # Eq. 1: + E_pos
            add = PositionEmbedding(self.stored_grid, self.position_resize, name="posembed_input")
            x = add(x, grid, class_slot=prefix if self.prefix_positions else 0)
        elif self.position_embedding == "sincos2d":
            x += jnp.pad(sincos_table(grid, x.shape[-1]), ((0, 0), (prefix, 0), (0, 0)))
        if kept is not None:
            x = some_patches(x, kept, prefix)
        x = nn.Dropout(options.dropout_rate)(x, not train)
        if self.pre_norm:
            x = options.norm_layer("pre_norm")(x)

        blocks = [
            EncoderBlock(
                self.num_heads,
                self.mlp_dim,
                options if options.depth is None else dataclasses.replace(options, depth=index),
                drop_path_rate=rate,
                class_token_only=class_token_only and index == self.num_layers - 1,
                attention_layer=self.attention_layer,
                mlp_layer=self.mlp_layer,
                name=f"encoderblock_{index}",
            )
            for index, rate in enumerate(drop_path_rates(self.drop_path_rate, self.num_layers))
        ]
        x = apply_blocks(blocks, x, train=train, merging=merging)  # Eq. 2 and 3
        return options.norm_layer("encoder_norm")(x) if self.closing_norm else x  # Eq. 4
