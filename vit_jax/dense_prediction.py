"""Runs a detector or a segmenter on one image of any size, for `Model.predict`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.data.augment.on_device import on_canvas
from vit_jax.data.decode import Pixels
from vit_jax.data.dense import canvas, restore, results, tiles
from vit_jax.models.backbone import predicts
from vit_jax.models.inference import infer


@dataclasses.dataclass(frozen=True)
class DensePredictor:
    """A dense model, with the `names` of its classes."""

    module: Any
    variables: dict[str, Any]
    preprocessing: Preprocessing
    names: Sequence[str]

    def __call__(self, pixels: Pixels, min_score: float, tile: int | None) -> dict[str, Any]:
        """Returns an image's result, in its own pixels. The arguments are those of `predict`."""
        if predicts(self.module) == "pixels":
            labels = (
                tiles.label_map(self._labels, pixels, tile)
                if tile is not None
                else self._labels(pixels)
            )
            return {"classes": results.of_label_map(labels, self.names), "label_map": labels}
        found = (
            tiles.detections(self._objects, pixels, tile)
            if tile is not None
            else self._objects(pixels)
        )
        size = (pixels.shape[0], pixels.shape[1])
        if passed := results.of_detector(found, size, size, self.names, min_score):
            return {"detections": passed}
        best = results.of_detector({x: found[x][:1] for x in found}, size, size, self.names)
        return {"detections": [], "closest": best[0] if best else None}

    def _labels(self, pixels: Pixels) -> np.ndarray:
        outputs, size = self._outputs(pixels, stretch=True)
        return restore.label_map(outputs["logits"], size, (pixels.shape[0], pixels.shape[1]))

    def _objects(self, pixels: Pixels) -> tiles.Detections:
        return restore.rescale_detections(*self._outputs(pixels, stretch=False), pixels.shape[:2])

    def _outputs(self, pixels: Pixels, *, stretch: bool) -> tuple[dict[str, np.ndarray], list[int]]:
        """Returns the model's outputs on the image's canvas, and the image's size there."""
        pp = self.preprocessing
        view = canvas.for_evaluation(
            np.ascontiguousarray(pixels), pp.limits, stretch=stretch, like=pp
        )
        sizes = jnp.asarray(view["size"][None])
        images = on_canvas(jnp.asarray(view["image"][None]), sizes, pp)
        outputs = infer(self.module, "predict", self.variables, images, sizes)
        return {name: np.asarray(x)[0] for name, x in outputs.items()}, view["size"].tolist()
