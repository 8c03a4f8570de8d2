"""The masked autoencoder (He et al., 2022, arXiv 2111.06377): a ViT, and a light decoder."""

import dataclasses
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.errors import UserError
from vit_jax.models import checks
from vit_jax.models.fields import fields_of
from vit_jax.models.layers import Dense, parameter
from vit_jax.models.methods.patch_dropout import PatchIndices, keep_patches
from vit_jax.models.params.tree import Params, flatten, nest
from vit_jax.models.shapes import Images, Tokens
from vit_jax.models.stack import apply_blocks
from vit_jax.models.transformer import BlockOptions, EncoderBlock
from vit_jax.models.vit import VisionTransformer
from vit_jax.ops.convolution import cut_patches
from vit_jax.ops.positions import Grid, sincos_table

Patches = Float[Array, "batch patches values"]

DECODER = "decoder"  # The branch of the parameters that the ViT lacks.


class MaskedAutoencoder(VisionTransformer):
    """A ViT with a decoder. `__call__` runs only the ViT, and `reconstruct` runs both.

    Attributes:
      mask_ratio: the share of the patches that is hidden.
      normalised_targets: each patch is predicted with a mean of 0 and a variance of 1.
    """

    decoder_width: int = 512
    decoder_layers: int = 8
    decoder_heads: int = 16
    decoder_mlp_dim: int = 2048
    mask_ratio: float = 0.75
    normalised_targets: bool = True

    @nn.compact
    def reconstruct(
        self, inputs: Images, visible: PatchIndices, hidden: PatchIndices, *, train: bool
    ) -> Any:
        """Predicts the `hidden` patches, in that order. The encoder sees only the others."""
        x, grid = self._embed(inputs, train)
        x = self._encode(x, grid, train, kept=visible)
        return self._decoder(inputs)(x, visible, hidden, train=train)

    @nn.compact
    def __call__(self, inputs: Images, *, train: bool) -> Array:
        if self.is_initializing():  # Run the decoder on one patch, so that it gets parameters.
            one = jnp.zeros((1, 1), int)
            x = jnp.zeros((1, sum(self.prefix_tokens.values()) + 1, self.hidden_size))
            self._decoder(inputs)(x, one, one, train=False)
        return super().__call__(inputs, train=train)

    @nn.nowrap
    def _decoder(self, inputs: Images) -> "Decoder":
        options = BlockOptions(
            self.precision,
            self.gelu,
            self.norm_eps,
            qkv_bias=self.qkv_bias,
            dropout_rate=0.0,
            attention_dropout_rate=0.0,
            kernel_init=nn.initializers.xavier_uniform(),
            remat=self.remat,
            scan_layers=self.scan_layers,
        )
        sizes = self.decoder_width, self.decoder_layers, self.decoder_heads, self.decoder_mlp_dim
        values = math.prod(self.patch_size) * self.in_channels
        return Decoder(*sizes, values, self.grid(inputs.shape[1:3]), options, name=DECODER)

    def __post_init__(self) -> None:
        if self.resnet_layers is not None or self.stem_widths:
            raise UserError(
                "MAE needs plain patches, since a stem's convolutions would show the encoder the "
                "hidden ones; use a ViT with no stem, such as ViT-Mini_4."
            )
        if self.rotary_positions:
            raise UserError("MAE needs positions that are added to the patches, not rotary ones.")
        if self.merge_tokens:
            raise UserError("MAE's decoder needs every visible patch, so it takes no merge_tokens.")
        checks.check_counts(self, "decoder_width", "decoder_layers", "decoder_heads")
        if self.decoder_width % math.lcm(4, self.decoder_heads):
            raise UserError(
                f"The decoder's width ({self.decoder_width}) must be a multiple of 4, and of its "
                f"{self.decoder_heads} heads."
            )
        super().__post_init__()

    @nn.nowrap
    def position_grids(self, size: tuple[int, int]) -> dict[str, Grid]:
        """Returns the grids of the encoder's and the decoder's position tables, by name."""
        return super().position_grids(size) | {f"{DECODER}/pos_embedding": self.grid(size)}

    @nn.nowrap
    def with_fixed_positions(self, params: Params) -> Params:
        """Stops the gradient of the position tables, which the paper does not train."""
        flat, tables = flatten(params), self.position_grids(self.patch_size)
        return nest(flat | {name: jax.lax.stop_gradient(flat[name]) for name in tables})


