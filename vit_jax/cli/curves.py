"""vit-jax curves --out=FILE WORKDIR...

Draws the losses, scores and learning rates of several runs on the same axes. A folder of runs, such
as a sweep's, stands for all of them. Runs that differ only in their seed are drawn as their mean,
in a band of one standard deviation.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import PurePath

from absl import flags

from vit_jax.cli.arguments import parse, shared_flags
from vit_jax.comparing.runs import ablated_in, by_setting, settings_of
from vit_jax.errors import UserError
from vit_jax.io.outputs import writing_file
from vit_jax.io.storage import Location, locate
from vit_jax.names import without_secrets
from vit_jax.training.logging.curve_rows import for_curves
from vit_jax.training.logging.metrics_file import METRICS_FILE, read_metrics
from vit_jax.visualize.curves import draw_runs, thin_rows

_LOG = logging.getLogger(__name__)

_ENDINGS = (".png", ".svg", ".pdf")


def run(arguments: Sequence[str]) -> None:
    """Draws the curves of the runs that the arguments name."""
    values = shared_flags("overwrite")
    flags.DEFINE_string("out", None, "a .png, .svg or .pdf file.", flag_values=values)
    folders = parse(values, arguments, __doc__, required=["out"], positional=True)
    out = locate(values.out)
    if not folders:
        raise UserError("No runs are named; give their workdirs after the flags.")
    if out.suffix.lower() not in _ENDINGS:
        raise UserError(f"--out must end in {' or '.join(_ENDINGS)}, and is {out}.")

    files: list[Location] = []
    for folder in map(locate, folders):
        found: list[Location] = sorted(folder.rglob(METRICS_FILE), key=lambda file: file.parts)
        if not found:
            raise UserError(f"There is no run in {folder}, because it holds no {METRICS_FILE}.")
        files += [file.resolve() for file in found]
    # A run is named by its path from the folder that all of them share.
    places = {file: PurePath(*file.parent.parts) for file in files}  # gs://a is then /gs/a.
    top = os.path.commonpath([place.parent for place in places.values()])
    names = {file.parent: str(place.relative_to(top)) for file, place in places.items()}
    rows = {x.parent: for_curves(thin_rows(read_metrics(x)), x.parent) for x in places}
    if empty := [names[run] for run in rows if not rows[run]]:
        _LOG.warning("No step has been reported yet by %s.", ", ".join(empty))
    lines = {}
    for seeds in by_setting([run for run in rows if rows[run]] or [*rows]):
        # Seeds that have a folder to themselves, as in an ablation, take its name.
        name, parent = names[seeds[0]], PurePath(names[seeds[0]]).parent
        if seeds[1:]:
            is_whole = {run for run in rows if run.parent == seeds[0].parent} == {*seeds}
            name = f"{parent if is_whole and parent.name else name}, {len(seeds)} seeds"
        keys = settings_of(seeds)[seeds[0]]
        ablated = [
            f"{x}={keys[x]}" for x in sorted(ablated_in(seeds[0])) if keys.get(x) is not None
        ]
        name += without_secrets(f" ({'; '.join(ablated)})") if ablated else ""
        lines[name] = [rows[run] for run in seeds]
    with writing_file(out, "curves", overwrite=values.overwrite) as scratch:
        draw_runs(lines, scratch)
    _LOG.info("Wrote %s.", out)
