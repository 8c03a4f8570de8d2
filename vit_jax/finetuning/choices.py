"""What the plans for classifiers and for dense models are made from, and what they share."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from vit_jax.config.settings import Settings
from vit_jax.models.backbone import backbone_of
from vit_jax.models.families import family_of
from vit_jax.models.fields import fields_of
from vit_jax.models.params.roles import roles_of
from vit_jax.models.params.tree import flatten
from vit_jax.tasks.start import Data
from vit_jax.weights.weights import Weights

Keys = dict[str, Any]  # Values under dotted config keys.

FEWEST_STEPS = 10  # No run that takes steps is planned shorter, whatever the time.
FEWEST_TO_VALIDATE = 20  # Of fewer training images, none is set aside to choose a step.
_LORA_LR = 5e-4


@dataclasses.dataclass(frozen=True)
class Situation:
    """All that a plan may go by.

    Attributes:
      given: the keys that the user set. They replace whatever the plan chooses.
      settings: those keys, with the data and the weights named.
      data: the training split and the scored split.
      weights: the pretrained weights, as they were published.
      work: the multiply-accumulates that one run may do.
    """

    given: Mapping[str, Any]
    settings: Settings
    data: Data
    weights: Weights
    work: float


class Plan(NamedTuple):
    """The chosen config keys.

    Attributes:
      steps: the length of the run if neither the user nor `--minutes` decides it.
      checks_mirror: whether there is time to find out if mirroring keeps the labels.
      checks_crops: whether to find out the same for random crops, and to use them if they do.
      takes_steps: is false if no step runs the backbone, so that more time would not help.
    """

    keys: Keys
    steps: int
    checks_mirror: bool = True
    checks_crops: bool = False
    takes_steps: bool = True


class Verdict(NamedTuple):
    """Whether to use an augmentation, and a clause that says why."""

    is_on: bool
    reason: str


def optimizer_keys(situation: Situation, method: str, batch: int, head_lr: float) -> Keys:
    """Returns the learning rates and the regularisation, from the table of weight families."""
    keys: Keys = {"method": method, "batch": batch, "batch_eval": batch}
    keys |= {"optimizer": "adamw", "optim_dtype": "float32", "weight_decay": 0.05}
    if method == "linear":
        return keys | {"base_lr": head_lr}

    module, family = situation.weights.module, family_of(situation.weights.module)
    lr = _LORA_LR if method == "lora" else family.lr * math.sqrt(max(batch, 16) / 32)
    lr = min(lr, head_lr)
    keys |= {"base_lr": _rounded(lr)}
    if lr := situation.given.get("base_lr", keys["base_lr"]):
        keys["head_lr_scale"] = _rounded(max(head_lr / lr, 1.0))
    if method == "lora":
        return keys | {"lora.rank": 16, "lora.targets": "query,value,out,mlp"}

    depths = [role.depth for role in roles_of(flatten(situation.weights.params), module).values()]
    if None not in depths:
        keys["layer_decay"] = _rounded(family.bottom_share ** (1 / max(*depths, 1)))  # type: ignore[type-var,operator]
    if family.drop_path_rate and "drop_path_rate" in fields_of(backbone_of(module)):
        keys["model.drop_path_rate"] = family.drop_path_rate
    return keys


def best_step_keys(situation: Situation, metric: str) -> Keys:
    """Returns the keys that end a run with its best step, if there are images to choose it on."""
    has_enough = situation.data.train.size >= FEWEST_TO_VALIDATE or situation.settings.pp.validation
    if not situation.given.get("keep_best", has_enough):
        return {}
    return {"keep_best": metric, "restore_best": True}


def averaging_keys(situation: Situation, steps: int, batch: int) -> Keys:
    """Returns the key for weight averaging, unless the average would reach back to the start."""
    given = situation.given
    if "epochs" in given:
        steps = given["epochs"] * situation.data.train.size / batch
    return {"ema_decay": 0.99} if (given.get("total_steps") or steps) >= 500 else {}


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