class Decoder(nn.Module):
    """Predicts pixels from the encoder's tokens, and from a mask token for each hidden patch.

    Attention ignores the tokens' order, so they are never put back on their grid.
    """

    width: int
    num_layers: int
    num_heads: int
    mlp_dim: int
    patch_values: int
    grid: Grid
    options: BlockOptions

    @nn.compact
    def __call__(
        self, x: Tokens, visible: PatchIndices, hidden: PatchIndices, *, train: bool
    ) -> Patches:
        options, num_prefix = self.options, x.shape[1] - visible.shape[1]

        def dense(size: int, name: str) -> Dense:
            return Dense((size,), options.precision, options.kernel_init, name=name)

        def sincos(*_: Any) -> Array:
            return jnp.pad(sincos_table(self.grid, self.width), ((0, 0), (num_prefix, 0), (0, 0)))

        shape = (1, num_prefix + math.prod(self.grid), self.width)
        table = parameter(self, "pos_embedding", sincos, shape)
        token = parameter(self, "mask_token", nn.initializers.normal(0.02), (1, 1, self.width))
        seen = dense(self.width, "embedding")(x) + keep_patches(table, visible, num_prefix)
        x = jnp.concatenate([seen, token + table[0, num_prefix + hidden]], axis=1)
        blocks = [
            EncoderBlock(self.num_heads, self.mlp_dim, options, name=f"block_{index}")
            for index in range(self.num_layers)
        ]
        x = apply_blocks(blocks, x, train=train)[:, seen.shape[1] :]
        return dense(self.patch_values, "pixels")(options.norm_layer("norm")(x))


def autoencoder_of(encoder: Any, **fields: Any) -> MaskedAutoencoder:
    """Adds a decoder to a ViT. `fields` overrides the decoder's defaults.

    Those are the paper's or, for a ViT narrower than ViT-B, half its width and a quarter its depth.
    """
    if type(encoder) is not VisionTransformer:
        raise UserError(
            f"MAE leaves patches out of a VisionTransformer, and this is a "
            f"{type(encoder).__name__}."
        )
    is_small = encoder.hidden_size < 768
    half_width = 32 * math.ceil(encoder.hidden_size / 64)
    width = fields.get("decoder_width") or (half_width if is_small else 512)
    defaults: dict[str, Any] = {
        "decoder_width": width,
        "decoder_layers": math.ceil(encoder.num_layers / 4) if is_small else 8,
        "decoder_heads": max(width // 32, 1),
        "decoder_mlp_dim": 4 * width,
    }
    return MaskedAutoencoder(**fields_of(encoder) | defaults | fields)


def encoder_of(module: MaskedAutoencoder) -> VisionTransformer:
    """Returns an autoencoder's ViT, without the decoder."""
    names = {field.name for field in dataclasses.fields(VisionTransformer)} - {"parent", "name"}
    return VisionTransformer(**{name: getattr(module, name) for name in names})


def patches_of(images: Images, size: tuple[int, int]) -> Patches:
    """Cuts images into flattened patches of `size`, row by row. Any remainder is dropped."""
    return jax.lax.collapse(cut_patches(images, size), 1, 3)


def images_of(patches: Patches, size: tuple[int, int], grid: Grid) -> Images:
    """Puts flattened patches of `size` back together on their `grid`, as images."""
    x = patches.reshape(len(patches), *grid, *size, -1).swapaxes(2, 3)
    return x.reshape(len(patches), grid[0] * size[0], grid[1] * size[1], -1)
