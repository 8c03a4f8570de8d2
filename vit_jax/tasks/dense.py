"""Segmentation and detection. Their losses are the modules' own."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array

from vit_jax import models
from vit_jax.checkpoints.weights import Params
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.data.device import on_canvas
from vit_jax.models.dense import Targets
from vit_jax.models.layers import as_variables
from vit_jax.tasks.task import Arrays, Losses, apply_in_training

_CURVES = ("miou", "pixel_accuracy", "box_ap", "box_ap50", "mask_ap", "mask_ap50")


@dataclasses.dataclass(frozen=True)
class DensePrediction:
    """Batches hold each `image` on a canvas, its `size` there, and in training its targets."""

    module: models.DenseModel
    preprocessing: Preprocessing

    def losses(self, params: Params, batch: Arrays, key: Array) -> Losses:
        """Each image's training loss."""
        objects = {name: batch[name] for name in ("boxes", "masks") if name in batch}
        targets = Targets(batch["size"], batch["mask"], batch["labels"], **objects)
        images = on_canvas(batch["image"], batch["size"], self.preprocessing)
        terms, statistics = apply_in_training(
            self.module, params, key, images, targets, method="losses"
        )
        return jnp.stack([*terms.values()]).sum(axis=0), statistics

    def scores(self, params: Params, batch: Arrays) -> dict[str, Array]:
        """The predictions on the canvas, which a `Scorer` compares with the annotations."""
        images = on_canvas(batch["image"], batch["size"], self.preprocessing)
        return self.module.apply(as_variables(params), images, batch["size"], method="predict")  # type: ignore[return-value]

    def scalars(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """The main metrics keep their names."""
        return {name: metrics[name] for name in _CURVES if name in metrics}
