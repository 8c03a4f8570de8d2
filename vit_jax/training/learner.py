"""A run's weights and optimizer state on the devices, of which `method` trains all or some."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from vit_jax.config.settings import Settings
from vit_jax.models.methods import lora
from vit_jax.models.params.tree import Params, flatten, overlaid
from vit_jax.optim import averaging
from vit_jax.optim.optimizer import Rates, require_effect, require_usable
from vit_jax.optim.schedule import make_schedule
from vit_jax.optim.trained import divided
from vit_jax.tasks.job import Arrays
from vit_jax.training.compiled_steps import Programs
from vit_jax.training.step import TOTAL, Given, State


class Learner:
    """Starts from a model's parameters after `step` updates.

    Past step 0, `restore` reads the rest of that `checkpoint`, in the structure that it is given.
    Only an update sees the `constants`.

    Attributes:
      lr: the rate of each update.
      terms: those of the last update's loss, by name.
    """

    def __init__(
        self,
        settings: Settings,
        programs: Programs,
        params: Params,
        total_steps: int,
        step: int = 0,
        restore: Callable[[Any], Any] | None = None,
        constants: Params | None = None,
    ) -> None:
        self._programs, self._layout = programs, programs.layout
        self._constants = self._layout.place(constants or {})
        self._adapts = settings.method == "lora"
        self.terms: dict[str, Array] = {}
        self.lr = np.asarray(
            make_schedule(settings, total_steps)(np.arange(total_steps)), "float32"
        )

        state, given = first_state(settings, programs, params)
        place = self._layout.place
        if step and restore:
            params = overlaid(given.frozen, state.params)
            stored = restore(self._beside_model(params, state.optimizer))
            if self._adapts:
                params, stored = overlaid(params, stored["adapted"]), stored["state"]
            frozen, trained = _divided(settings, programs, params)
            self._state = place(State(np.int32(step), *averaging.swapped(trained, stored)))
            given = given._replace(frozen=frozen)
        else:
            trained = place(state.params)
            self._state = State(place(state.step), trained, programs.first_optimizer_state(trained))
        self._given = place(given)

    def update(self, index: int, batch: Arrays) -> Array:
        """Makes the update of that number, counted from 0, and returns its loss."""
        rates = self._given.rates._replace(lr=self._layout.place(self.lr[index]))
        given = self._given._replace(frozen=self._given.frozen | self._constants, rates=rates)
        self._state, self.terms = self._programs.update(self._state, self._layout.fed(batch), given)
        return self.terms.pop(TOTAL)

    def model(self) -> Params:
        """An ordinary model's parameters, on the devices: averaged, and with adapters merged."""
        params = overlaid(self._given.frozen, averaging.swapped(*self._state[1:])[0])
        return self._programs.merged(params) if self._adapts else params

    def checkpoint(self) -> tuple[Params, Any]:
        """`to_save`, whole on the host."""
        return self._layout.fetch(self.to_save())

    def to_save(self) -> tuple[Params, Any]:
        """On the devices until the next update: `model`, and whatever else resuming needs."""
        trained, optimizer = averaging.swapped(*self._state[1:])
        return self.model(), self._beside_model(overlaid(self._given.frozen, trained), optimizer)

    def _beside_model(self, params: Params, optimizer: Any) -> Any:
        if self._adapts:  # Subtracting the adapters again would not give the same bits.
            return {"state": optimizer, "adapted": lora.adapted_layers(params)}
        return optimizer


def first_state(settings: Settings, programs: Programs, params: Params) -> tuple[State, Given]:
    """A new run's, on the host, with only the shapes of the optimizer's state."""
    if settings.method == "lora":
        params = lora.with_adapters(
            params, settings.lora, settings.seed, programs.module, programs.size
        )
    frozen, trained = _divided(settings, programs, params)
    rates = Rates(*map(np.float32, Rates.of(settings)))
    require_usable(programs.rule.optimizer, trained)
    require_effect(rates, programs.rule.weight_decay_on, programs.roles(flatten(trained)))
    state = State(np.int32(0), trained, jax.eval_shape(programs.optimizer.init, trained))
    return state, Given(frozen, rates, np.int32(settings.seed))


def _divided(settings: Settings, programs: Programs, params: Params) -> tuple[Params, Params]:
    return divided(settings.method, params, programs.roles, settings.frozen_share)
