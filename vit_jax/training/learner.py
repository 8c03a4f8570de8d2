"""Holds a run's weights and optimizer state on the devices, and applies the training step."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from vit_jax.config.settings import Settings
from vit_jax.models.methods import lora
from vit_jax.models.params.tree import Params, flatten, merge_params
from vit_jax.optim import averaging
from vit_jax.optim.optimizer import Hyperparameters, require_effect, require_usable
from vit_jax.optim.schedule import make_schedule
from vit_jax.optim.trained import split_frozen
from vit_jax.tasks.job import Arrays
from vit_jax.training.compiled_steps import CompiledSteps
from vit_jax.training.resume import Restored
from vit_jax.training.step import TOTAL, State, StepConstants


class Learner:
    """The state of a run on the devices. `settings.method` says which parameters it trains.

    Args:
      settings: the run's settings.
      programs: the compiled step.
      params: the model's parameters, fresh or from `restored`.
      total_steps: the length of the learning rate's schedule.
      restored: the checkpoint to take the step count and the optimizer's state from, if any.
      constants: more parameters that only the loss reads, such as a teacher's.

    Attributes:
      lr: the learning rate of each update.
      loss_terms: the named terms of the last update's loss.
    """

    def __init__(
        self,
        settings: Settings,
        programs: CompiledSteps,
        params: Params,
        total_steps: int,
        restored: Restored | None = None,
        constants: Params | None = None,
    ) -> None:
        self._programs, self._layout = programs, programs.layout
        self._uses_lora = settings.method == "lora"
        self.loss_terms: dict[str, Array] = {}
        schedule = make_schedule(settings, total_steps)
        self.lr = np.asarray(schedule(np.arange(total_steps)), np.float32)

        place = self._layout.place
        state, fixed = first_state(settings, programs, params)
        if restored:
            state, fixed = self._resume(settings, restored, state, fixed)
            self._state = place(state)
        else:
            trained = place(state.params)
            self._state = State(place(state.step), trained, programs.first_optimizer_state(trained))
        self._fixed, self._task_constants = place(fixed), place(constants or {})

    def update(self, index: int, batch: Arrays) -> Array:
        """Makes the update of that number, counted from 0, and returns its loss."""
        fixed = self._fixed._replace(
            frozen=self._fixed.frozen | self._task_constants,
            rates=self._fixed.rates._replace(lr=self._layout.place(self.lr[index])),
        )
        self._state, self.loss_terms = self._programs.update(
            self._state, self._layout.fed(batch), fixed
        )
        return self.loss_terms.pop(TOTAL)

    def evaluation_params(self) -> Params:
        """Returns the parameters to evaluate: the moving average if any, with any LoRA merged."""
        trained, _ = averaging.swap_ema(self._state.params, self._state.optimizer)
        return self._whole_model(trained)

    def starting_params(self) -> Params:
        """Returns the parameters to evaluate before the first update, when there is no average."""
        return self._whole_model(self._state.params)

    def to_save(self) -> tuple[Params, Any]:
        """Returns a checkpoint's `params` and `optimizer`, which last until the next update."""
        return self.evaluation_params(), self.optimizer_to_save()

    def optimizer_to_save(self) -> Any:
        """Returns a checkpoint's `optimizer` alone."""
        trained, optimizer = averaging.swap_ema(self._state.params, self._state.optimizer)
        return self._optimizer_item(merge_params(self._fixed.frozen, trained), optimizer)

    def _whole_model(self, trained: Params) -> Params:
        params = merge_params(self._fixed.frozen, trained)
        return self._programs.merged(params) if self._uses_lora else params

    def _optimizer_item(self, params: Params, optimizer: Any) -> Any:
        """Returns all that a resume needs beside `evaluation_params`."""
        if self._uses_lora:  # Subtracting the adapters again would not give the same bits.
            return {"state": optimizer, "adapted": lora.adapted_layers(params)}
        return optimizer

    def _resume(
        self, settings: Settings, restored: Restored, state: State, fixed: StepConstants
    ) -> tuple[State, StepConstants]:
        """Undoes `optimizer_to_save`, given the `first_state` of the checkpoint's parameters."""
        params = merge_params(fixed.frozen, state.params)
        like = self._optimizer_item(params, state.optimizer)
        optimizer = restored.checkpoint.as_tree("optimizer", restored.arrays["optimizer"], like)
        if self._uses_lora:
            params, optimizer = merge_params(params, optimizer["adapted"]), optimizer["state"]
        roles = self._programs.roles
        frozen, trained = split_frozen(settings.method, params, roles, settings.frozen_share)
        trained, optimizer = averaging.swap_ema(trained, optimizer)
        return State(np.int32(restored.step), trained, optimizer), fixed._replace(frozen=frozen)


def first_state(
    settings: Settings, programs: CompiledSteps, params: Params
) -> tuple[State, StepConstants]:
    """Returns the step's arguments for a new run, with only the shapes of the optimizer's state."""
    if settings.method == "lora":
        params = lora.with_adapters(
            params, settings.lora, settings.seed, programs.module, programs.size
        )
    frozen, trained = split_frozen(settings.method, params, programs.roles, settings.frozen_share)
    rates = Hyperparameters(*map(np.float32, Hyperparameters.of(settings)))
    require_usable(programs.settings.optimizer, trained)
    require_effect(rates, programs.settings.weight_decay_on, programs.roles(flatten(trained)))
    state = State(np.int32(0), trained, jax.eval_shape(programs.optimizer.init, trained))
    return state, StepConstants(frozen, rates, np.int32(settings.seed))
