"""Exports weights in other programs' formats. Each format has a module with a `write` function."""

import contextlib
import dataclasses
import hashlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from vit_jax.config.preprocessing import PILLOW_FILTERS
from vit_jax.errors import UserError
from vit_jax.export import card, npz, timm_folder, transformers_folder
from vit_jax.export.onnx import writer as onnx_writer
from vit_jax.io import outputs
from vit_jax.io.storage import Location
from vit_jax.models.backbone import is_dense
from vit_jax.models.fields import with_execution, without_scan_or_remat
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

FORMATS = {
    "npz": npz.write,
    "timm": timm_folder.write,
    "transformers": transformers_folder.write,
    "onnx": onnx_writer.write,
}
# The files of each format that is a folder.
_FILES = {
    "timm": (*timm_folder.FILES, card.CARD),
    "transformers": (*transformers_folder.FILES, card.CARD),
}


def export(
    weights: Weights,
    format: str,
    path: Location,
    *,
    overwrite: bool = False,
    source: str | None = None,
    filter: str | None = None,
) -> list[str]:
    """Writes the whole export, or nothing. Logs and returns what other programs must be told.

    `source` is the name that the weights were loaded from. `destination` explains its use.
    `filter` replaces a resize filter that timm or transformers lacks.
    """
    own_filter = weights.preprocessing.filter
    if filter is not None:
        weights = _with_filter(weights, format, filter)
    if format in ("npz", "timm") and is_dense(weights.module):
        raise UserError(
            f"These weights are a {type(weights.module).__name__}, and the {format} format needs "
            "a classifier's; use onnx."
        )
    # This refuses weights whose image processor we could not read, since no format can hold that.
    if weights.preprocessing.channels in (1, 3):
        weights.preprocessing.require_rgb_or_grey()
    with destination(format, path, source or weights, overwrite=overwrite) as scratch:
        warnings = FORMATS[format](plain_weights(weights), scratch)
        if filter not in (None, own_filter):
            warnings.append(
                f"The model was trained with the resize filter {own_filter}. This export uses "
                f"{filter}, which changes some predictions."
            )
        if format in _FILES:
            card.write_card(scratch, weights, format, source, warnings)
    for warning in warnings:
        _LOG.warning("%s", warning)
    return warnings


def plain_weights(weights: Weights) -> Weights:
    """Returns the weights with a module that computes in float32, without `scan` or `remat`."""
    module = with_execution(without_scan_or_remat(weights.module), "float32")
    return dataclasses.replace(weights, module=module)


@contextlib.contextmanager
def destination(
    format: str, path: Location, source: str | Weights, *, overwrite: bool
) -> Iterator[Path]:
    """Yields the scratch file or folder that becomes the export at `path`.

    An export may be the only copy of its weights. So without `overwrite`, it is replaced only by an
    export of the same `source`, which is a model's name or path, or else the weights themselves.
    """
    writer = f"export {_digest(source)}"
    if format not in FORMATS:
        raise UserError(f"The format must be one of {', '.join(FORMATS)}, not {format!r}.")
    if format == "npz" and path.suffix.lower() != ".npz":
        raise UserError(f"Loaders know an npz file by its ending; name it {path.name}.npz.")
    if format not in _FILES:
        with outputs.writing_file(path, writer, overwrite=overwrite) as scratch:
            yield scratch
        return
    if others := sorted(outputs.visible_names(path) - {*_FILES[format]}):
        raise UserError(f"{path} holds other files, such as {others[0]}; name a new folder.")
    with outputs.writing_folder(path, writer, overwrite=overwrite, hide_from_data=False) as folder:
        folder.claim(_FILES[format])
        yield folder.scratch
        folder.publish(together=True)


def check_destination(format: str, path: Location, source: str, *, overwrite: bool) -> None:
    """Raises what `destination` would, so that a command can refuse before it loads the model."""
    with contextlib.suppress(_CheckedError), destination(format, path, source, overwrite=overwrite):
        raise _CheckedError


class _CheckedError(Exception):
    """Leaves a `destination` without publishing or removing anything."""


def _with_filter(weights: Weights, format: str, filter: str) -> Weights:
    """Returns the weights with another resize filter, if the format lacks their own."""
    own = weights.preprocessing.filter
    if filter not in PILLOW_FILTERS:
        raise UserError(f"--filter must be {' or '.join(PILLOW_FILTERS)}, not {filter!r}.")
    if filter != own and (format not in ("timm", "transformers") or own in PILLOW_FILTERS):
        raise UserError(f"The {format} format keeps the model's filter, {own}; leave --filter out.")
    preprocessing = dataclasses.replace(weights.preprocessing, filter=filter)
    return dataclasses.replace(weights, preprocessing=preprocessing)


def _digest(source: str | Weights) -> str:
    """Identifies an export's source without recording a local path, which may then be shared."""
    digest = hashlib.sha256()
    if isinstance(source, str):
        digest.update(os.fsencode(Path(source).resolve() if Path(source).exists() else source))
    else:
        for array in jax.tree.leaves(source.params):
            digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()[:16]
