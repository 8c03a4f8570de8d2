"""vit-jax compare WORKDIR... [--format=markdown|csv|latex] [--score=NAME] [--plot=FILE]

Prints a row for each setting among some runs, with its mean score over the seeds, its difference
from the first row, and its cost. A folder of runs, such as an ablation's, stands for all of them.
"""

from collections.abc import Sequence

from absl import flags

from vit_jax.cli.arguments import parse, shared_flags
from vit_jax.errors import UserError
from vit_jax.io.outputs import writing_file
from vit_jax.io.storage import locate

_COSTS = ["multiply_accumulates", "parameters", "images_per_second"]


def run(arguments: Sequence[str]) -> None:
    """Prints the table, and draws any plot."""
    values, forms = shared_flags("overwrite"), ["markdown", "csv", "latex"]
    flags.DEFINE_enum("format", forms[0], forms, "how the table is written.", flag_values=values)
    flags.DEFINE_string("score", None, "the score to compare, such as loss.", flag_values=values)
    meaning = "a .png, .svg or .pdf file, for a picture of the score against the cost."
    flags.DEFINE_string("plot", None, meaning, flag_values=values)
    flags.DEFINE_enum("cost", _COSTS[0], _COSTS, "the cost in that picture.", flag_values=values)
    folders = parse(values, arguments, __doc__, positional=True)
    if not folders:
        raise UserError("No runs are named; give their workdirs, as in `vit-jax compare runs/*`.")
    if not values.plot and (values["cost"].present or values.overwrite):
        raise UserError("--cost and --overwrite are for --plot=FILE; add that, or leave them out.")
    if values.plot and not values.plot.lower().endswith((".png", ".svg", ".pdf")):
        raise UserError(f"--plot must end in .png, .svg or .pdf, and is {values.plot}.")

    import jax

    # Starting an accelerator would take memory from any job that runs on it.
    jax.config.update("jax_platforms", "cpu")

    from vit_jax.comparing import formats, runs, table
    from vit_jax.visualize.score_and_cost import Point, draw_points

    score, rows = table.compare(runs.finished_runs(folders), values.score)
    print(formats.FORMATS[values.format](score, rows))
    if values.plot:
        points = []
        for row in (row for row in rows if row.scores):
            if (cost := row.costs[values.cost]) is None:
                raise UserError(f"{row.name} has no {values.cost}; add --import, or change --cost.")
            points.append(Point(formats.title_of(row), cost, *row.scores[score]))
        with writing_file(locate(values.plot), "compare", overwrite=values.overwrite) as scratch:
            draw_points(points, values.cost, score, scratch)
