"""From a name, an address or a path to weights, through the reader that the format needs."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vit_jax import models
from vit_jax.checkpoints import (
    adapt,
    download,
    labels,
    mmlab,
    npz,
    pvt_authors,
    saved,
    timm_folder,
    transformers_folder,
)
from vit_jax.checkpoints.catalogue import CATALOGUE
from vit_jax.checkpoints.opened import Opened, Reader
from vit_jax.checkpoints.weights import Params, Weights
from vit_jax.errors import DamagedFileError, UserError, abridged, suggestion
from vit_jax.models.backbone import is_dense

_LOG = logging.getLogger(__name__)

REGISTERED: dict[str, Reader] = {}  # These are asked first.
_READERS: tuple[Reader, ...] = (saved, npz, mmlab, pvt_authors, timm_folder, transformers_folder)


def read_weights(source: str, overrides: Mapping[str, Any]) -> Weights:
    """Loads weights as they were saved. `overrides` are module fields that a file can't state."""
    with _opened(source) as path:
        weights = _read(Opened(path), overrides)
    classifies = not is_dense(weights.module)
    if classifies and weights.labels is None and weights.module.num_classes == 1000:
        _LOG.info("The weights name no classes, so their 1,000 are taken to be ImageNet's.")
        weights = dataclasses.replace(weights, labels=tuple(labels.imagenet().values()))
    return weights


def read_npz_tree(path: str | os.PathLike[str]) -> Params:
    """The arrays of a local or remote `.npz` file, nested under linen's names and unchecked."""
    with _opened(os.fspath(path)) as local:
        return npz.read_tree(local)


def _read(opened: Opened, overrides: Mapping[str, Any]) -> Weights:
    reader = next((x for x in (*REGISTERED.values(), *_READERS) if x.knows(opened)), None)
    if reader is None:
        raise UserError("its config lacks the key 'model_type', and timm's 'architecture'.")
    fields = dict(overrides)
    # The package's readers see a file's own channels in its arrays.
    channels = fields.pop("in_channels", None) if reader in _READERS else None
    try:
        weights = reader.read(opened, fields)
    except KeyError as error:
        raise UserError(f"its config lacks the key {error}.") from error
    return weights if channels is None else adapt.with_overrides(weights, {"in_channels": channels})


@contextlib.contextmanager
def _opened(source: str) -> Iterator[Path]:
    """Yields a source's path on this machine, and names the source in any error."""
    local = Path(source).expanduser()
    address = CATALOGUE[source].address if source in CATALOGUE and not local.exists() else source
    downloads = address.startswith(("gs://", "https://", "http://"))
    try:
        if address.startswith("hf://"):
            yield download.fetch_repository(address)
        elif downloads:
            yield download.fetch_file(address)
        elif source and local.exists():
            yield local
        else:
            raise UserError(_not_found(source))
    except UserError as error:
        if downloads and isinstance(error, DamagedFileError):
            download.cache_path(address).unlink()
        raise UserError(f"Can't load {source}: {error}") from error


def _not_found(source: str) -> str:
    if source in models.VARIANTS and (found := [n for n in CATALOGUE if n.endswith(f"/{source}")]):
        return f"that is an architecture, whose published weights are {abridged(found)}."
    hint = suggestion(source, CATALOGUE) or " `vit-jax models` lists the names."
    return f"there is no such file, folder or published model.{hint}"
