"""Chooses how to fine-tune a segmenter or a detector. docs/finetune.md gives the reasons."""

import math
from typing import Any, NamedTuple

import numpy as np

from vit_jax import models
from vit_jax.data.dense import canvas
from vit_jax.data.dense.objects import training_objects
from vit_jax.finetuning import budget, kinds
from vit_jax.finetuning.choices import (
    FEWEST_STEPS,
    Keys,
    Plan,
    Situation,
    averaging_keys,
    best_step_keys,
    optimizer_keys,
)
from vit_jax.models.backbone import backbone_of
from vit_jax.models.cost import cost_by_area
from vit_jax.weights.labels import known_classes

USUAL_MINUTES = 20

_METRICS = {"segmentation": "miou", "detection": "box_ap", "instances": "mask_ap"}
_SIDES = range(640, 223, -canvas.STRIDE)
_EPOCHS, _USUAL_STEPS = 50, 1000  # A run needs no more than the longer of these.
_FULL_EPOCHS = 15  # The backbone is trained only if there is time for so many.
_MAPS_SHARE = 0.45  # Of the work, for computing a frozen backbone's maps.
# On a CPU, a light head's step is bound by memory, and takes as long as so much work for a pixel.
_CPU_WORK_PER_PIXEL = 15_000
_CACHE_MB = 4000
# RF-DETR's matching makes its gradients jump, so it clips them hard, and it needs little decay.
_RF_DETR_KEYS: Keys = {"grad_norm_clip": 0.1, "weight_decay": 1e-4}
# A fresh decoder of the published size would take a CPU some seconds for each image.
_SMALL_RF_DETR: Keys = {
    "head.width": 128,
    "head.ffn_width": 256,
    "head.sampling_heads": 8,
    "head.decoder_layers": 2,
    "head.query_groups": 2,
}


class _Costs(NamedTuple):
    """The work for one image, of the backbone's forward pass and of the head's training."""

    backbone: float
    head: float

    def of_training(self, method: str) -> float:
        """Returns the work of training on an image, apart from computing maps to keep."""
        return self.head + (0 if method == "linear" else budget.TRAINING_COST * self.backbone)


def plan(situation: Situation, mirrors: bool) -> Plan:
    """Returns the plan for a dense model. `mirrors` says whether images will be mirrored."""
    given, data, weights, work = situation.given, situation.data, situation.weights, situation.work
    head = situation.settings.head.name or ""
    kind, is_trained = (
        kinds.kind_of_model(models.HEADS[head]),
        models.head_name(weights.module) == head,
    )
    module = weights.module if is_trained else models.with_head(backbone_of(weights.module), head)
    sizes = np.sort([scene.size for scene in data.train.scenes])
    aspect = given.get("pp.max_aspect") or _aspect(sizes[:, 1] / sizes[:, 0])
    if is_trained:  # It keeps the size that it was trained at, so that it starts as good as it was.
        sides = [given.get("pp.crop") or weights.preprocessing.size[0]]
    else:
        largest = max(1.25 * np.median(sizes[:, 0]), _SIDES[-1])
        sides = [given["pp.crop"]] if given.get("pp.crop") else [x for x in _SIDES if x <= largest]
    costs = _costs_by_side(module, sides, aspect)

    images, maps = data.train.size, data.train.size * (1 + mirrors) + data.test.size
    can_tune = _FULL_EPOCHS * images * costs[sides[0]].of_training("full") <= work
    method = given.get("method", "full" if can_tune else "linear")
    if method == "linear":
        fitting = (x for x in sides if maps * costs[x].backbone <= _MAPS_SHARE * work)
    else:
        fitting = (x for x in sides if _FULL_EPOCHS * images * costs[x].of_training(method) <= work)
    side = next(fitting, sides[-1])

    knows_all = is_trained and (
        weights.labels == data.classes
        or len(known_classes(data.classes, weights.labels)) == len(data.classes)
    )
    wanted = (4 if budget.is_cpu() else 8) // (2 if side > _SIDES[0] else 1)
    batch = given.get("batch") or budget.whole_batch(wanted, situation.settings)
    keys = optimizer_keys(situation, method, batch, _head_lr(head, method, is_trained, knows_all))
    keys |= best_step_keys(situation, _METRICS[kind])
    if knows_all and "restore_best" in keys:
        keys["best_confidence"] = 0.975
    keys |= {"pp.crop": side} | ({} if is_trained else {"pp.max_aspect": aspect})
    keys |= (
        {"cache_mb": _CACHE_MB}
        if method == "linear"
        else {"pp.min_scale": 0.7, "pp.max_scale": 1.4}
    )
    if kind != "segmentation":
        keys |= _detector_keys(situation, module)

    cost = costs[side]
    if method == "linear":  # Short runs meet a new image at every draw.
        once = (work - maps * cost.backbone) / cost.head
        draws = max(once, min(work / (cost.backbone + cost.head), images))
    else:
        draws = work / cost.of_training(method)
    steps = min(max(_EPOCHS * images // batch, _USUAL_STEPS), int(draws / batch))
    if method == "linear" and head in kinds.HEADS.values() and not is_trained:
        # With no augmentation, these keep a fresh head from learning its images by heart.
        keys |= {"head.dropout": 0.3} | averaging_keys(situation, steps, batch)
    if head.startswith("rf_detr"):
        keys |= _RF_DETR_KEYS | averaging_keys(situation, steps, batch)
        keys |= _SMALL_RF_DETR if budget.is_cpu() and not is_trained else {}
    return Plan(keys, max(steps, FEWEST_STEPS))


def _aspect(aspects: np.ndarray) -> float:
    """Returns the longest shape of canvas. Longer images are shrunk, since each shape compiles."""
    longest = max(np.median(aspects), min(np.quantile(aspects, 0.9), 4 / 3))
    return math.floor(min(float(longest), 4.0) * 1000) / 1000


def _costs_by_side(module: Any, sides: list[int], aspect: float) -> dict[int, _Costs]:
    whole, backbone = cost_by_area(module), cost_by_area(module.backbone)
    costs = {}
    for side in sides:
        area = side * side * aspect
        head = budget.TRAINING_COST * (whole(area) - backbone(area))
        overhead = _CPU_WORK_PER_PIXEL * area * budget.is_cpu()
        costs[side] = _Costs(max(backbone(area), 1), max(head, overhead, 1))
    return costs


def _head_lr(head: str, method: str, is_trained: bool, knows_all: bool) -> float:
    """Returns the head's peak learning rate. It is lower the more that the head has to lose."""
    if head in kinds.HEADS.values():
        return 8e-3 if method == "linear" and not is_trained else 2e-3
    if is_trained:
        return 2e-5 if knows_all else 1e-4
    return 1e-4 if head == "detr" else 5e-4


def _detector_keys(situation: Situation, module: Any) -> Keys:
    """Makes room for the objects of the fullest image."""
    scenes = (*situation.data.train.scenes, *situation.data.test.scenes)
    most = max(len(training_objects(scene)) for scene in scenes)
    return {"head.max_detections": most * 3 // 2} if most > module.max_detections else {}
