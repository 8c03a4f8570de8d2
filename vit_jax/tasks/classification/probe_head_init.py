"""Starts the head as a fitted linear probe (`probe_images`), for any kind of target.

The model then scores like logistic or ridge regression before its first step, and fine-tuning
doesn't spend its first steps on bending the backbone to suit a poor head (Kumar et al., 2022).
"""

import dataclasses
import logging
from collections.abc import Callable

import numpy as np

from vit_jax.data.source import Split
from vit_jax.devices import hosts
from vit_jax.errors import UserError
from vit_jax.models.head import head_layers
from vit_jax.models.params.tree import flatten, nest
from vit_jax.ops import probe
from vit_jax.tasks.classification.features import Features
from vit_jax.tasks.classification.problem import Problem
from vit_jax.tasks.classification.ridge_head_init import MARGIN
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

_LOSSES = {
    "single_label": probe.softmax_loss,
    "multi_label": probe.sigmoid_loss,
    "regression": probe.squared_loss,
}


def choose_examples(train: Split, count: int, seed: int) -> list[int]:
    """Returns the indices of up to `count` random images."""
    return sorted(np.random.default_rng(seed).permutation(train.size)[:count].tolist())


def with_probe(
    weights: Weights,
    images: Split,
    features_of: Callable[[Split], Features],
    problem: Problem,
    *,
    leaves_unsure: bool,
) -> Weights:
    """Returns the weights with a probe on some images' features as their head.

    Any trained rows of the head are the probe's starting point, if cross-validation prefers that.
    The probe allows for the `problem`'s scaling, such as a regression's units, and its offsets.

    A head that is sure of every training image leaves the backbone little to learn from. So with
    `leaves_unsure`, a softmax's logits are scaled down, which changes no prediction.
    """
    values, labels, failures = features_of(images)
    values, labels = values[failures == ""].astype(float), labels[failures == ""]
    if not np.isfinite(values).all():
        raise UserError(f"The model's features of {images.name} are not finite.")
    (layer,) = head_layers(weights.module, weights.preprocessing.size)
    flat = flatten(weights.params)
    kernel, bias = np.asarray(flat[f"{layer}/kernel"]), np.asarray(flat[f"{layer}/bias"])
    scale, offset = map(np.array, problem.scaling or (1, 0))
    if weights.problem == "single_label":
        labels = labels[:, None] == np.arange(len(bias))
    elif weights.problem == "regression":
        labels, offset = (labels - offset) / scale, np.array(0)

    priors = np.array(problem.logit_offsets or 0, np.float32)

    def loss(outputs: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        return _LOSSES[weights.problem](outputs + priors, targets)

    start = values @ kernel + bias
    found = probe.Probe(*hosts.on_first(lambda: probe.fit_probe(values, labels, loss, start)))
    onto = ", on top of its trained rows" if found.adds_to_start and kernel.any() else ""
    kernel = kernel * found.adds_to_start + found.kernel
    bias = bias * found.adds_to_start + found.bias - offset
    if leaves_unsure and weights.problem == "single_label":
        logits = values @ kernel + bias
        shrinking = MARGIN / max(np.mean(logits[labels] - logits.mean(axis=1)), MARGIN)
        kernel, bias = kernel * shrinking, bias * shrinking
    flat |= {f"{layer}/kernel": kernel.astype(np.float32), f"{layer}/bias": bias.astype(np.float32)}
    _LOG.info("The head starts as a linear probe on %d images%s.", len(labels), onto)
    return dataclasses.replace(weights, params=nest(flat))
