"""Parses the keys `sweep` and `ablate`.

In both, `KEY=VALUE,VALUE; KEY=VALUE,VALUE` stands for every combination. `ablate` may have several
such grids with `|` between them, and the word `baseline` for the settings as they are.
"""

import ast
import dataclasses
import itertools
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from vit_jax.config.schema import as_dict, kind_of, parse_field_value, read_values, with_values
from vit_jax.config.settings import Settings
from vit_jax.errors import UserError

MAX_TRIALS = 1000

# Trials must share their data, so that their scores compare.
_FIXED = (
    *("dataset", "pp.train", "pp.validation", "pp.test", "tfds_", "download", "tasks"),
    *("sweep", "ablate", "seeds", "keep_models", "fewshot.", "calibrate", "tracker", "problem"),
    *("image_column", "label_column", "split_column", "group_column", "image_folder"),
    *("fused_attention", "leaks", "metrics", "recipe"),
    *("mae.mask_ratio", "mae.normalised_targets"),  # They change what the score means.
)
_OUTRANKED_BY = {"epochs": "total_steps", "warmup_epochs": "warmup_steps", "seed": "seeds"}
# A value ends at a comma, unless that is in brackets or quotes.
_VALUE = re.compile(r"""(?:\([^)]*\)|\[[^]]*]|"[^"]*"|'[^']*'|[^,])+""")


def grid(settings: Settings) -> list[dict[str, Any]]:
    """Returns the dotted keys and values of each trial. With no sweep, there is one: `{}`."""
    return _points(settings.sweep or "", settings)


def ablation(settings: Settings) -> list[dict[str, Any]]:
    """Returns the dotted keys and values of each setting to ablate. By default there is one."""
    points = [point for text in _grids(settings.ablate) for point in _points(text, settings)]
    if len(points) * len(grid(settings)) > MAX_TRIALS:
        raise UserError(f"The ablation has over {MAX_TRIALS:,} settings, with those of any sweep.")
    if repeated := [x for index, x in enumerate(points) if x in points[:index]]:
        raise UserError(
            f"ablate has the setting {describe_point(repeated[0]) or 'baseline'} twice."
        )
    keys = ablated_keys(settings.ablate)
    if both := sorted(keys & {"seed", *swept_keys(settings.sweep)}):
        other = "seeds" if both[0] == "seed" else "sweep"
        raise UserError(f"{both[0]} can't be ablated, since {other} sets it; leave it out of one.")
    return points


def every_run(settings: Settings) -> list[Settings]:
    """Returns the settings at each point of any ablation and any sweep."""
    return [with_point(settings, x | y) for x in ablation(settings) for y in grid(settings)]


def ablated_keys(ablate: str | None) -> set[str]:
    """Returns the keys that any setting of an ablation sets."""
    return {key for text in _grids(ablate) for key in _axes(text)}


def with_point(settings: Settings, point: Mapping[str, Any]) -> Settings:
    """Returns the checked settings of the trial at one point of the grid."""
    trial = read_values(with_values(as_dict(settings), point))
    return dataclasses.replace(trial, inherited_keys=settings.inherited_keys)


def swept_keys(sweep: str | None) -> Collection[str]:
    """Returns the keys that a sweep sets."""
    return _axes(sweep or "").keys()


def pin_values(sweep: str, values: Mapping[str, Any]) -> str:
    """Returns the sweep, with one value in place of those that it had for some keys."""
    axes = _axes(sweep) | {key: [value] for key, value in values.items()}
    return "; ".join(f"{key}={','.join(map(repr, axis))}" for key, axis in axes.items())


def describe_point(point: Mapping[str, Any]) -> str:
    """Returns one point of the grid as a line of text."""
    return "; ".join(f"{key}={value}" for key, value in point.items())


def _grids(ablate: str | None) -> list[str]:
    """Splits `ablate` at each `|` that is not in quotes. The baseline is an empty grid."""
    texts = re.findall(r"""(?:"[^"]*"|'[^']*'|[^|])+""", ablate or "") or [""]
    return ["" if text.strip().lower() == "baseline" else text for text in texts]


def _points(text: str, settings: Settings) -> list[dict[str, Any]]:
    axes = _axes(text)
    if (count := math.prod(map(len, axes.values()))) > MAX_TRIALS:
        raise UserError(f"The sweep has {count:,} settings, and the limit is {MAX_TRIALS:,}.")
    for key, winner in _OUTRANKED_BY.items():
        if key in axes and (winner in axes or getattr(settings, winner) is not None):
            raise UserError(f"Sweeping {key} would change nothing, because {winner} is set.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _axes(sweep: str) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for part in filter(str.strip, sweep.split(";")):
        key, _, values = (text.strip() for text in part.partition("="))
        kind = kind_of(key)
        if key.startswith(_FIXED):
            raise UserError(f"{key} can't be swept, since all the trials must share it.")
        axis = [_value(kind, text.strip()) for text in _VALUE.findall(values) if text.strip()]
        if not axis or key in axes or any(axis.count(x) > 1 for x in axis[: MAX_TRIALS + 1]):
            raise UserError(
                f"The sweep must name {key} once, with different values, as in "
                "'base_lr=1e-4,1e-3; weight_decay=0,0.1'."
            )
        axes[key] = axis
    return axes


def _value(kind: type, text: str) -> Any:
    """Parses one value. Text that can't be parsed is left for the key's own check to refuse."""
    if kind is object:
        return parse_field_value(text)
    if kind is str and text != "None":
        return text.strip("\"'")
    try:
        value = ast.literal_eval(text.capitalize() if kind is bool else text)
    except (ValueError, SyntaxError):
        return text
    if isinstance(value, bool) and kind is not bool:
        return text
    return float(value) if kind is float and isinstance(value, int) else value
