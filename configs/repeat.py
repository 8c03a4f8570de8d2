"""Repeats a run from its record: `repeat.py:WORKDIR/run.json`.

Every key has the value that the run resolved, and weights from the hub are pinned to their commit.
"""

from ml_collections import ConfigDict

from vit_jax.config.schema import default_config, with_values
from vit_jax.errors import UserError
from vit_jax.io.files import read_json
from vit_jax.io.storage import locate
from vit_jax.recipes.stored import RECORD_FILE
from vit_jax.weights.sources import pinned


def get_config(record: str = "") -> ConfigDict:
    """Returns the config of a run, given its run.json or its workdir."""
    path = locate(record) / RECORD_FILE if locate(record).is_dir() else locate(record)
    stored = read_json(path) if record and path.exists() else {}
    if "resolved" not in stored:
        raise UserError(f"repeat.py takes a run's {RECORD_FILE}, and {record!r} is not one.")
    values, weights = stored["resolved"] | {"recipe": None}, stored.get("weights", {})
    if weights.get("hub_revision"):
        commit = weights["hub_repository"], weights["hub_revision"]
        values["pretrained"] = pinned(values["pretrained"], *commit)
    config = default_config()
    config.update(with_values({}, values))
    return config
