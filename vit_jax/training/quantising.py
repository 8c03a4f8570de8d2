"""Exports an int8 ONNX classifier, and measures how much of its score the rounding costs."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from vit_jax import export
from vit_jax.data.augment.on_device import to_model_input
from vit_jax.data.pipeline.loader import Loader
from vit_jax.data.source import Address, Split
from vit_jax.errors import UserError
from vit_jax.export.onnx import writer
from vit_jax.io.storage import Location
from vit_jax.models.backbone import is_dense
from vit_jax.ops.image_copies import find_copies, has_digest
from vit_jax.splits.hashing import hash_images
from vit_jax.splits.scoring import choose_scored
from vit_jax.tasks.classification.calibration import at_random
from vit_jax.tasks.classification.task import PROBLEMS
from vit_jax.tasks.table import USUAL
from vit_jax.training import scoring
from vit_jax.training.evaluation import Evaluator
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

_CALIBRATION_IMAGES = 128
_BATCH_SIZE = 8


class _OnnxModule(nn.Module):
    """Wraps an ONNX graph as a linen module, so that the usual evaluation can score it."""

    run: Callable[[np.ndarray], np.ndarray]
    num_classes: int

    def __call__(self, images: jax.Array, *, train: bool) -> jax.Array:
        logits = jax.ShapeDtypeStruct((len(images), self.num_classes), np.float32)
        return jax.pure_callback(self.run, logits, images)


def export_int8(
    source: str,
    weights: Weights,
    data: str,
    path: Location,
    *,
    split: str | None,
    calibration: str,
    max_score_drop: float,
    overwrite: bool,
) -> dict[str, dict[str, float]]:
    """Writes the `weights` from `source` in int8, and returns their `float32` and `int8` scores.

    Activations' ranges come from the data's `calibration` split, and the scores from `split`, which
    is by default the one that `eval` scores. Nothing is written if int8 lowers the main score by
    more than `max_score_drop`.
    """
    if is_dense(weights.module):
        raise UserError("int8 is for classifiers; export this model without --int8.")
    writer.require_extra()
    from vit_jax.export.onnx import graphs, int8

    weights.require_trained_head()
    task, weights = USUAL["classes"], export.plain_weights(weights)
    dataset = scoring.open_data(source, weights, task, Address(data))
    chosen = choose_scored(dataset, split, weights.seen)
    scored = chosen.split.name
    images = _calibration_images(dataset.split(calibration), chosen.split)

    def score(graph: Any) -> dict[str, float]:
        run, num_classes = graphs.runner(graph), weights.module.num_classes
        module = _OnnxModule(lambda batch: run(images=np.asarray(batch))["logits"], num_classes)
        wrapped = dataclasses.replace(weights, module=module)
        job = scoring.build_evaluation(wrapped, task, dataset, chosen)
        evaluate = Evaluator(
            job.task, job.feed, _BATCH_SIZE, skip_unreadable=True, scorer=lambda: job.scorer
        )
        return evaluate({}) | chosen.marks()

    with export.destination("onnx", path, source, overwrite=overwrite) as scratch:
        # Dense layers stay matmuls, because the quantiser would round a convolution's output too.
        exact, differences = writer.model_of(weights, keep_dense=True)
        _LOG.info(
            "Calibrating on %d images of %s, and scoring %s.", images.size, calibration, scored
        )
        graph = int8.quantise(exact, _read_normalised(images, weights))
        results = {"float32": score(exact), "int8": score(graph)}
        name = PROBLEMS[weights.problem].score_names[0]
        before, after = results["float32"][name], results["int8"][name]
        if not round(before - after, 9) <= max_score_drop:
            raise UserError(
                f"int8 lowers {name} from {before:.4f} to {after:.4f}, which is by more than "
                f"{max_score_drop}, so nothing is written. Export without --int8, or accept the "
                "loss with a larger --max_score_drop."
            )
        graph.metadata_props.add(key="scores", value=json.dumps(results | {"split": scored}))
        scratch.write_bytes(graph.SerializeToString())
    for difference in differences:
        _LOG.warning("%s", difference)
    return results


def _calibration_images(whole: Split, scored: Split) -> Split:
    """Returns random images of `whole`, apart from scored ones, which would flatter int8."""
    drawn = at_random(np.arange(whole.size), _CALIBRATION_IMAGES + scored.size)
    hashes = hash_images(whole, drawn)
    copies = find_copies(hash_images(scored), hashes)
    unscored = np.array(drawn)[~has_digest(hashes, copies.second)]
    if not len(unscored):
        raise UserError(
            f"Every image of {whole.name} is also in {scored.name}, so none is left to calibrate "
            "int8 on. Name two different splits with --calibration_split and --split."
        )
    return whole.subset(whole.name, at_random(unscored, _CALIBRATION_IMAGES))


def _read_normalised(split: Split, weights: Weights) -> Iterator[np.ndarray]:
    with contextlib.closing(
        Loader(split, weights.preprocessing).evaluation(_BATCH_SIZE)
    ) as batches:
        for arrays, unreadable in batches:
            for message in unreadable:
                _LOG.warning("%s It is skipped.", message)
            images = to_model_input(arrays["image"], arrays.get("box"), weights.preprocessing)
            if arrays["mask"].any():
                yield np.asarray(images)[arrays["mask"]]
