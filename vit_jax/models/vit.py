"""The Vision Transformer (Dosovitskiy et al., 2021, arXiv 2010.11929).

The paper's fields come first. Every other field is in `vit_options.py`, and its default leaves the
paper's model unchanged. The encoder block, Eq. 2 and 3, is in `transformer.py`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.errors import UserError
from vit_jax.models import checks, hybrid
from vit_jax.models.layers import Dense, PositionEmbedding, prepend, to_tokens
from vit_jax.models.methods.block_orders import BLOCKS
from vit_jax.models.methods.differential import DifferentialAttention
from vit_jax.models.methods.patch_dropout import PatchIndices, keep_patches, random_patches
from vit_jax.models.methods.token_merging import TokenMerging
from vit_jax.models.params.depths import known_depths
from vit_jax.models.pooling import AttentionPooling
from vit_jax.models.shapes import Images, Map, Tokens
from vit_jax.models.stack import apply_blocks
from vit_jax.models.stem import ConvStem, StridedStem
from vit_jax.models.transformer import Attention, BlockOptions, EncoderBlock, drop_path_rates
from vit_jax.models.vit_checks import check_vit
from vit_jax.models.vit_options import ViTOptions
from vit_jax.ops.positions import Grid, sincos_table


class PaperFields(nn.Module):
    """The first twelve arguments of `VisionTransformer`, which describe the paper's models."""

    patch_size: tuple[int, int]  # P, as a height and a width.
    hidden_size: int  # D
    num_layers: int  # L
    mlp_dim: int
    num_heads: int
    num_classes: int = 1000  # With 0 there is no head, and the model returns the head's input.
    classifier: str = "token"  # What the head reads; see `_pool`.
    position_embedding: str = "learned"  # Or "sincos2d", "rotary" or "none".
    representation_size: int | None = None  # The width of a tanh layer before the head, if any.
    resnet_layers: tuple[int, ...] | None = None  # A hybrid's units per stage. () is only a stem.
    resnet_width_factor: float = 1.0
    image_size: tuple[int, int] | None = None  # What the position table fits. None: the input.


