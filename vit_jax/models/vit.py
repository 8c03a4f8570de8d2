"""The Vision Transformer (Dosovitskiy et al., 2021, arXiv 2010.11929)."""

from collections.abc import Collection

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.errors import UserError
from vit_jax.models import checks, hybrid
from vit_jax.models.depths import known_depths
from vit_jax.models.layers import (
    Conv,
    Dense,
    LayerNorm,
    PositionEmbedding,
    prepend,
    to_map,
    to_tokens,
)
from vit_jax.models.shapes import Images, Map, Tokens
from vit_jax.models.stack import apply_blocks
from vit_jax.models.stem import ConvStem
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
      classifier: the head reads the class `token` or the mean of the patches (`gap`). `unpooled`
        and `token_unpooled` apply it to every token, without and with a class token.
      position_embedding: `learned`, `sincos2d` or `none`.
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

    @nn.compact
    def __call__(self, inputs: Images, *, train: bool) -> Float[Array, "batch classes"]:
        """Returns logits. Training with dropout or stochastic depth needs a `dropout` key."""
        x = self._embed(inputs)  # Eq. 1
        x = self._encode(x, inputs, train, class_token_only=self.classifier == "token")  # Eq. 2-4
        return self._classify(x)

    @nn.nowrap
    def _embed(self, x: Images) -> Tokens:
        """[x_class; x_p^1 E; ...; x_p^N E]. A hybrid cuts its patches from a ResNet's map."""
        checks.check_images(x, self.in_channels)
        self.grid(x.shape[1:3])
        if self.resnet_layers is not None:
            x = hybrid.resnet(x, self.resnet_layers, self.resnet_width_factor, self.precision)
        elif self.stem_widths:
            x = ConvStem(self.stem_widths, self.gelu, self.norm_eps, self.precision, name="stem")(x)
        patch, width = self.patch_size, self.hidden_size
        x = self.embedding_layer(width, patch, patch, self.precision, name="embedding")(x)
        x, _ = to_tokens(x)
        if self.classifier in ("token", "token_unpooled"):
            x = prepend(self.param("cls", nn.initializers.zeros, (1, 1, width)), x)
        return x

    @nn.nowrap
    def _encode(self, x: Tokens, images: Images, train: bool, *, class_token_only: bool) -> Tokens:
        """The `Encoder` below."""
        grid = self.grid(images.shape[1:3])
        options = BlockOptions(
            self.precision,
            self.gelu,
            self.norm_eps,
            self.dropout_rate,
            self.attention_dropout_rate,
            kernel_init=nn.initializers.xavier_uniform(),
            mlp_bias_init=nn.initializers.normal(1e-6),
            remat=self.remat,
            scan_layers=self.scan_layers,
            grid=grid,
        )
        return Encoder(
            self.num_layers,
            self.num_heads,
            self.mlp_dim,
            options,
            self.drop_path_rate,
            self.position_embedding,
            self.grid(self.image_size) if self.image_size else grid,
            self.position_resize,
            self.attention_layer,
            self.mlp_layer,
            name="Transformer",
        )(x, grid, train=train, class_token_only=class_token_only)

    @nn.nowrap
    def _classify(self, x: Tokens) -> Float[Array, "batch classes"]:
        """The head, on y = LN(z_L^0) or on the mean token."""
        if self.classifier == "token":
            x = x[:, 0]
        elif self.classifier == "gap":
            x = x.mean(axis=1)
        if self.representation_size:
            x = jnp.tanh(Dense((self.representation_size,), self.precision, name="pre_logits")(x))
        if not self.num_classes:
            return x
        zeros, bias = nn.initializers.zeros, nn.initializers.constant(self.head_bias_init)
        return Dense((self.num_classes,), "float32", zeros, bias, name="head")(x)

    @nn.compact
    def features(self, inputs: Images, *, train: bool) -> list[Map]:
        """Returns one map: the patches' tokens after the closing norm."""
        rows, columns = self.grid(inputs.shape[1:3])
        x = self._encode(self._embed(inputs), inputs, train, class_token_only=False)
        return [to_map(x[:, -rows * columns :], (rows, columns))]

    def __post_init__(self) -> None:
        checks.check_size(self, "patch_size")
        checks.check_size(self, "image_size")
        checks.check_counts(self, "hidden_size", "mlp_dim", "stem_widths", "in_channels")
        checks.check_counts(self, "num_layers", least=0)
        checks.check_blocks(self, [self.hidden_size], [self.num_heads])
        checks.check_choice(self, "classifier", ("token", "gap", "unpooled", "token_unpooled"))
        checks.check_choice(self, "position_embedding", ("learned", "sincos2d", "none"))
        if self.position_embedding == "sincos2d" and self.hidden_size % 4:
            raise UserError(f"sincos2d needs a width that 4 divides, not {self.hidden_size}.")
        if self.resnet_layers is not None and self.resnet_width_factor % 0.5:
            raise UserError("A hybrid's width factor must be a multiple of 0.5, for its GroupNorm.")
        if self.resnet_layers is not None and self.stem_widths:
            raise UserError("A hybrid's ResNet is its stem, so it takes no stem_widths.")
        super().__post_init__()

    @nn.nowrap
    def grid(self, size: tuple[int, ...]) -> Grid:
        """The ResNet rounds sizes up, and the stem and the patch embedding round them down."""
        up, down = hybrid.resnet_stride(self.resnet_layers), 2 ** len(self.stem_widths)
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
    def layer_depths(self, names: Collection[str]) -> dict[str, int]:
        """How far below the head each of these parameters lies."""
        return known_depths(names)

    @property
    def idle_fields(self) -> dict[str, str]:
        """Those that the others leave with no effect."""
        return checks.idle(
            resnet_width_factor=(self.resnet_layers is None, "the model is not a hybrid"),
            position_resize=(self.position_embedding != "learned", "no table is learned"),
            drop_path_rate=(self.num_layers < 2, "it rises from 0 in the first block"),
        )

    @property
    def strides(self) -> tuple[int, ...]:
        """Input rows for each row of the maps that `features` returns."""
        stem = hybrid.resnet_stride(self.resnet_layers) * 2 ** len(self.stem_widths)
        return (stem * self.patch_size[0],)

    @property
    def head_inputs(self) -> int:
        """The width of what the classification head reads."""
        return self.representation_size or self.hidden_size

    @property
    def head_sizes(self) -> set[int]:
        """The widths of the attention heads."""
        return {self.hidden_size // self.num_heads}


class Encoder(nn.Module):
    """Adds the positions, then applies the blocks and the closing norm."""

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

    @nn.compact
    def __call__(self, x: Tokens, grid: Grid, *, train: bool, class_token_only: bool) -> Tokens:
        class_slot = x.shape[1] > grid[0] * grid[1]
        if self.position_embedding == "learned":  # Eq. 1: + E_pos
            add = PositionEmbedding(self.stored_grid, self.position_resize, name="posembed_input")
            x = add(x, grid, class_slot=class_slot)
        elif self.position_embedding == "sincos2d":
            x += jnp.pad(sincos_table(grid, x.shape[-1]), ((0, 0), (int(class_slot), 0), (0, 0)))
        x = nn.Dropout(self.options.dropout_rate)(x, not train)

        blocks = [
            EncoderBlock(
                self.num_heads,
                self.mlp_dim,
                self.options,
                drop_path_rate=rate,
                class_token_only=class_token_only and index == self.num_layers - 1,
                attention_layer=self.attention_layer,
                mlp_layer=self.mlp_layer,
                name=f"encoderblock_{index}",
            )
            for index, rate in enumerate(drop_path_rates(self.drop_path_rate, self.num_layers))
        ]
        x = apply_blocks(blocks, x, train=train)  # Eq. 2 and 3
        return LayerNorm(self.options.norm_eps, name="encoder_norm")(x)  # Eq. 4
