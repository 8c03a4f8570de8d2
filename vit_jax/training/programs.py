"""The compiled functions of a run."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax

from vit_jax.config.settings import Settings
from vit_jax.tasks.task import Task
from vit_jax.training import lora, parallel
from vit_jax.training.optimizer import make_optimizer
from vit_jax.training.sharding import LAYOUTS, Layout
from vit_jax.training.step import make_update

# These reach a step only through `Given`, or not at all.
_INPUT_KEYS = (
    *("base_lr", "head_lr_scale", "layer_decay", "weight_decay", "weight_decay_by"),
    *("total_steps", "epochs", "warmup_steps", "warmup_epochs", "decay_type", "start_lr", "end_lr"),
    *("backbone_lr_scale", "decay_epochs"),
    *("seed", "pp", "dataset", "pretrained", "eval_every"),
)


class Programs:
    """Each function compiles on first use. Runs with one task and one `shaping` can share them."""

    def __init__(self, task: Task, settings: Settings) -> None:
        self.layout = layout = LAYOUTS[settings.sharding]
        self.optimizer = make_optimizer(settings, optax.constant_schedule(0.0))
        self.traceable_update: Any = make_update(
            task, self.optimizer, settings.accum_steps, settings.seed, layout
        )
        self.update = parallel.compiled(self.traceable_update, settings.precision, "training")
        self.scores = compiled_scores(task, layout, settings.precision)
        self.first_optimizer_state = layout.on_state(self.optimizer.init)
        self.merged = layout.on_state(lora.merged)


def shaping(settings: Settings) -> Settings:
    """The settings without those that `Programs` does not depend on."""
    return dataclasses.replace(settings, **{key: getattr(Settings, key) for key in _INPUT_KEYS})


def compiled_scores(task: Task, layout: Layout, precision: str) -> Callable[..., Any]:
    """`task.scores`, on all the devices."""
    return parallel.compiled(layout.on_shares(task.scores), precision, "evaluation")
