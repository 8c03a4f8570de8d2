"""ResNet (He et al., arXiv 1512.03385) and ResNeXt (Xie et al., arXiv 1611.05431).

They are PVT's baselines, in torchvision's form: a bottleneck's stride is in its 3x3 convolution.
"""

import functools
from collections.abc import Collection
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.config.preprocessing import PVT_AUTHORS, Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import checks
from vit_jax.models.layers import BatchNorm, Dense, DropPath, PaddedConv
from vit_jax.models.params.depths import known_depths
from vit_jax.models.shapes import Images, Map
from vit_jax.models.transformer import drop_path_rates
from vit_jax.ops.activations import relu
from vit_jax.ops.positions import Grid


class ResidualBlock(nn.Module):
    """ReLU(x + F(x)). `layers` has (outputs, window, stride, groups) for F's convolutions."""

    layers: tuple[tuple[int, int, int, int], ...]
    drop_path_rate: float
    frozen_statistics: bool
    precision: str

    @nn.compact
    def __call__(self, x: Map, train: bool) -> Map:
        conv = functools.partial(PaddedConv, precision=self.precision, bias_init=None)
        norm = functools.partial(BatchNorm, train and not self.frozen_statistics)
        y = x
        for number, (outputs, window, stride, groups) in enumerate(self.layers, 1):
            layer = conv(outputs, window, stride=stride, groups=groups, name=f"conv{number}")
            if number < len(self.layers):
                y = relu(norm(name=f"norm{number}").after_conv(layer, y, train=train))
            else:  # The last scale starts at zero, so that a new block is the identity.
                last_norm = norm(nn.initializers.zeros, name=f"norm{number}")
                y = last_norm.after_conv(layer, y, train=train)
        stride = max(stride for _, _, stride, _ in self.layers)
        if stride > 1 or x.shape[-1] != outputs:
            shortcut = conv(outputs, 1, stride=stride, name="shortcut_conv")
            x = norm(name="shortcut_norm").after_conv(shortcut, x, train=train)
        return relu(x + DropPath(self.drop_path_rate)(y, train=train))


class ResNet(nn.Module):
    """A stem and four stages of residual blocks. Its running statistics are in `batch_stats`.

    Attributes:
      bottleneck: three convolutions in a block, with four times the stage's width as outputs.
      groups: ResNeXt's cardinality.
      inner_width: the channels of the first stage's 3x3 convolutions. They double in each stage.
      num_classes: outputs of the head. With 0 there is no head, and the model returns its input.
      frozen_statistics: normalise by the stored statistics in training too, and leave them be.
      remat: recompute each block for the gradient, rather than keep its activations.
      in_channels: the images' channels; 1 is grey.
    """

    depths: tuple[int, ...]
    bottleneck: bool = True
    groups: int = 1
    width: int = 64
    inner_width: int = 64
    num_classes: int = 1000
    image_size: tuple[int, int] = (224, 224)
    frozen_statistics: bool = False
    drop_path_rate: float = 0.0
    precision: str = "float32"
    remat: bool = False
    scan_layers: bool = False
    in_channels: int = 3

    default_preprocessing: ClassVar[Preprocessing] = PVT_AUTHORS

    def __post_init__(self) -> None:
        if not isinstance(self.depths, tuple) or len(self.depths) != 4 or min(self.depths) < 1:
            raise UserError(f"depths needs a count for each of 4 stages, not {self.depths}.")
        checks.check_counts(self, "groups", "width", "inner_width", "in_channels")
        if self.inner_width % self.groups or (self.groups > 1 and not self.bottleneck):
            raise UserError(f"{self.groups} groups need a bottleneck whose width they divide.")
        if self.scan_layers:
            raise UserError("scan_layers is for Transformer blocks, and a ResNet has none.")
        checks.check_size(self, "image_size")
        checks.check_choice(self, "precision", ("float32", "bfloat16"))
        checks.check_rates(self, "drop_path_rate")
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: Images, *, train: bool) -> Float[Array, "batch classes"]:
        """Returns logits. Training needs `mutable="batch_stats"`."""
        x = self._stages(inputs, train)[-1].mean(axis=(1, 2))
        return Dense((self.num_classes,), "float32", name="head")(x) if self.num_classes else x

    @nn.compact
    def features(self, inputs: Images, *, train: bool) -> list[Map]:
        """Returns each stage's map."""
        return self._stages(inputs, train)

    @nn.nowrap
    def _stages(self, x: Images, train: bool) -> list[Map]:
        checks.check_images(x, self.in_channels)
        stem = PaddedConv(self.width, 7, self.precision, 2, bias_init=None, name="stem_conv")
        norm = BatchNorm(train and not self.frozen_statistics, name="stem_norm")
        x, maps = _max_pool(relu(norm.after_conv(stem, x, train=train))), []
        block = nn.remat(ResidualBlock, static_argnums=(2,)) if self.remat else ResidualBlock
        rates = iter(drop_path_rates(self.drop_path_rate, sum(self.depths)))
        for stage, depth in enumerate(self.depths):
            inner, outputs = self.inner_width * 2**stage, self.widths[stage]
            for index in range(depth):
                middle = (inner, 3, 2 if stage and not index else 1, self.groups)
                basic = (middle, (outputs, 3, 1, 1))
                x = block(
                    ((inner, 1, 1, 1), middle, (outputs, 1, 1, 1)) if self.bottleneck else basic,
                    next(rates),
                    self.frozen_statistics,
                    self.precision,
                    name=f"stage{stage + 1}_block{index}",
                )(x, train)
            maps.append(x)
        return maps

    @nn.nowrap
    def position_grids(self, size: tuple[int, int]) -> dict[str, Grid]:
        """Returns {}: a ResNet has no position tables, so its weights fit any image size."""
        return {}

    @nn.nowrap
    def layer_depths(self, names: Collection[str]) -> dict[str, int]:
        """Returns how many layers below the head each named parameter lies."""
        return known_depths(names)

    @property
    def widths(self) -> tuple[int, ...]:
        """The channels of the maps that `features` returns."""
        return tuple(self.width * 2**stage * (4 if self.bottleneck else 1) for stage in range(4))

    @property
    def strides(self) -> tuple[int, ...]:
        """The number of image rows for each row of the maps that `features` returns."""
        return (4, 8, 16, 32)

    @property
    def head_inputs(self) -> int:
        """The width of the vector that the classification head reads."""
        return self.widths[-1]


@jax.checkpoint  # Otherwise each maximum would save two masks for the gradient.
def _max_pool(x: Map) -> Map:
    """Max-pools a non-negative map, 3x3 with a stride of 2. `nn.max_pool`'s gradient is slow."""
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    x = jnp.maximum(jnp.maximum(x[:, :-2:2], x[:, 1:-1:2]), x[:, 2::2])
    return jnp.maximum(jnp.maximum(x[:, :, :-2:2], x[:, :, 1:-1:2]), x[:, :, 2::2])
