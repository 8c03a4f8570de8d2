"""vit-jax doctor [--json] [--workdir=DIR] [--config=RECIPE[:ARG]] [--config.KEY=VALUE ...]

Checks the devices, the fast paths, the loader and saving, and fails if any check does.
Without --config it tries a ViT on made-up photographs. docs/doctor.md lists the checks.
"""

import json
import logging
import re
import tempfile
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
from absl import flags

from vit_jax.cli import launch, train
from vit_jax.cli.arguments import parse, shared_flags
from vit_jax.doctor import machine
from vit_jax.doctor.check import Check
from vit_jax.doctor.examine import run_checks
from vit_jax.doctor.photos import write_photos
from vit_jax.errors import UserError
from vit_jax.io import storage


def run(arguments: Sequence[str]) -> None:
    """Prints each check as it ends, or all of them as JSON."""
    values = shared_flags("json")
    flags.DEFINE_string("config", None, "a recipe to try, on its own data.", flag_values=values)
    flags.DEFINE_string("workdir", None, "where to try saving.", flag_values=values)
    flags.DEFINE_list("only", [], "the names of the checks to run.", flag_values=values)
    launch.define_flags(values)
    key_flags = [argument for argument in arguments if re.match(r"--(no)?config\.", argument)]
    parse(values, [argument for argument in arguments if argument not in key_flags], __doc__)
    workdir = values.workdir and storage.locate(values.workdir)
    launch.connect(values)
    logging.getLogger("vit_jax").setLevel(logging.WARNING)  # A run's log would split the report.

    with tempfile.TemporaryDirectory(prefix="vit_jax-") as scratch:
        checks: Iterable[Check] = machine.report_startup_failure()
        is_printed = bool(checks) or jax.process_index() == 0
        if not checks:
            recipe = [f"--config={values.config}"] if values.config else _small_run(Path(scratch))
            settings = train.read_settings([*recipe, *key_flags])
            checks = run_checks(settings, workdir or Path(scratch), values.only)
        ended = []
        for check in checks:
            ended.append(check)
            if is_printed and not values.json:
                heading = f"{'ok' if check.passed else 'FAILED':8}{check.name:13}"
                detail = textwrap.indent(check.detail, " " * len(heading)).lstrip()
                print(heading + detail, flush=True)
    if is_printed and values.json:
        print(json.dumps({"checks": [check._asdict() for check in ended]}, indent=2))
    if failed := [check.name for check in ended if not check.passed]:
        raise UserError(f"These checks failed: {', '.join(failed)}.")


def _small_run(scratch: Path) -> list[str]:
    """Writes a made-up data set, and returns the flags of a run on it that suits the devices."""
    write_photos(scratch / "photos")
    model, batch = ("ViT-Ti_16", 8) if jax.default_backend() == "cpu" else ("ViT-B_16", 64)
    keys = {"dataset": scratch / "photos", "pp.train": "train", "cache_mb": 0}
    keys |= {"batch": batch * jax.device_count(), "total_steps": 100_000}
    return [f"--config=vit_s16_i1k:{model}", *(f"--config.{key}={keys[key]}" for key in keys)]
