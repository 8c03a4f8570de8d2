"""The compiled functions of a run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from vit_jax.config.settings import LoraSettings
from vit_jax.devices import parallel
from vit_jax.devices.sharding import LAYOUTS, Layout
from vit_jax.models.methods import lora
from vit_jax.models.params.roles import Roles, roles_of
from vit_jax.optim.optimizer import RuleSettings, update_rule
from vit_jax.tasks.job import BoundTask
from vit_jax.training.step import make_update


@dataclasses.dataclass(frozen=True)
class ProgramSettings(RuleSettings):
    """The keys that a step is compiled for. The rates and the seed reach it as `Given`."""

    sharding: str
    accum_steps: int
    # These decide which parameters a step is given.
    method: str = dataclasses.field(default="full", kw_only=True)
    lora: LoraSettings = dataclasses.field(default=LoraSettings(), kw_only=True)
    frozen_share: float = dataclasses.field(default=0.0, kw_only=True)


class Programs:
    """Each function compiles on first use. Runs with one task and these settings can share them."""

    def __init__(self, task: BoundTask, settings: ProgramSettings) -> None:
        self.layout = layout = LAYOUTS[settings.sharding]
        self.module, self.rule = getattr(task, "module", None), settings
        self.size = getattr(getattr(task, "preprocessing", None), "size", None)
        self.roles: Roles = functools.partial(roles_of, module=self.module, size=self.size)
        self.optimizer = update_rule(settings, self.roles)
        self.traceable_update: Any = make_update(
            task, self.optimizer, settings.accum_steps, 0, layout, named=True
        )
        self.update = parallel.compiled(self.traceable_update, settings.precision, "training")
        self.scores = compiled_scores(task, layout, settings.precision)
        self.first_optimizer_state = layout.on_state(self.optimizer.init)
        self.merged = layout.on_state(lora.merged)


def compiled_scores(task: BoundTask, layout: Layout, precision: str) -> Callable[..., Any]:
    """`task.scores`, on all the devices."""
    return parallel.compiled(layout.on_shares(task.scores), precision, "evaluation")
