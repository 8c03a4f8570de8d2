"""Transformer in Transformer (Han et al., 2021, arXiv 2103.00112).

An image is a run of sentences, which are its patches, and each sentence is a run of words. An inner
Transformer relates the words of one sentence, and an outer one relates the sentences.
"""

from collections.abc import Collection
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import checks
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
from vit_jax.models.transformer import BlockOptions, EncoderBlock, drop_path_rates
from vit_jax.ops.convolution import cut_patches
from vit_jax.ops.positions import Grid

Words = Float[Array, "batch*sentences words inner_width"]

_INIT = nn.initializers.normal(0.02)
_WINDOW = 7
_INNER_MLP_RATIO = 4


class TransformerInTransformer(nn.Module):
    """TNT. The fields that `VisionTransformer` also has describe the outer Transformer.

    Attributes:
      inner_size, inner_heads: the width of a word, and the heads of the inner Transformer.
      word_stride: the pixels from one word to the next.
      classifier: the head reads the class `token`, or the mean of the other sentences (`gap`).
      legacy: timm's first TNT. A word sees past its patch's edge, and words are normalised one by
        one on their way into a sentence.
    """

    hidden_size: int
    num_layers: int
    mlp_dim: int
    num_heads: int
    inner_size: int
    inner_heads: int = 4
    patch_size: tuple[int, int] = (16, 16)
    word_stride: int = 4
    num_classes: int = 1000
    classifier: str = "token"
    qkv_bias: bool = False
    legacy: bool = False
    image_size: tuple[int, int] = (224, 224)
    position_resize: str = "bicubic"
    gelu: str = "exact"
    norm_eps: float = 1e-5
    dropout_rate: float = 0.0
    attention_dropout_rate: float = 0.0
    drop_path_rate: float = 0.0
    precision: str = "float32"
    remat: bool = False
    scan_layers: bool = False
    in_channels: int = 3

    default_preprocessing: ClassVar = Preprocessing(
        squash=False, crop_fraction=0.9, filter="bicubic"
    )

    @nn.compact
    def __call__(self, inputs: Images, *, train: bool) -> Float[Array, "batch classes"]:
        """Returns logits. Training with dropout or stochastic depth needs a `dropout` key."""
        x = self._encode(inputs, train)
        x = x[:, 0] if self.classifier == "token" else x[:, 1:].mean(axis=1)
        if not self.num_classes:
            return x
        return Dense((self.num_classes,), "float32", _INIT, name="head")(x)

    @nn.compact
    def features(self, inputs: Images, *, train: bool) -> list[Map]:
        """Returns a list of one map: the outer Transformer's output for each sentence."""
        return [to_map(self._encode(inputs, train)[:, 1:], self.grid(inputs.shape[1:3]))]

    @nn.nowrap
    def _encode(self, images: Images, train: bool) -> Tokens:
        checks.check_images(images, self.in_channels)
        grid = self.grid(images.shape[1:3])
        options = BlockOptions(
            self.precision,
            self.gelu,
            self.norm_eps,
            self.dropout_rate,
            self.attention_dropout_rate,
            kernel_init=_INIT,
            remat=self.remat,
            scan_layers=self.scan_layers,
            qkv_bias=self.qkv_bias,
        )
        words = WordEmbedding(
            self.inner_size, self.patch_size, self.word_stride, self.legacy, options, name="words"
        )(images, grid)
        x = ToSentences(self.hidden_size, options, name="sentences")(words, len(images))
        x = prepend(self.param("cls", _INIT, (1, 1, self.hidden_size)), x)
        add = PositionEmbedding(self.grid(self.image_size), self.position_resize, name="positions")
        x = nn.Dropout(self.dropout_rate)(add(x, grid, class_slot=True), not train)

        sizes = (self.inner_heads, self.num_heads, self.mlp_dim)
        blocks: Any = [
            Block(*sizes, self.legacy, options, rate, name=f"block{index}")
            for index, rate in enumerate(drop_path_rates(self.drop_path_rate, self.num_layers))
        ]
        _, x = apply_blocks(blocks, (words, x), train=train)  # type: ignore[arg-type]
        return LayerNorm(self.norm_eps, name="norm")(x)

    def __post_init__(self) -> None:
        checks.check_size(self, "patch_size")
        checks.check_size(self, "image_size")
        checks.check_counts(self, "hidden_size", "num_layers", "mlp_dim", "inner_size")
        checks.check_counts(self, "word_stride", "in_channels")
        checks.check_blocks(self, self.widths, [self.inner_heads, self.num_heads])
        checks.check_choice(self, "classifier", ("token", "gap"))
        if self.legacy and any(side % self.word_stride for side in self.patch_size):
            raise UserError(
                f"A legacy TNT's word_stride, {self.word_stride}, must divide its patch_size, "
                f"{self.patch_size}."
            )
        super().__post_init__()

    @nn.nowrap
    def grid(self, size: tuple[int, ...]) -> Grid:
        """Returns the rows and columns of sentences. Any remainder of the image is dropped."""
        rows, columns = size[0] // self.patch_size[0], size[1] // self.patch_size[1]
        if rows < 1 or columns < 1:
            raise UserError(
                f"A {size[0]}x{size[1]} image is smaller than this model's patch_size, "
                f"{self.patch_size}."
            )
        return rows, columns

    @nn.nowrap
    def position_grids(self, size: tuple[int, int]) -> dict[str, Grid]:
        """Returns the name and grid of the sentences' table. The words' table is never resized."""
        return {"positions/pos_embedding": self.grid(size)}

    @nn.nowrap
    def layer_depths(self, names: Collection[str]) -> dict[str, int]:
        """Returns how many layers below the head each named parameter lies."""
        top = self.num_layers
        depths = {f"block{index}": top - index for index in range(top)} | {"norm": 0, "head": 0}
        depths |= dict.fromkeys(("words", "sentences", "cls", "positions"), top + 1)
        layers = {name: name.partition("/")[0] for name in names}
        return {name: depths[layer] for name, layer in layers.items() if layer in depths}

    @property
    def word_grid(self) -> Grid:
        """The rows and columns of words in one sentence."""
        rows, columns = (-(-side // self.word_stride) for side in self.patch_size)
        return rows, columns

    @property
    def widths(self) -> tuple[int, int]:
        """The widths of a word and of a sentence."""
        return self.inner_size, self.hidden_size

    @property
    def strides(self) -> tuple[int, ...]:
        """The number of image rows for each row of the map that `features` returns."""
        return (self.patch_size[0],)

    @property
    def head_inputs(self) -> int:
        """The width of the vector that the classification head reads."""
        return self.hidden_size

    @property
    def head_sizes(self) -> set[int]:
        """The widths of the attention heads."""
        return {self.inner_size // self.inner_heads, self.hidden_size // self.num_heads}


class WordEmbedding(nn.Module):
    """A convolution of each patch, plus a position table that all patches share."""

    width: int
    patch_size: tuple[int, int]
    stride: int
    legacy: bool
    options: BlockOptions

    @nn.compact
    def __call__(self, x: Images, grid: Grid) -> Words:
        stride, precision = (self.stride, self.stride), self.options.precision
        conv = Conv(self.width, (_WINDOW, _WINDOW), stride, precision, _WINDOW // 2, name="conv")
        if self.legacy:
            height, width = (side // self.stride for side in self.patch_size)
            x = _patches_as_images(conv(x), grid, (height, width))
        else:
            x = conv(_patches_as_images(x, grid, self.patch_size))
        words, places = to_tokens(x)
        add = PositionEmbedding(places, "bicubic", name="positions")
        return add(words, places, class_slot=False)


class ToSentences(nn.Module):
    """Joins each sentence's words, and projects them to a sentence's width."""

    width: int
    options: BlockOptions
    bias: bool = True
    legacy: bool = False

    @nn.compact
    def __call__(self, words: Words, batch: int) -> Tokens:
        options, joined = self.options, (batch, -1, words.shape[1] * words.shape[2])
        norm = LayerNorm(options.norm_eps, name="norm_in")
        project = Dense(
            (self.width,), options.precision, _INIT, use_bias=self.bias, name="projection"
        )
        if self.legacy:
            return project(norm(words).reshape(joined))
        return LayerNorm(options.norm_eps, name="norm_out")(project(norm(words.reshape(joined))))


class Block(nn.Module):
    """Runs an inner block on the words, adds them to their sentences, and runs an outer block."""

    inner_heads: int
    num_heads: int
    mlp_dim: int
    legacy: bool
    options: BlockOptions
    drop_path_rate: float | Array = 0.0

    class_token_only: ClassVar[bool] = False  # `apply_blocks` reads this.

    @nn.compact
    def __call__(self, both: tuple[Words, Tokens], *, train: bool) -> tuple[Words, Tokens]:
        (words, x), options, rate = both, self.options, self.drop_path_rate
        inner_mlp = _INNER_MLP_RATIO * words.shape[-1]
        inner = EncoderBlock(self.inner_heads, inner_mlp, options, rate, name="inner")
        join = ToSentences(x.shape[-1], options, self.legacy, self.legacy, name="sentences")
        outer = EncoderBlock(self.num_heads, self.mlp_dim, options, rate, name="outer")

        words = inner(words, train=train)
        x += jnp.pad(join(words, len(x)), ((0, 0), (1, 0), (0, 0)))  # The class token has no words.
        return words, outer(x, train=train)


def _patches_as_images(x: Map, grid: Grid, size: tuple[int, int]) -> Map:
    """Cuts a map into a `grid` of patches of `size`, and puts them all on the batch axis."""
    return cut_patches(x, size)[:, : grid[0], : grid[1]].reshape(-1, *size, x.shape[-1])
