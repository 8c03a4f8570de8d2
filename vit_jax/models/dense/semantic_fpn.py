"""Semantic FPN (Kirillov et al., arXiv 1901.02446), as mmsegmentation builds it."""

from collections.abc import Sequence
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from vit_jax.models.dense.base import DenseModel, Sizes, Targets, Terms
from vit_jax.models.dense.necks import FPN
from vit_jax.models.layers import BatchNorm, PaddedConv
from vit_jax.models.shapes import Images, Map
from vit_jax.ops.activations import relu
from vit_jax.ops.resize import resize


class SemanticHead(nn.Module):
    """Takes each level to a stride of 4, one convolution for each doubling, and sums them."""

    channels: int
    num_classes: int
    dropout: float
    precision: str

    @nn.compact
    def __call__(self, pyramid: Sequence[Map], *, train: bool) -> Map:
        branches = []
        for level, x in enumerate(pyramid):
            for unit in range(max(level, 1)):
                name = f"level{level}_unit{unit}"
                conv = PaddedConv(
                    self.channels, 3, self.precision, bias_init=None, name=f"{name}_conv"
                )
                x = relu(BatchNorm(train, name=f"{name}_norm")(conv(x)))
                if level:
                    x = resize(x, (2 * x.shape[1], 2 * x.shape[2]), "bilinear_aliased")
            branches.append(resize(x, pyramid[0].shape[1:3], "bilinear_aliased"))  # type: ignore[arg-type]
        x = nn.Dropout(self.dropout, broadcast_dims=(1, 2))(sum(branches), not train)
        init = nn.initializers.normal(0.01)
        return PaddedConv(self.num_classes, 1, "float32", kernel_init=init, name="classes")(x)


class SemanticFPN(DenseModel):
    """A segmentation model that predicts each pixel's class from a feature pyramid.

    Attributes:
      ignore_label: the value in label maps that marks no class. If it is 0, as in ADE20K, the maps
        number the classes from 1.
    """

    num_classes: int = 150
    ignore_label: int | None = None
    fpn_channels: int = 256
    head_channels: int = 128
    dropout: float = 0.1

    published_size: ClassVar[tuple[int, int]] = (512, 2048)
    class_layers: ClassVar[tuple[str, ...]] = ("head/classes/",)

    def setup(self) -> None:
        self.neck = FPN(self.fpn_channels, self.precision)
        self.head = SemanticHead(self.head_channels, self.num_classes, self.dropout, self.precision)

    def __call__(
        self, inputs: Images, *, train: bool
    ) -> Float[Array, "batch height width classes"]:
        """Returns every pixel's logits.

        Training needs `mutable="batch_stats"` and a dropout key.
        """
        size = (inputs.shape[1], inputs.shape[2])
        return resize(self.coarse_logits(inputs, train=train), size, "bilinear_aliased")

    def coarse_logits(self, images: Images, *, train: bool) -> Map:
        """Returns the logits at a stride of 4."""
        return self.head(self.neck(self.stages(images, 4, train=train)), train=train)

    def predict(self, images: Images, sizes: Sizes) -> dict[str, Array]:
        """Returns the `logits` at a stride of 4."""
        return {"logits": self.coarse_logits(images, train=False)}

    def losses(self, images: Images, targets: Targets, *, train: bool) -> Terms:
        """Returns the cross-entropy. Ignored pixels add 0 and count in the mean, as in mmseg."""
        labels = jax.nn.one_hot(targets.labels, self.num_classes)
        return {
            "pixels": jnp.mean(
                optax.softmax_cross_entropy(self(images, train=train), labels), (1, 2)
            )
        }