class VisionTransformer(ViTOptions, PaperFields):
    """ViT, or a hybrid of a ResNet and ViT. It takes `PaperFields`, and then `ViTOptions`.

    Example:
      vit_b16 = VisionTransformer((16, 16), 768, 12, 3072, 12, num_classes=10)
      variables = vit_b16.init(jax.random.key(0), images, train=False)
      logits = vit_b16.apply(variables, images, train=False)
    """

    @nn.compact
    def __call__(self, inputs: Images, *, train: bool) -> Float[Array, "batch classes"]:
        """Returns logits. Training with dropout or stochastic depth needs a `dropout` key."""
        x, grid = self._embed(inputs, train)  # Eq. 1
        kept, merging = self._speedups(x, train)  # By default, both are None.
        class_token_only = self.classifier == "token" and not self.distillation_token
        x = self._encode(x, grid, train, kept, merging, class_token_only)  # Eq. 2 and 3
        x = self._pool(x, merging)  # Eq. 4
        return self._classify(x)

    @nn.nowrap
    def _embed(self, x: Images, train: bool) -> tuple[Tokens, Grid]:
        """Returns [x_class; x_p^1 E; ...; x_p^N E], and the patches' grid."""
        checks.check_images(x, self.in_channels)
        grid, patch, width = self.grid(x.shape[1:3]), self.patch_size, self.hidden_size
        x = self._stem(x, train)
        bias = {} if self.patch_bias else {"use_bias": False}  # A subclass may lack that field.
        x = self.embedding_layer(width, patch, patch, self.precision, name="embedding", **bias)(x)
        x, _ = to_tokens(x)
        if self.patch_norm:
            x = self._block_options().norm_layer("embedding_norm")(x)
        for name, count in reversed(self.prefix_tokens.items()):
            # Registers may have no positions, so if they started equal they would stay equal.
            init = nn.initializers.normal(0.02) if name == "registers" else nn.initializers.zeros
            x = prepend(self.param(name, init, (1, count, width)), x)
        return x, grid

    @nn.nowrap
    def _encode(
        self,
        x: Tokens,
        grid: Grid,
        train: bool,
        kept: PatchIndices | None = None,
        merging: TokenMerging | None = None,
        class_token_only: bool = False,
        run_blocks: Callable[..., Tokens] = apply_blocks,
    ) -> Tokens:
        """Builds the `Encoder` below from the parts that the fields choose, and applies it."""
        attention = DifferentialAttention if self.differential else self.attention_layer
        block = functools.partial(
            BLOCKS[self.block],
            self.num_heads,
            self.mlp_dim,
            attention_layer=merging.wrap(attention) if merging else attention,
            mlp_layer=self.mlp_layer,
        )
        encoder = Encoder(
            block,
            self.num_layers,
            self._block_options(grid),
            self.drop_path_rate,
            position_embedding=self.position_embedding,
            stored_grid=self.grid(self.image_size) if self.image_size else grid,
            position_resize=self.position_resize,
            prefix_positions=self.prefix_positions,
            pre_norm=self.pre_norm,
            final_norm=self.final_norm == "tokens",
            run_blocks=merging.apply_blocks if merging else run_blocks,
            name="Transformer",
        )
        return encoder(x, grid, train=train, kept=kept, class_token_only=class_token_only)

    @nn.nowrap
    def _pool(self, x: Tokens, merging: TokenMerging | None = None) -> Float[Array, "batch width"]:
        """Returns what the head reads. In the paper that is y, the class token's final state.

        The classifiers "unpooled" and "token_unpooled" return every token instead.
        """
        options = self._block_options()
        patches = x if self.pool_prefix else x[:, sum(self.prefix_tokens.values()) :]
        mean = merging.mean if merging else functools.partial(jnp.mean, axis=1)
        if self.classifier == "token" and not self.distillation_token:
            x = x[:, 0]
        elif self.classifier == "token":  # DeiT's two tokens. With no head, timm gives their mean.
            x = x[:, :2].reshape(-1, 2 * x.shape[2]) if self.num_classes else x[:, :2].mean(axis=1)
        elif self.classifier == "gap":  # Global average pooling.
            x = mean(patches)
        elif self.classifier == "token_gap":  # Both, as in DINOv2.
            x = jnp.concatenate([x[:, 0], mean(patches)], axis=-1)
        elif self.classifier == "map":  # Multi-head attention pooling, as in SigLIP.
            attention = merging.wrap(Attention) if merging else Attention
            heads, mlp_dim = self.pooling_sizes or (self.num_heads, self.mlp_dim)
            x = AttentionPooling(heads, mlp_dim, options, attention, name="pooling")(patches)
        return options.norm_layer("pooled_norm")(x) if self.final_norm == "pooled" else x

    @nn.nowrap
    def _classify(self, x: Float[Array, "batch width"]) -> Float[Array, "batch classes"]:
        """Applies the head, whose kernel starts at zero, and any layers in front of it."""
        if self.projection_size:
            x = Dense((self.projection_size,), self.precision, use_bias=False, name="projection")(x)
        if self.representation_size:
            x = jnp.tanh(Dense((self.representation_size,), self.precision, name="pre_logits")(x))
        if self.unit_length:
            x = x / jnp.sqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-24)
        if not self.num_classes:
            return x
        zeros, bias = nn.initializers.zeros, nn.initializers.constant(self.head_bias_init)
        return Dense((self.num_classes,), "float32", zeros, bias, name="head")(x)

    @nn.nowrap
    def _stem(self, x: Images, train: bool) -> Map:
        """Returns the map to cut into patches: the image itself, or a convolutional net's map."""
        layers, precision = self.resnet_layers, self.precision
        if layers is not None:
            return hybrid.resnet(
                x, layers, self.resnet_width_factor, precision, self.resnet_numerics
            )
        if self.stem_strides:
            x = StridedStem(self.stem_widths, self.stem_strides, precision, name="stem")(x, train)
        elif self.stem_widths:
            x = ConvStem(self.stem_widths, self.gelu, self.norm_eps, precision, name="stem")(x)
        return x

    @nn.nowrap
    def _speedups(self, x: Tokens, train: bool) -> tuple[PatchIndices | None, TokenMerging | None]:
        """Returns the patches that patch dropout keeps, and a token merger; None for either off."""
        num_prefix, kept, merging = sum(self.prefix_tokens.values()), None, None
        if train and self.patch_drop_rate:
            key = self.make_rng("dropout")
            kept = random_patches(key, len(x), x.shape[1] - num_prefix, self.patch_drop_rate)
        if self.merge_tokens:
            # Patch dropout and small training images leave fewer patches than `image_size` has.
            # The count then shrinks in proportion.
            full_size = self.image_size if train else None
            merging = TokenMerging(
                count=self.merge_tokens,  # For each block that merges.
                num_prefix=num_prefix,
                proportional_attention=self.proportional_attention,
                blocks=self.merge_blocks,
                full_patches=math.prod(self.grid(full_size)) if full_size else None,
            )
        return kept, merging

    # The rest of the class serves dense heads, distillation and loading; see `backbone.py`.

    @nn.compact
    def features(
        self, inputs: Images, *, train: bool, run_blocks: Callable[..., Tokens] = apply_blocks
    ) -> list[Map]:
        """Returns a list of one map: the encoder's output for each patch, on the patches' grid.

        `methods/block_outputs.py` has a `run_blocks` that gives several blocks' outputs instead.
        """
        if self.merge_tokens:
            raise UserError("Merged tokens lie on no grid, so a map needs merge_tokens=0.")
        x, grid = self._embed(inputs, train)
        x = self._encode(x, grid, train, run_blocks=run_blocks)
        return [x[:, -math.prod(grid) :].reshape(len(x), *grid, -1)]

    @nn.compact
    def token_logits(self, inputs: Images, *, train: bool) -> Float[Array, "2 batch classes"]:
        """Returns the logits of DeiT's two tokens, whose mean is what `__call__` returns."""
        x, grid = self._embed(inputs, train)
        x = self._encode(x, grid, train, *self._speedups(x, train))
        # One dense layer reads both tokens, so zero each in turn, and double the other.
        masks = 2 * jnp.eye(2).repeat(self.hidden_size, 1)[:, None]
        return self._classify(masks * self._pool(x))

    def __post_init__(self) -> None:
        check_vit(self)
        super().__post_init__()

    @nn.nowrap
    def grid(self, size: tuple[int, ...]) -> Grid:
        """Returns the rows and columns of patches for an image of this height and width."""
        # A hybrid's ResNet rounds sizes up. A stem and the patch embedding round them down.
        rows, columns = (
            math.ceil(side / hybrid.resnet_stride(self.resnet_layers)) // self._stem_stride // patch
            for side, patch in zip(size, self.patch_size, strict=True)
        )
        if rows < 1 or columns < 1:
            raise UserError(
                f"A {size[0]}x{size[1]} image is smaller than one of this model's patches, "
                f"which are {self.strides[0]} pixels high."
            )
        return rows, columns

    @nn.nowrap
    def position_grids(self, size: tuple[int, int]) -> dict[str, Grid]:
        """Returns the learned position table's name, and its grid for images of this size."""
        name = "Transformer/posembed_input/pos_embedding"
        return {name: self.grid(size)} if self.position_embedding == "learned" else {}

    @nn.nowrap
    def layer_depths(self, names: Collection[str]) -> dict[str, int]:
        """Returns how many layers below the head each named parameter lies."""
        return known_depths(names)

    @property
    def prefix_tokens(self) -> dict[str, int]:
        """The tokens in front of the patches, in order: each parameter's name and token count."""
        has_class = self.class_token or self.classifier.startswith("token")
        counts = {"cls": has_class, "dist": self.distillation_token, "registers": self.registers}
        return {name: int(count) for name, count in counts.items() if count}

    @property
    def _stem_stride(self) -> int:
        return math.prod(self.stem_strides or [2] * len(self.stem_widths))

    @property
    def strides(self) -> tuple[int, ...]:
        """The number of image rows for each row of the map that `features` returns."""
        return (hybrid.resnet_stride(self.resnet_layers) * self._stem_stride * self.patch_size[0],)

    @property
    def head_inputs(self) -> int:
        """The width of the vector that the classification head reads."""
        vectors = 2 if self.distillation_token or self.classifier == "token_gap" else 1
        return self.representation_size or self.projection_size or vectors * self.hidden_size

    @property
    def head_sizes(self) -> set[int]:
        """The widths of the attention heads."""
        return {self.hidden_size // self.num_heads}


class Encoder(nn.Module):
    """Adds the position embeddings, and applies the blocks and the final norm."""

    block: Callable[..., EncoderBlock]  # Builds a block, given `options`.
    num_layers: int
    options: BlockOptions
    drop_path_rate: float
    position_embedding: str = "none"
    stored_grid: Grid = (1, 1)  # The grid that a learned table is stored for.
    position_resize: str = "bilinear_corners"
    prefix_positions: bool = True
    pre_norm: bool = False
    final_norm: bool = True
    run_blocks: Callable[..., Tokens] = apply_blocks  # Applies a list of blocks in turn.

    @nn.compact
    def __call__(
        self,
        x: Tokens,
        grid: Grid,
        *,
        train: bool,
        kept: PatchIndices | None = None,
        class_token_only: bool = False,
    ) -> Tokens:
        """Encodes the `kept` patches, or all. `class_token_only` returns just the first token."""
        options, num_prefix = self.options, x.shape[1] - math.prod(grid)
        if self.position_embedding == "learned":  # Eq. 1: + E_pos
            add = PositionEmbedding(self.stored_grid, self.position_resize, name="posembed_input")
            x = add(x, grid, class_slot=num_prefix if self.prefix_positions else 0)
        elif self.position_embedding == "sincos2d":
            x += jnp.pad(sincos_table(grid, x.shape[-1]), ((0, 0), (num_prefix, 0), (0, 0)))
        if kept is not None:
            x = keep_patches(x, kept, num_prefix)
        x = nn.Dropout(options.dropout_rate)(x, deterministic=not train)
        if self.pre_norm:
            x = options.norm_layer("pre_norm")(x)

        blocks = [
            self.block(
                options if options.depth is None else dataclasses.replace(options, depth=index),
                drop_path_rate=rate,
                class_token_only=class_token_only and index == self.num_layers - 1,
                name=f"encoderblock_{index}",
            )
            for index, rate in enumerate(drop_path_rates(self.drop_path_rate, self.num_layers))
        ]
        x = self.run_blocks(blocks, x, train=train)  # Eq. 2 and 3
        return options.norm_layer("encoder_norm")(x) if self.final_norm else x  # Eq. 4: LN
