"""SegFormer's decoder (Xie et al., 2021, arXiv 2105.15203). Its own encoder, MiT, is a PVTv2."""

from typing import ClassVar

import flax.linen as nn
import jax
import optax
from jaxtyping import Array, Float

from vit_jax.models.dense.base import DenseModel, Sizes, Targets, Terms
from vit_jax.models.layers import BatchNorm, Dense
from vit_jax.models.shapes import Images, Map
from vit_jax.ops.activations import relu
from vit_jax.ops.resize import resize


class SegFormer(DenseModel):
    """Projects the backbone's four maps to one width, fuses them, and classifies each pixel.

    Attributes:
      ignore_label: the value in label maps that marks no class, as in `SemanticFPN`.
      width: the channels of the projected maps and of the fused one.
    """

    num_classes: int = 150
    ignore_label: int | None = None
    width: int = 256
    dropout: float = 0.1

    published_size: ClassVar[tuple[int, int]] = (512, 2048)
    class_layers: ClassVar[tuple[str, ...]] = ("classes/",)

    def __call__(
        self, inputs: Images, *, train: bool
    ) -> Float[Array, "batch height width classes"]:
        """Returns every pixel's logits. Training needs mutable `batch_stats` and a dropout key."""
        size = (inputs.shape[1], inputs.shape[2])
        return resize(self.coarse_logits(inputs, train=train), size, "bilinear_aliased")

    @nn.compact
    def coarse_logits(self, images: Images, *, train: bool) -> Map:
        """Returns the logits at a stride of 4: the paper's Eq. 4."""
        maps, init = self.stages(images, 4, train=train), nn.initializers.normal(0.02)
        grid, fused = (maps[0].shape[1], maps[0].shape[2]), []
        # The paper enlarges the maps and then fuses them with one linear layer. Each map's share of
        # that layer is applied first here, which gives the same for a third of the work.
        for level, x in enumerate(maps):
            x = Dense((self.width,), self.precision, init, name=f"project{level}")(x)
            x = Dense((self.width,), self.precision, init, use_bias=False, name=f"fuse{level}")(x)
            fused.append(resize(x, grid, "bilinear_aliased"))
        x = relu(BatchNorm(train, name="fuse_norm")(sum(fused[1:], fused[0])))
        x = nn.Dropout(self.dropout, broadcast_dims=(1, 2))(x, not train)
        return Dense((self.num_classes,), "float32", init, name="classes")(x)

    def predict(self, images: Images, sizes: Sizes) -> dict[str, Array]:
        """Returns the `logits` at a stride of 4."""
        return {"logits": self.coarse_logits(images, train=False)}

    def losses(self, images: Images, targets: Targets, *, train: bool) -> Terms:
        """Returns the cross-entropy, whose mean is over the labelled pixels."""
        labels = jax.nn.one_hot(targets.labels, self.num_classes)
        total = optax.softmax_cross_entropy(self(images, train=train), labels).sum(axis=(1, 2))
        return {"pixels": total / targets.normaliser((targets.labels >= 0).sum(axis=(1, 2)))}
