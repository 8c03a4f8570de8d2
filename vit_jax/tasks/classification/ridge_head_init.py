"""Starts a new head as a ridge probe (`head_shots`), so that the backbone learns at once."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from vit_jax.config.settings import FewshotSettings
from vit_jax.data.damage import UnreadableImageError
from vit_jax.data.source import Split
from vit_jax.devices import hosts
from vit_jax.errors import UserError
from vit_jax.models.head import can_scale_head, head_layers
from vit_jax.models.params.tree import flatten, nest
from vit_jax.ops.ridge import ridge
from vit_jax.tasks.classification.features import Features
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

_L2, MARGIN = FewshotSettings().l2, 2.0
_TRIES = 10  # For each image that is wanted.


def why_unavailable(weights: Weights, classes: tuple[str, ...]) -> str | None:
    """Returns why a probe can't be the head of these weights, or None if it can."""
    if weights.problem != "single_label" or weights.labels != classes:
        return "the outputs are not the data's classes, one to an image"
    if not can_scale_head(weights.module, weights.preprocessing.size):
        return "the model ends in no dense layer"
    return None


def choose_examples(train: Split, classes: int, shots: int, draws: int, seed: int) -> list[int]:
    """Returns the indices of `shots` images of each class, but no more than the run `draws`.

    Where a label can't be read without its image, rare classes may be missed.
    """
    shots, chosen = min(shots, max(draws // classes, 1)), list[int]()
    order = np.random.default_rng(seed).permutation(train.size)
    found = collections.Counter[Any]()
    for index in order[: None if train.read_label else _TRIES * shots * classes].tolist():
        with contextlib.suppress(UnreadableImageError):
            label = train.label(index)
            found[label] += 1
            if found[label] <= shots:
                chosen.append(index)
        if len(chosen) == shots * classes:
            break
    return sorted(chosen)


def with_probe(
    weights: Weights, images: Split, features_of: Callable[[Split], Features]
) -> Weights:
    """Returns the weights with a ridge probe on some images' features as their head."""
    values, labels, failures = features_of(images)
    values, labels = values[failures == ""].astype(float), labels[failures == ""]
    if not np.isfinite(values).all():
        raise UserError(f"The model's features of {images.name} are not finite.")
    found = hosts.on_first(lambda: probe(values, labels, weights.module.num_classes))
    if found is None:
        _LOG.info("The head starts at zero, because no feature tells two classes apart.")
        return weights
    (layer,) = head_layers(weights.module, weights.preprocessing.size)
    flat = flatten(weights.params)
    flat[f"{layer}/kernel"] = np.asarray(found[0], np.float32)
    flat[f"{layer}/bias"] = (np.asarray(flat[f"{layer}/bias"]) + found[1]).astype(np.float32)
    _LOG.info("The head starts as a ridge probe on %d images.", len(labels))
    return dataclasses.replace(weights, params=nest(flat))


def probe(
    x: Float[np.ndarray, "points width"], labels: Int[np.ndarray, " points"], classes: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Fits a kernel and a bias, with which the true class's logit leads the mean by `MARGIN`.

    That leaves the head unsure, so every image still gives a gradient. It is the same for features
    in any units.
    """
    if len(np.unique(labels)) < 2 or x.std(axis=0).max() <= 1e-5 * np.abs(x).max():
        return None
    mean, deviations = x.mean(axis=0), x.std(axis=0)
    # A unit that hardly fires on these few images may well do so on others.
    deviations = np.maximum(deviations, deviations.mean() / 4)
    kernel = ridge((x - mean) / deviations, labels, classes, _L2) / deviations[:, None]
    margin = np.einsum("pw,wp->", x - mean, kernel[:, labels]) / len(x)
    if margin < 1e-9:
        return None
    kernel *= MARGIN / margin
    return kernel, -mean @ kernel
