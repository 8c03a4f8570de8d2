"""Parses the keys that hold several values. A flag can't set a list, so they are text."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, TypeVar

from vit_jax.config.settings import FewshotSettings, ImageSettings, LoraSettings, Settings
from vit_jax.errors import NOT_IMPORTED, UserError, suggestion

T = TypeVar("T")

LORA_TARGETS = ("query", "key", "value", "out", "mlp")


def items(text: str) -> list[str]:
    """Returns the items of a comma-separated list."""
    return [item.strip() for item in text.split(",") if item.strip()]


def registered(names: str | None, table: Mapping[str, T], kind: str) -> dict[str, T]:
    """Looks a list of names up in a table of some `kind`, such as metrics, and keeps its order."""
    wanted = items(names or "")
    for name in wanted:
        if name not in table:
            hint = suggestion(name, table)
            raise UserError(f"There is no {kind} called {name!r}.{hint} {NOT_IMPORTED}")
    return {name: table[name] for name in wanted}


def seeds(settings: Settings) -> list[int]:
    """Returns the numbers in `seeds`, or else the one `seed`."""
    return _integers("seeds", settings.seeds, 0) if settings.seeds else [settings.seed]


def share(ablate_share: str | None) -> slice:
    """Returns the runs of an ablation that one job of several takes. `0/3` is the first of 3."""
    index, _, count = (ablate_share or "0/1").partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise UserError(
            "ablate_share is a job's number, counted from 0, and the number of jobs, as in 0/3. It "
            f"is {ablate_share!r}."
        )
    return slice(int(index), None, int(count))


def decay_epochs(settings: Any) -> list[int]:
    """Returns the epochs after which `decay_type=steps` lowers the learning rate."""
    return _integers("decay_epochs", settings.decay_epochs or "", 1)


def levels(pp: ImageSettings) -> tuple[float, float] | None:
    """Returns the values that `pp.levels` names as black and white, or None if it is unset."""
    if not pp.levels:
        return None
    try:
        low, high = map(float, items(pp.levels))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise UserError(f"pp.levels takes a low and a high value, as in 0,4095, not {pp.levels!r}.")
    return low, high


def resolutions(schedule: str | None) -> list[tuple[int, float]]:
    """Returns each stage's image size, and the fraction of the steps at which it ends."""
    try:
        pairs = [item.split(":") for item in items(schedule or "")]
        stages = [(int(size), float(end)) for size, end in pairs]
    except ValueError:
        stages = [(0, 0.0)]
    ends = itertools.pairwise([0, *(end for _, end in stages), 1])
    if not all(size > 0 for size, _ in stages) or not all(a < b for a, b in ends):
        raise UserError(
            "resolution_schedule takes SIZE:END pairs whose ends rise between 0 and 1, as in "
            f"128:0.5,176:0.8, not {schedule!r}."
        )
    return stages


def depths(merged_at: str | None) -> list[float]:
    """Returns the fractions of a model's depth at which `merged_at` has it merge tokens."""
    try:
        shares = [float(item) for item in items(merged_at or "")]
    except ValueError:
        shares = [0]
    if not all(a < b for a, b in itertools.pairwise([0, *shares, 1])):
        raise UserError(
            "merged_at takes shares of the depth that rise between 0 and 1, as in 0.5,0.75, not "
            f"{merged_at!r}."
        )
    return shares


def shots_and_seeds(fewshot: FewshotSettings) -> tuple[list[int], list[int]]:
    """Returns the few-shot probe's numbers of images per class, and the seeds that draw them."""
    shots = _integers("few-shot shots", fewshot.shots, 1)
    return shots, _integers("few-shot seeds", fewshot.seeds, 0)


def lora_parts(lora: LoraSettings) -> list[str]:
    """Returns the parts of a block that get LoRA adapters."""
    targets = items(lora.targets.lower())
    if not targets or set(targets) - set(LORA_TARGETS):
        raise UserError(
            f"lora.targets takes some of {','.join(LORA_TARGETS)}, not {lora.targets!r}."
        )
    return targets


def _integers(name: str, text: str, least: int) -> list[int]:
    given = items(text)
    numbers = [int(item) for item in given if item.isdecimal() and least <= int(item) < 2**31]
    if not given or len(set(numbers)) != len(given):
        raise UserError(
            f"The {name} must be different whole numbers from {least} up, with commas between "
            f"them, not {text!r}."
        )
    return numbers
