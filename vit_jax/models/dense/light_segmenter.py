"""A shallow segmentation head for small data sets. It learns well on a frozen backbone."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from vit_jax.models.dense.base import DenseModel, Sizes, Targets, Terms
from vit_jax.models.dense.light_neck import LightNeck
from vit_jax.models.layers import Dense
from vit_jax.models.shapes import Images, Map
from vit_jax.ops.resize import resize

_STRIDE = 4


class LightSegmenter(DenseModel):
    """Classifies each of the backbone's patches, and corrects that at a stride of 4.

    Attributes:
      ignore_label: the value in label maps that marks no class, as in `SemanticFPN`.
      width: the channels of the neck's map on the backbone's grid.
      head_channels: the channels of its fine map.
      dropout: the share of the backbone's channels that training drops.
    """

    num_classes: int = 150
    ignore_label: int | None = None
    width: int = 128
    head_channels: int = 96
    dropout: float = 0.1

    published_size: ClassVar[tuple[int, int]] = (448, 896)
    class_layers: ClassVar[tuple[str, ...]] = ("coarse_classes/", "fine_classes/")
    finest_stride: ClassVar[int] = 16

    def setup(self) -> None:
        self.neck = LightNeck(self.width, self.head_channels, self.dropout, self.precision)
        small = nn.initializers.normal(0.01)
        self.coarse_classes = Dense((self.num_classes,), "float32", small)
        # Each cell of the fine map has logits for its four quarters.
        self.fine_classes = Dense((2, 2, self.num_classes), "float32", small)

    def __call__(
        self, inputs: Images, *, train: bool
    ) -> Float[Array, "batch height width classes"]:
        """Returns every pixel's logits. Training needs a dropout key."""
        size = (inputs.shape[1], inputs.shape[2])
        return resize(self.coarse_logits(inputs, train=train), size, "bilinear_aliased")

    def coarse_logits(self, images: Images, *, train: bool) -> Map:
        """Returns the logits at a stride of 4."""
        coarse, fine = self.neck(self.backbone_maps(images, train=train), images, train=train)
        batch, rows, columns, _ = fine.shape
        grid = (2 * rows, 2 * columns)
        corrections = self.fine_classes(fine).swapaxes(2, 3).reshape(batch, *grid, -1)
        return resize(self.coarse_classes(coarse), grid, "bilinear_aliased") + corrections

    def predict(self, images: Images, sizes: Sizes) -> dict[str, Array]:
        """Returns the `logits` at a stride of 4."""
        return {"logits": self.coarse_logits(images, train=False)}

    def losses(self, images: Images, targets: Targets, *, train: bool) -> Terms:
        """Returns the cross-entropy, and a Dice loss in which small classes count like large ones.

        Both are taken at the logits' own stride, which costs a sixteenth of the full size.
        """
        logits = self.coarse_logits(images, train=train)
        wanted = _cell_labels(targets.labels, self.num_classes, logits.shape[1:3])
        labelled = wanted.sum(axis=-1, keepdims=True)
        entropy = optax.softmax_cross_entropy(logits, wanted).sum(axis=(1, 2))

        chances = nn.softmax(logits)
        shared, areas = (chances * wanted).sum(axis=(1, 2)), wanted.sum(axis=(1, 2))
        dice = 2 * shared / ((chances * labelled).sum(axis=(1, 2)) + areas + 1e-6)
        is_present = areas > 0
        return {
            "pixels": entropy / targets.normaliser(areas.sum(axis=1)),
            "dice": (is_present * (1 - dice)).sum(axis=1) / targets.normaliser(is_present.sum(1)),
        }


def _cell_labels(
    labels: Int[Array, "batch height width"], num_classes: int, grid: tuple[int, ...]
) -> Float[Array, "batch rows columns classes"]:
    """Returns each class's share of the four pixels in the middle of each cell."""
    corners = (labels[:, row::_STRIDE, column::_STRIDE] for row in (1, 2) for column in (1, 2))
    shares = [jax.nn.one_hot(x[:, : grid[0], : grid[1]], num_classes) for x in corners]
    return jnp.stack(shares).mean(axis=0)
