"""Turns a run's logged metrics into the rows that its curves are drawn from."""

import json
import re
from collections.abc import Sequence

import numpy as np

from vit_jax.io.files import read_json
from vit_jax.io.storage import Location
from vit_jax.training.logging.metrics_file import RATES_FILE
from vit_jax.visualize.curves import LOGGED_RATE, VALIDATION

Row = dict[str, float]

_MOST_RATES = 1000


def schedule_to_json(rates: np.ndarray) -> bytes:
    """Returns the learning rate of every step, or of evenly spread steps and of the peak."""
    spread = np.linspace(0, len(rates) - 1, min(len(rates), _MOST_RATES)).round().astype(int)
    indices = np.union1d(spread, [rates.argmax()])
    return json.dumps({"steps": (indices + 1).tolist(), "lr": rates[indices].tolist()}).encode()


def for_curves(rows: Sequence[Row], workdir: Location) -> list[Row]:
    """Returns the rows with the whole schedule, and with a trial's scores named for what they are.

    A sweep's trial logs its scores under the usual names, though its images are for validation.
    """
    is_trial = workdir.parent.name == "trials" and (workdir.parent.parent / "splits.json").exists()

    def renamed(name: str) -> str:
        if name == "lr":
            return LOGGED_RATE
        if is_trial and not name.startswith(("step", "train_", VALIDATION)):
            return VALIDATION + re.sub("^test_|_test$", "", name)
        return name

    renamed_rows = [{renamed(name): value for name, value in row.items()} for row in rows]
    if not rows or not (workdir / RATES_FILE).exists():
        return renamed_rows
    schedule = read_json(workdir / RATES_FILE)
    pairs = zip(schedule["steps"], schedule["lr"], strict=True)
    rates = [{"step": step, "lr": rate} for step, rate in pairs if step <= rows[-1]["step"]]
    return rates + [{x: y for x, y in row.items() if x != LOGGED_RATE} for row in renamed_rows]
