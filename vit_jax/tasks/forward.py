"""Runs a module inside a task, handling its random keys, running statistics and sown losses."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from vit_jax.models.params.tree import (
    LOSSES,
    STATISTICS,
    Params,
    as_variables,
    flatten,
    from_variables,
)
from vit_jax.tasks.job import NamedLosses

SOWN = "sown_"  # Starts the name of each loss that a module sows.


class Forward:
    """The model, as a function. With a `key` it is in training, and may be called many times.

    Attributes:
      params: the learned parameters.
    """

    def __init__(self, module: nn.Module, params: Params, key: Array | None = None) -> None:
        self.module, self._variables, self._key = module, as_variables(params), key
        self.params: Params = self._variables["params"]
        self.sown: list[tuple[str, Array]] = []

    def __call__(self, *inputs: Any, method: str = "__call__") -> Any:
        """Calls the module, or another method such as `features`, and returns the result."""
        if self._key is None:
            return self.module.apply(self._variables, *inputs, train=False, method=method)
        key, self._key = self._key, jax.random.split(self._key)[1]
        outputs, changed = self.module.apply(
            self._variables,
            *inputs,
            train=True,
            rngs={"dropout": key, "params": jax.random.fold_in(key, 1)},  # Any other name's too.
            mutable=[LOSSES, *self._variables.keys() - {"params"}],
            method=method,
        )
        changed = dict(changed)
        for path, values in flatten(changed.pop(LOSSES, {})).items():
            self.sown += [(SOWN + path.rpartition("/")[2], x) for x in jax.tree.leaves(values)]
        self._variables = self._variables | changed
        return outputs

    @property
    def statistics(self) -> Params:
        """The running statistics, after the calls so far."""
        return from_variables(self._variables).get(STATISTICS, {})

    def with_sown(self, terms: Any, examples: int) -> NamedLosses:
        """Returns a task's named losses together with those that the module has sown."""
        named = dict(NamedLosses.of(terms, {}, examples).terms)
        for name, x in self.sown:
            is_by_example = jnp.shape(x)[:1] == (examples,)  # Then masked rows can be left out.
            mean = jnp.reshape(x, (examples, -1)).mean(axis=1) if is_by_example else jnp.mean(x)
            named[name] = named.get(name, 0) + mean
        return NamedLosses.of(named, self.statistics, examples)
