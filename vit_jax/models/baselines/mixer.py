"""MLP-Mixer (Tolstikhin et al., 2021, arXiv 2105.01601).

Parameters have the names of Google's published checkpoints.
"""

import re
from collections.abc import Collection

import flax.linen as nn
from jaxtyping import Array, Float

from vit_jax.errors import UserError
from vit_jax.models import checks
from vit_jax.models.layers import Conv, Dense, DropPath, LayerNorm, to_map, to_tokens
from vit_jax.models.shapes import Images, Map, Tokens
from vit_jax.models.transformer import BlockOptions, Mlp, drop_path_rates

_NORM_EPS = 1e-6


class MixerBlock(nn.Module):
    """The paper's Eq. 1: one MLP mixes the patches, and then another mixes the channels."""

    tokens_mlp_dim: int
    mlp_dim: int
    options: BlockOptions
    drop_path_rate: float

    @nn.compact
    def __call__(self, x: Tokens, train: bool) -> Tokens:
        options, drop_path = self.options, DropPath(self.drop_path_rate)
        y = options.norm_layer("LayerNorm_0")(x).swapaxes(1, 2)
        y = Mlp(self.tokens_mlp_dim, options, name="token_mixing")(y, train=train)
        x = x + drop_path(y.swapaxes(1, 2), train=train)
        y = options.norm_layer("LayerNorm_1")(x)
        y = Mlp(self.mlp_dim, options, name="channel_mixing")(y, train=train)
        return x + drop_path(y, train=train)


class MlpMixer(nn.Module):
    """Patches, mixing blocks, and a head on the mean patch. It takes images of one size only.

    Attributes:
      mlp_dim: the hidden width of the MLP that mixes the channels.
      tokens_mlp_dim: that of the MLP that mixes the patches.
      num_classes: outputs of the head. With 0 there is no head, and the model returns its input.
      gelu: "tanh" as in Google's code, or "exact" as in timm.
      precision: the type of matmul operands. Parameters and results are always float32.
      remat: recompute each block for the gradient, rather than keep its activations.
    """

    patch_size: tuple[int, int]
    hidden_size: int
    num_layers: int
    mlp_dim: int
    tokens_mlp_dim: int
    num_classes: int = 1000
    image_size: tuple[int, int] = (224, 224)
    gelu: str = "tanh"
    drop_path_rate: float = 0.0
    precision: str = "float32"
    remat: bool = False
    in_channels: int = 3

    @nn.compact
    def __call__(self, inputs: Images, *, train: bool) -> Float[Array, "batch classes"]:
        """Returns logits. Training with stochastic depth needs a `dropout` key."""
        x = self._encode(inputs, train).mean(axis=(1, 2))
        if not self.num_classes:
            return x
        return Dense((self.num_classes,), "float32", nn.initializers.zeros, name="head")(x)

    @nn.compact
    def features(self, inputs: Images, *, train: bool) -> list[Map]:
        """Returns a list of one map, with the last block's output for each patch."""
        return [self._encode(inputs, train)]

    @nn.nowrap
    def _encode(self, x: Images, train: bool) -> Map:
        checks.check_images(x, self.in_channels)
        if x.shape[1:3] != self.image_size:
            raise UserError(
                f"A Mixer has weights for each patch, so this one takes only images of "
                f"{self.image_size}, and not {x.shape[1:3]}."
            )
        patch, init = self.patch_size, nn.initializers.lecun_normal()
        x, grid = to_tokens(Conv(self.hidden_size, patch, patch, self.precision, name="stem")(x))
        options = BlockOptions(self.precision, self.gelu, _NORM_EPS, 0.0, 0.0, init)
        block = nn.remat(MixerBlock, static_argnums=2) if self.remat else MixerBlock
        for index, rate in enumerate(drop_path_rates(self.drop_path_rate, self.num_layers)):
            sizes = self.tokens_mlp_dim, self.mlp_dim
            x = block(*sizes, options, rate, name=f"MixerBlock_{index}")(x, train)
        return to_map(LayerNorm(_NORM_EPS, name="pre_head_layer_norm")(x), grid)

    def __post_init__(self) -> None:
        checks.check_size(self, "patch_size")
        checks.check_size(self, "image_size")
        checks.check_counts(self, "hidden_size", "num_layers", "mlp_dim", "tokens_mlp_dim")
        checks.check_choice(self, "gelu", ("tanh", "exact"))
        checks.check_choice(self, "precision", ("float32", "bfloat16"))
        checks.check_rates(self, "drop_path_rate")
        super().__post_init__()

    @nn.nowrap
    def layer_depths(self, names: Collection[str]) -> dict[str, int]:
        """Returns how many layers below the head each named parameter lies."""

        def depth(name: str) -> int:
            if block := re.match(r"MixerBlock_(\d+)/", name):
                return self.num_layers - int(block[1])
            return self.num_layers + 1 if name.startswith("stem/") else 0

        return {name: depth(name) for name in names}

    @property
    def strides(self) -> tuple[int, ...]:
        """The number of image rows for each row of the map that `features` returns."""
        return (self.patch_size[0],)

    @property
    def head_inputs(self) -> int:
        """The width of the vector that the classification head reads."""
        return self.hidden_size
