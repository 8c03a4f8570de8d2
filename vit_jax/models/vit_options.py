"""The fields of `VisionTransformer` beyond the paper's architecture.

With the defaults, the model is the one in Google's code. The other values cover regularisation,
speed, and the changes that let it load later papers' weights. Callers may pass the fields by
position, so add new ones at the end.
"""

import dataclasses

import flax.linen as nn

from vit_jax.models.layers import Conv
from vit_jax.models.methods.rotary import Rotary
from vit_jax.models.transformer import Attention, BlockOptions, Layer, Mlp
from vit_jax.ops.positions import Grid


class ViTOptions(nn.Module):
    """A base class of `VisionTransformer`, which holds its optional fields."""

    position_resize: str = "bilinear_corners"  # How `ops.resize` fits the table to other sizes.
    gelu: str = "tanh"  # The form of GELU: "tanh", "exact" or CLIP's "quick".
    norm_eps: float = 1e-6
    dropout_rate: float = 0.0
    attention_dropout_rate: float = 0.0
    drop_path_rate: float = 0.0  # The last block's stochastic depth. It rises from 0 in the first.
    head_bias_init: float = 0.0
    precision: str = "float32"  # Of matmul operands. Parameters and results are always float32.
    remat: bool = False  # Recompute each block for the gradient, to save memory.
    scan_layers: bool = False  # Compile one block and loop over it. The parameters are the same.
    stem_widths: tuple[int, ...] = ()  # Convolutions before the patches. Each halves the map.
    attention_layer: Layer = Attention  # This and the next two accept your own subclasses.
    mlp_layer: Layer = Mlp
    embedding_layer: Layer = Conv
    in_channels: int = 3  # 1 reads grey images.

    # The prefix is the tokens in front of the patches: class, distillation and registers.
    class_token: bool | None = None  # None adds one only if the classifier reads it.
    distillation_token: bool = False  # DeiT's. One head reads it beside the class token.
    registers: int = 0  # The number of further learned tokens.
    prefix_positions: bool = True  # Whether the learned position table has rows for the prefix.
    pool_prefix: bool = False  # Whether pooling includes the prefix.

    # Layers around the blocks.
    patch_norm: bool = False  # Normalise the patch embeddings.
    pre_norm: bool = False  # Normalise the tokens just before the first block.
    final_norm: str = "tokens"  # Normalise all the "tokens", the "pooled" vector, or "none".
    projection_size: int | None = None  # The width of CLIP's linear map before the head.

    # Changes inside each block.
    block: str = "pre_norm"  # Or "post_norm" or "parallel"; see `methods/block_orders.py`.
    norm: str = "layer"  # Or "rms".
    layer_scale: float | None = None  # The initial value of a learned factor on each branch.
    swiglu: bool = False  # Gate the MLP's `mlp_dim` hidden units, in place of the GELU.
    qk_norm: bool = False  # Normalise the queries and keys.
    attention_norm: bool = False  # Normalise before attention's last dense layer.
    mlp_norm: bool = False  # Normalise before the MLP's last dense layer.
    qkv_bias: bool = True
    key_bias: bool = True  # False removes only the keys' bias.
    proj_bias: bool = True  # The biases of the block's other dense layers.

    patch_bias: bool = True  # The patch embedding's bias.
    differential: bool = False  # Make each head the difference of two attention maps.
    rotary_base: float = 100.0  # The periods of rotary positions run from 1 towards this.
    stem_strides: tuple[int, ...] = ()  # Give the stem these strides and BatchNorm, as MobileCLIP.
    resnet_numerics: str = "google"  # Whose epsilons a hybrid's ResNet uses: "google" or "timm".

    # Speed-ups that give the blocks fewer tokens.
    merge_tokens: int = 0  # The number that each block merges into others.
    proportional_attention: bool = True  # Attend to a merged token once for each of its patches.
    patch_drop_rate: float = 0.0  # The share of patches that a classifier drops in training.
    merge_blocks: tuple[int, ...] = ()  # The blocks that merge, counted from 0. Empty means all.

    rotary: str | None = None  # A form from `methods/rotary.py`. It may join a learned table.
    pooling_sizes: tuple[int, int] | None = None  # Attention pooling's own heads and MLP width.
    unit_length: bool = False  # Scale what the head reads to length 1, as CLIP and SigLIP do.

    @property
    def rotary_positions(self) -> Rotary | None:
        """The part that gives attention its rotary positions, if any. DINOv3's is the default."""
        name = self.rotary or ("dinov3" if self.position_embedding == "rotary" else None)
        return Rotary.named(name, self.rotary_base) if name else None

    @nn.nowrap
    def _block_options(self, grid: Grid | None = None) -> BlockOptions:
        """Returns the blocks' settings, most of which are copies of the fields above."""
        shared = _field_names(BlockOptions) & _field_names(ViTOptions) - {"rotary"}
        return BlockOptions(
            **{name: getattr(self, name) for name in shared},
            kernel_init=nn.initializers.xavier_uniform(),
            mlp_bias_init=nn.initializers.normal(1e-6),
            grid=grid,
            rotary=self.rotary_positions,
            depth=0 if self.differential else None,
        )


def _field_names(cls: type) -> set[str]:
    return {field.name for field in dataclasses.fields(cls)}
