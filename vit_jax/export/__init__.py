"""Weights in other programs' formats. Each has a module, whose `write` says what is lost."""

import logging
from pathlib import Path

from vit_jax.checkpoints.weights import Weights
from vit_jax.errors import UserError
from vit_jax.export import npz, onnx, timm_folder
from vit_jax.files import replacing
from vit_jax.models.fields import plainly_run, with_execution

_LOG = logging.getLogger(__name__)

FORMATS = {"npz": npz.write, "timm": timm_folder.write, "onnx": onnx.write}


def export(weights: Weights, format: str, path: Path, *, overwrite: bool = False) -> list[str]:
    """Writes all of `path` or none of it. Returns and logs what the format could not hold."""
    check_destination(format, path, overwrite=overwrite)
    weights.require_classifier()
    module = with_execution(plainly_run(weights.module), "float32")
    weights = Weights(module, weights.params, weights.preprocessing, weights.labels)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        differences = FORMATS[format](weights, scratch)
        if path.is_dir():
            for name in timm_folder.FILES:
                (path / name).unlink(missing_ok=True)
    for difference in differences:
        _LOG.warning("%s", difference)
    return differences


def check_destination(format: str, path: Path, *, overwrite: bool) -> None:
    """Refuses an unknown format, and a place where something would be lost."""
    if format not in FORMATS:
        raise UserError(f"The format is {', '.join(FORMATS)}, not {format!r}.")
    if path.parts and path.parts[0].endswith(":"):  # What remains of gs:// or hf://.
        raise UserError(f"An export goes to a local path, not to {path}.")
    if format == "npz" and path.suffix.lower() != ".npz":
        raise UserError(f"Loaders know an npz file by its ending; name it {path.name}.npz.")
    if not path.exists():
        return
    if path.is_dir() != (format == "timm"):
        found, wanted = ("folder", "file") if path.is_dir() else ("file", "folder")
        raise UserError(f"{path} is a {found}, and the {format} format is a {wanted}.")
    names = {x.name for x in path.iterdir()} if path.is_dir() else set()
    if others := sorted(names - set(timm_folder.FILES)):
        raise UserError(f"{path} holds other files, such as {others[0]}; name a new folder.")
    if (names or path.is_file()) and not overwrite:
        raise UserError(f"{path} exists; name another path, or pass --overwrite.")
