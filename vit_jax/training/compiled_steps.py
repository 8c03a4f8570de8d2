"""The compiled functions of a run."""

import functools
from collections.abc import Callable
from typing import Any

from vit_jax.config.settings import Settings
from vit_jax.devices import parallel
from vit_jax.devices.sharding import LAYOUTS, Layout
from vit_jax.models.methods import lora
from vit_jax.models.params.roles import Roles, roles_of
from vit_jax.optim.optimizer import make_optimizer
from vit_jax.tasks.job import BoundTask
from vit_jax.training.step import make_update

# The keys that shape the compiled step. The learning rates and the seed are its arguments.
STEP_KEYS = (
    *("optimizer", "optim_dtype", "adam_b2", "grad_norm_clip", "weight_decay_on", "ema_decay"),
    *("precision", "sharding", "accum_steps", "method", "lora", "frozen_share"),
)


class CompiledSteps:
    """The training and evaluation steps of a task. Each compiles when it is first called.

    Runs can share these if they have an equal task and the same values of `STEP_KEYS`.
    """

    def __init__(self, task: BoundTask, settings: Settings) -> None:
        self.layout = layout = LAYOUTS[settings.sharding]
        self.module, self.settings = getattr(task, "module", None), settings
        self.size = getattr(getattr(task, "preprocessing", None), "size", None)
        self.roles: Roles = functools.partial(roles_of, module=self.module, size=self.size)
        self.optimizer = make_optimizer(settings, self.roles)
        self.traceable_update: Any = make_update(task, self.optimizer, settings.accum_steps, layout)
        self.update = parallel.compile_on_devices(
            self.traceable_update, settings.precision, "training"
        )
        self.scores = compiled_scores(task, layout, settings.precision)
        self.first_optimizer_state = layout.on_state(self.optimizer.init)
        self.merged = layout.on_state(lora.merge_adapters)


def compiled_scores(task: BoundTask, layout: Layout, precision: str) -> Callable[..., Any]:
    """Returns the evaluation step, which runs `task.scores` on all the devices."""
    return parallel.compile_on_devices(layout.on_shares(task.scores), precision, "evaluation")
