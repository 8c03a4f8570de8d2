"""Makes a classifier's training cheaper, with `merged_share` and `resolution_schedule`."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax

from vit_jax.config import lists, unused_keys
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import Settings
from vit_jax.data.pipeline.loader import Loader
from vit_jax.data.pipeline.resolution_schedule import ResolutionScheduleFeed, Stage
from vit_jax.errors import UserError
from vit_jax.models import advice
from vit_jax.models.fields import with_fields
from vit_jax.tasks.forward import Forward
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

_INHERITED = ("merge_tokens", "patch_drop_rate")


def with_merged_share(weights: Weights, settings: Settings) -> Weights:
    """Returns the weights with the token merging that `merged_share` asks for.

    The model merges tokens from its first step, and keeps doing so after training.
    """
    module, chosen = weights.module, settings.model.overrides()
    share, depths = settings.merged_share, lists.depths(settings.merged_at)
    if chosen.get("merge_tokens") == 0:  # That turns a recipe's merging off.
        share = 0
    depths = [] if "merge_blocks" in chosen else depths
    fields = advice.merging_fields(module, share, weights.preprocessing.size, depths)
    if share and not fields:
        reason = f"this {type(module).__name__} can't merge that share of its tokens"
        unused_keys.report_unused(settings, "merged_share", reason)
    for name in _INHERITED:
        if (value := getattr(module, name, 0)) and name not in chosen | fields:
            _LOG.warning("The weights bring %s=%s; model.%s=0 turns that off.", name, value, name)
    if not (fields := {name: chosen.get(name, value) for name, value in fields.items()}):
        return weights
    _LOG.info("The model has %s.", ", ".join(f"{name}={x}" for name, x in fields.items()))
    return dataclasses.replace(weights, module=with_fields(module, **fields))


def with_resolution_schedule(
    loader_for: Callable[[Preprocessing, Any], Loader],
    settings: Any,
    weights: Weights,
    schedule: Sequence[tuple[int, float]],
    total_steps: int,
) -> ResolutionScheduleFeed:
    """Returns a feed whose images grow in stages to the run's size.

    `schedule` has each stage's height, and the fraction of the steps at which it ends.
    """
    full, stages = weights.preprocessing, list[Stage]()
    # The step learns a stage's size from its images alone.
    pp = dataclasses.replace(settings.pp, resize_on_host=True)
    for height, share in schedule:
        if (scale := height / full.size[0]) >= 1:
            raise UserError(
                f"resolution_schedule takes sizes under the run's {full.size[0]} px, not {height}."
            )
        small = dataclasses.replace(full, size=(height, max(round(full.size[1] * scale), 1)))
        _require_usable(weights, small)
        loader = loader_for(small, dataclasses.replace(settings, pp=pp))
        stages.append(Stage(int(share * total_steps), scale, loader))
        _LOG.info("Training images are %dx%d until step %d.", *small.size, stages[-1].end)
    return ResolutionScheduleFeed(stages, loader_for(full, settings))


def _require_usable(weights: Weights, small: Preprocessing) -> None:
    def run(params: Any, images: Any) -> Any:
        return Forward(weights.module, params)(images)

    images = jax.ShapeDtypeStruct((1, *small.size, small.channels), "float32")
    try:
        jax.eval_shape(run, weights.params, images)
    except Exception as error:  # A user's module may hold anything.
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"The model can't take resolution_schedule's {small.size[0]} px: {cause}"
        ) from error
