"""An int8 export, calibrated on a user's images, with what that costs on others of them."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from vit_jax import export
from vit_jax.checkpoints.weights import Weights
from vit_jax.data.device import to_model_input
from vit_jax.data.loader import Loader
from vit_jax.data.source import Address, Split, overlap
from vit_jax.errors import UserError
from vit_jax.export import onnx
from vit_jax.files import replacing
from vit_jax.models.backbone import is_dense
from vit_jax.storage import Location
from vit_jax.tasks.calibration import at_random
from vit_jax.tasks.classify import PROBLEMS
from vit_jax.tasks.table import USUAL
from vit_jax.training import scoring
from vit_jax.training.evaluation import Evaluator

_LOG = logging.getLogger(__name__)

_CALIBRATION_IMAGES, _BATCH, _NOTABLE_LOSS = 128, 8, 0.01


class _Runtime(nn.Module):
    """A model that runs elsewhere, so that it is scored by the code that scores any other."""

    run: Callable[[np.ndarray], np.ndarray]
    num_classes: int

    def __call__(self, images: jax.Array, *, train: bool) -> jax.Array:
        logits = jax.ShapeDtypeStruct((len(images), self.num_classes), np.float32)
        return jax.pure_callback(self.run, logits, images)


def export_int8(
    source: str, weights: Weights, data: str, path: Location, *, split: str | None, calibration: str
) -> dict[str, dict[str, float]]:
    """Writes the `weights` that came from `source`. Returns the scores in `float32` and `int8`.

    The ranges come from the data's `calibration` split. The scores are by default from `eval`'s.
    """
    if is_dense(weights.module):
        raise UserError("int8 is for classifiers; export this model without --int8.")
    onnx.require_extra()
    from vit_jax.export import int8, onnx_graphs

    weights.require_trained_head()
    task, weights = USUAL["classes"], export.plain(weights)
    dataset = scoring.open_data(source, weights, task, Address(data), {})
    scored = scoring.evaluation_of(source, weights, task, data, dataset, split).feed.split.name
    whole = dataset.split(calibration)
    images = whole.subset(whole.name, at_random(np.arange(whole.size), _CALIBRATION_IMAGES))
    if scored == calibration or overlap(dataset, images, dataset.split(scored)):
        _LOG.warning("%s has images of %s, which may flatter int8.", scored, calibration)

    def scores(graph: Any) -> dict[str, float]:
        run = onnx_graphs.runner(graph)
        module = _Runtime(lambda x: run(images=np.asarray(x))["logits"], weights.module.num_classes)
        job = task.evaluation(dataclasses.replace(weights, module=module), dataset, scored, None)
        return Evaluator(
            job.task, job.feed, _BATCH, skip_unreadable=True, scorer=lambda: job.scorer
        )({})

    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        # The quantiser would round a convolution's output too.
        exact, differences = onnx.model_of(weights, keep_dense=True)
        _LOG.info(
            "Calibrating on %d images of %s, and scoring %s.", images.size, calibration, scored
        )
        graph = int8.quantised(exact, _normalised(images, weights))
        results = {"float32": scores(exact), "int8": scores(graph)}
        graph.metadata_props.add(key="scores", value=json.dumps(results | {"split": scored}))
        Path(scratch).write_bytes(graph.SerializeToString())
    name = PROBLEMS[weights.problem].score_names[0]
    if (lost := results["float32"][name] - results["int8"][name]) > _NOTABLE_LOSS:
        differences.append(f"In int8, {name} is lower by {lost:.4f}.")
    for difference in differences:
        _LOG.warning("%s", difference)
    return results


def _normalised(split: Split, weights: Weights) -> Iterator[np.ndarray]:
    with contextlib.closing(Loader(split, weights.preprocessing).evaluation(_BATCH)) as batches:
        for arrays, unreadable in batches:
            for message in unreadable:
                _LOG.warning("%s It is skipped.", message)
            images = to_model_input(arrays["image"], arrays.get("box"), weights.preprocessing)
            if arrays["mask"].any():
                yield np.asarray(images)[arrays["mask"]]
