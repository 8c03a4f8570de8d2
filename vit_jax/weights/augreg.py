"""Chooses a file from the AugReg collection (Steiner et al., 2021, arXiv 2106.10270)."""

import csv
import math
from pathlib import Path

from vit_jax.errors import UserError
from vit_jax.weights.catalogue import BEST_AUGREG


def augreg_filename(model_or_filename: str, folder: str) -> str:
    """Returns the file name of a model's best ImageNet-21k run. A file name is returned as it is.

    The best run comes from `index.csv` if `folder` is local, and otherwise from the catalogue.
    """
    name = model_or_filename.removesuffix(".npz")
    if "-" in name:
        return name
    index = Path(folder).expanduser() / "index.csv"
    best = _best_runs(index) if index.is_file() else BEST_AUGREG
    if name not in best:
        raise UserError(
            f"No best AugReg run is known for {name!r}; "
            f"give a full file name, or one of {', '.join(best)}."
        )
    return best[name]


def _best_runs(index: Path) -> dict[str, str]:
    """Maps each model to its ImageNet-21k file with the highest validation accuracy."""
    try:
        with index.open(encoding="utf-8-sig", newline="") as stream:
            rows = [
                {(column or "").strip().lower(): str(cell).strip() for column, cell in row.items()}
                for row in csv.DictReader(stream, skipinitialspace=True)
            ]
        runs = [
            (float(row["final_val"]), row["filename"])
            for row in rows
            if row["ds"].lower() == "i21k" and row["final_val"]
        ]
        if not runs:
            raise ValueError("it lists no i21k run")
    except (KeyError, ValueError, csv.Error) as error:
        raise UserError(
            f"{index} must be comma-separated UTF-8 whose first line names the columns ds, "
            f"filename and final_val, with a number in the last ({error})."
        ) from error
    worst_first = sorted(run for run in runs if math.isfinite(run[0]))
    return {filename.partition("-")[0]: filename for _, filename in worst_first}
