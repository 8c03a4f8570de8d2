"""Reads a run's metrics.jsonl."""

from vit_jax.errors import UserError
from vit_jax.io.files import json_object
from vit_jax.io.storage import Location

METRICS_FILE = "metrics.jsonl"
RATES_FILE = "learning_rates.json"  # The schedule, of which the metrics have only a few steps.


def read_metrics(path: Location) -> list[dict[str, float]]:
    """Returns a dict for each line, apart from a last one that a kill has cut short."""
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        try:
            if line.strip():
                row = json_object(line)
                rows.append(row | {"step": int(row["step"])})
        except (ValueError, LookupError, TypeError, OverflowError) as error:
            raise UserError(f"Line {number} of {path} is damaged; remove it.") from error
    return rows
