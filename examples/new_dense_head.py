r"""A new dense head: Semantic FPN with a Dice loss (Milletari et al., arXiv 1606.04797) added.

python examples/new_dense_head.py runs/dice LABEL_MAPS
vit-jax --import=examples/new_dense_head.py --config=semantic_fpn:pvt_v2_b0 --workdir=DIR \
  --config.dataset=LABEL_MAPS --config.head.name=dice_fpn --config.head.dice_weight=3
"""

import sys
from typing import Any

import jax
import optax
from jaxtyping import Array

import vit_jax
from vit_jax import models


class DiceFPN(models.SemanticFPN):
    """Semantic FPN with an added Dice loss, whose weight is the config key `head.dice_weight`."""

    dice_weight: float = 1.0

    def losses(self, images: Array, targets: Any, *, train: bool) -> dict[str, Array]:
        """Returns each image's cross-entropy and Dice loss. Ignored pixels have the label -1."""
        logits = self(images, train=train)
        truth = jax.nn.one_hot(targets.labels, self.num_classes)
        predicted = jax.nn.softmax(logits) * (targets.labels >= 0)[..., None]
        overlap = (2 * (predicted * truth).sum((1, 2)) + 1) / ((predicted + truth).sum((1, 2)) + 1)
        return {
            "pixels": optax.softmax_cross_entropy(logits, truth).mean((1, 2)),
            "dice": self.dice_weight * (1 - overlap.mean(axis=-1)),
        }


vit_jax.register("dice_fpn", DiceFPN)


def main(workdir: str, dataset: str, **changes: Any) -> dict[str, Any]:
    """Trains the head on a small PVT from scratch, with the segmentation recipe."""
    keys = {"dataset": dataset, "pretrained": "", "head.name": "dice_fpn", **changes}
    return vit_jax.train("semantic_fpn:pvt_v2_b0", workdir, keys)


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
