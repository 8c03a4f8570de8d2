"""Weights in other programs' formats. Each has a module, whose `write` says what is lost."""

import dataclasses
import logging

from vit_jax.checkpoints.weights import Weights
from vit_jax.errors import UserError
from vit_jax.export import npz, onnx, timm_folder
from vit_jax.files import filling, replacing
from vit_jax.models.backbone import is_dense
from vit_jax.models.fields import plainly_run, with_execution
from vit_jax.storage import Location

_LOG = logging.getLogger(__name__)

FORMATS = {"npz": npz.write, "timm": timm_folder.write, "onnx": onnx.write}

_LITTER = ("lost+found", "thumbs.db", "desktop.ini")  # Systems make these, and hidden files.


def export(weights: Weights, format: str, path: Location, *, overwrite: bool = False) -> list[str]:
    """Writes all of `path` or none of it. Returns and logs what the format could not hold."""
    check_destination(format, path, overwrite=overwrite)
    if format != "onnx" and is_dense(weights.module):
        raise UserError(
            f"These weights are a {type(weights.module).__name__}, and the {format} format needs "
            "a classifier's; use onnx."
        )
    weights, path = plain(weights), path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with (filling if format == "timm" else replacing)(path) as scratch:
        differences = FORMATS[format](weights, scratch)
    for difference in differences:
        _LOG.warning("%s", difference)
    return differences


def plain(weights: Weights) -> Weights:
    """As every format holds them: in float32, with no loop or recomputation."""
    module = with_execution(plainly_run(weights.module), "float32")
    return dataclasses.replace(weights, module=module)


def check_destination(format: str, path: Location, *, overwrite: bool) -> None:
    """Refuses an unknown format, and a place where something would be lost."""
    if format not in FORMATS:
        raise UserError(f"The format is {', '.join(FORMATS)}, not {format!r}.")
    if format == "npz" and path.suffix.lower() != ".npz":
        raise UserError(f"Loaders know an npz file by its ending; name it {path.name}.npz.")
    if not path.exists():
        return
    if not (path.is_dir() or path.is_file()):
        raise UserError(f"{path} is a device or a pipe; name a file or a folder.")
    if path.is_dir() != (format == "timm"):
        found, wanted = ("folder", "file") if path.is_dir() else ("file", "folder")
        raise UserError(f"{path} is a {found}, and the {format} format is a {wanted}.")
    names = {x.name for x in path.glob("[!.]*") if x.name.lower() not in _LITTER}
    if others := sorted(x for x in names if x not in timm_folder.FILES or (path / x).is_dir()):
        raise UserError(f"{path} holds other files, such as {others[0]}; name a new folder.")
    if (names or path.is_file()) and not overwrite:
        raise UserError(f"{path} exists; name another path, or pass --overwrite.")
