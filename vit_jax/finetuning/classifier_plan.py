"""Chooses how to fine-tune a classifier. docs/finetune.md lists the rules."""

import functools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vit_jax import models
from vit_jax.data.source import problem_of
from vit_jax.finetuning import budget, mirroring
from vit_jax.finetuning.choices import (
    FEWEST_STEPS,
    Plan,
    Situation,
    averaging_keys,
    best_step_keys,
    optimizer_keys,
)
from vit_jax.models.backbone import is_resizable
from vit_jax.models.cost import multiply_accumulates
from vit_jax.models.head import can_scale_head
from vit_jax.models.params.tree import abstract_params
from vit_jax.tasks.classification.task import PROBLEMS
from vit_jax.weights import zero_shot

USUAL_MINUTES = 10

_HEAD_LR = 1e-3
_SMALL, _LARGE = 500, 10_000  # Training images.
_EPOCHS, _USUAL_STEPS = 10, 200  # A run needs no more than the longer of these.
_WANTED_EPOCHS = 8  # Small images are enlarged only as far as leaves time for so many.
_SIDES = (224, 192, 160, 128, 96)
_CROP_KEYS = {"pp.augment", "pp.min_area", "pp.resize", "pp.crop_fraction", "pp.squash_eval"}
_STEP_KEYS = {"total_steps", "epochs", "base_lr", "sweep", "keep_best"}  # They ask for steps.
_ENOUGH_TO_PROBE = 1500  # Images. Beyond that, larger images help a probe more than more images.
_LARGEST_PROBE = 1_000_000  # Images times outputs. Fitting more takes minutes.


class _Allowance(NamedTuple):
    """What there is time for.

    Attributes:
      side: the side of the model's input, in pixels.
      passes: forward passes of one image each, once the scoring has been paid for.
      probed: the images that the head's linear probe is fitted to, or 0 if it can't be fitted.
      draws: the images that the training steps have time for, counting repeats.
      only_probes: whether the probe alone makes better use of the time than fine-tuning.
    """

    side: int
    passes: float
    probed: int
    draws: float
    only_probes: bool


def plan(situation: Situation) -> Plan:
    """Returns the plan for a classifier."""
    given, data, weights = situation.given, situation.data, situation.weights
    images, problem = data.train.size, problem_of(data.dataset)
    side, passes, probed, draws, only_probes = _share_time(situation)
    method = given.get("method", "linear" if only_probes else "full")

    wanted = 16 if images < _SMALL else 32 if images < _LARGE else 64
    batch = given.get("batch") or budget.whole_batch(wanted, situation.settings)
    keys = optimizer_keys(situation, method, batch, _HEAD_LR)
    keys |= {"pp.crop": side, "pp.min_area": 1.0, "probe_images": probed}
    if not given.keys() & {"pp.resize", "pp.crop_fraction"}:
        keys["pp.squash_eval"] = True  # A crop could cut off what the label is about.
    can_read = weights.text and problem == "single_label" and zero_shot.are_words(data.classes)
    if can_read and not (weights.has_trained_head or given.get("reset_head")):
        keys["prompt"] = zero_shot.PROMPT
    if "head_shots" in given:
        keys["probe_images"] = 0
    if problem == "single_label" and _differ_only_by_chance(_class_sizes(situation)):
        keys["class_balance"] = "logits"
    is_all_probed = keys["probe_images"] == images or (only_probes and keys["probe_images"])
    if method == "linear" and is_all_probed and not given.keys() & _STEP_KEYS:
        # The probe is the whole model. A run needs a step, so it takes one that changes nothing.
        return Plan(keys | {"base_lr": 0.0}, 1, checks_mirror=False, takes_steps=False)

    keys |= best_step_keys(situation, PROBLEMS[problem].score_names[0]) | {"calibrate": True}
    steps = max(_EPOCHS * images // batch, _USUAL_STEPS)
    if method == "linear":
        return Plan(keys, steps, checks_mirror=False, takes_steps=False)
    steps = max(min(steps, int(draws / batch)), FEWEST_STEPS)
    can_overfit = draws >= 5 * images
    if can_overfit:  # Unlike a crop, mixup can't make a label wrong.
        keys["aug.mixup"] = 0.2 if images < _LARGE else 0.8
    if images >= _LARGE:
        keys |= averaging_keys(situation, steps, batch)
    # The check may take an eighth of the time.
    checks_mirror = mirroring.sample_size(len(data.classes), images) < passes / 8
    checks_crops = can_overfit and not given.keys() & _CROP_KEYS
    return Plan(keys, steps, checks_mirror, checks_crops)


def _share_time(situation: Situation) -> _Allowance:
    """Chooses the image size, and divides the time between the probe and the training steps."""
    given, data, module = situation.given, situation.data, situation.weights.module
    images, cost = data.train.size, functools.cache(functools.partial(_image_cost, module))
    sides = [given["pp.crop"]] if given.get("pp.crop") else _image_sides(situation)
    needed = _WANTED_EPOCHS * budget.TRAINING_COST * images
    side = next((x for x in sides if needed * cost(x) <= situation.work), sides[-1])

    def passes_at(side: int, speed_up: float = 1.0) -> float:
        return speed_up * situation.work / cost(side) - data.test.size

    passes = passes_at(side)
    probed = most_probed = min(images, max(_LARGEST_PROBE // len(data.classes), 1000), 2 * _LARGE)
    if probed > passes:  # There is no time to see every image even once.
        probed = int(min(probed, max(passes / 2, 5 * len(data.classes))))
    draws = max(passes - probed, 0) / budget.TRAINING_COST
    if not can_scale_head(models.with_fields(module, num_classes=2), (side, side)):
        return _Allowance(side, passes, 0, draws, only_probes=False)

    # A short fine-tuning on small images gains less than a probe does from larger ones.
    is_short = draws < min(_USUAL_STEPS * 32, (_WANTED_EPOCHS - 1) * images)
    enough = min(most_probed, max(_ENOUGH_TO_PROBE, 10 * len(data.classes)))
    speed_up = budget.probing_speed_up(situation.settings.precision)
    larger = [x for x in sides if x > side and passes_at(x, speed_up) >= enough]
    is_free = not given.keys() & {*_STEP_KEYS, "head_shots", "probe_images"}
    if is_short and larger and is_free and given.get("method", "linear") == "linear":
        probed = int(min(most_probed, passes_at(larger[0], speed_up)))
        return _Allowance(larger[0], passes, probed, draws, only_probes=True)

    # Less than an epoch of fine-tuning gains less than a validation split would cost the probe.
    return _Allowance(side, passes, probed, draws, only_probes=probed == images and draws < images)


def _class_sizes(situation: Situation) -> Sequence[int] | None:
    """Returns the number of training images in each class, unless counting them would be slow."""
    train, count = situation.data.train, len(situation.data.classes)
    if train.class_sizes or train.size >= _LARGE or not train.read_label:
        return train.class_sizes
    return np.bincount(train.labels(), minlength=count).tolist()


def _differ_only_by_chance(class_sizes: Sequence[int] | None) -> bool:
    """Returns whether unequal class sizes look like a random draw from equally common classes.

    The differences are then noise, which the model should not learn.
    """
    from scipy import stats  # Importing it takes a noticeable time.

    if not class_sizes or len(set(class_sizes)) == 1:
        return False
    return bool(stats.chisquare(class_sizes).pvalue > 0.02)  # 98 of 100 such draws pass.


def _image_sides(situation: Situation) -> list[int]:
    """Returns the weights' own image size, and then smaller ones if the images have less detail."""
    module, own = situation.weights.module, min(situation.weights.preprocessing.size)
    if not is_resizable(module):
        return [own]
    native = statistics.median(min(shape[:2]) for shape in situation.data.train.sample_shapes())
    stride = module.strides[-1]
    smaller = (round(side / stride) * stride for side in _SIDES if side >= min(2 * native, 224))
    return [own, *(side for side in smaller if 0 < side < own)]


def _image_cost(module: models.Classifier, side: int) -> float:
    """Returns the multiply-accumulates of one image's forward pass."""
    return max(multiply_accumulates(module, abstract_params(module, (side, side)), (side, side)), 1)
