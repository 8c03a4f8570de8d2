"""From a name, an address or a path to weights, through the reader that the format needs."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy

from vit_jax import models
from vit_jax.checkpoints import download, labels, mmlab, npz, pth, pvt_authors, saved
from vit_jax.checkpoints.catalogue import CATALOGUE
from vit_jax.checkpoints.strict import Arrays
from vit_jax.checkpoints.timm_folder import read_timm
from vit_jax.checkpoints.transformers_folder import read_transformers
from vit_jax.checkpoints.weights import Params, Weights
from vit_jax.errors import DamagedFileError, UserError, abridged, suggestion
from vit_jax.files import read_json

_LOG = logging.getLogger(__name__)

_TORCH_SUFFIXES = (".pth", ".pt", ".bin")


def read_weights(source: str, overrides: Mapping[str, Any]) -> Weights:
    """Loads weights as they were saved. `overrides` are module fields that a file can't state."""
    with _opened(source) as path:
        weights = _read_folder(path, overrides) if path.is_dir() else _read_file(path, overrides)
    classifies = isinstance(weights.module, models.Classifier)
    if classifies and weights.labels is None and weights.module.num_classes == 1000:
        _LOG.info("The weights name no classes, so their 1,000 are taken to be ImageNet's.")
        weights = dataclasses.replace(weights, labels=tuple(labels.imagenet().values()))
    return weights


def read_npz_tree(path: str | os.PathLike[str]) -> Params:
    """The arrays of a local or remote `.npz` file, nested under linen's names and unchecked."""
    with _opened(os.fspath(path)) as local:
        return npz.read_tree(local)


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


def _read_file(path: Path, overrides: Mapping[str, Any]) -> Weights:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return npz.read_npz(path, overrides)
    if suffix not in (".safetensors", *_TORCH_SUFFIXES):
        raise UserError("weights are a .npz, .pth or .safetensors file, or a folder.")
    is_torch = suffix in _TORCH_SUFFIXES
    arrays, meta = pth.read_checkpoint(path) if is_torch else (_read_arrays(path), {})
    if mmlab.is_dense(arrays):
        return mmlab.read_dense(arrays, meta, overrides)
    if not pvt_authors.is_authors_layout(arrays) and path.with_name("config.json").exists():
        return _read_with_config(arrays, path.parent, overrides)
    return pvt_authors.read_pvt(arrays, overrides)


def _read_folder(folder: Path, overrides: Mapping[str, Any]) -> Weights:
    workdir, step = saved.locate(folder)
    if (workdir / saved.FOLDER).is_dir():
        return saved.SavedRun(workdir, step).weights(overrides)
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not files or not (folder / "config.json").exists():
        if runs := sorted(x for up in ("", "*/") for x in folder.glob(f"{up}seed*/{saved.FOLDER}")):
            names = abridged([str(path.parent) for path in runs], 3)
            raise UserError(f"it holds a sweep; name one of its final runs: {names}.")
        raise UserError(
            "a folder must be a workdir with a checkpoint, or hold config.json and "
            "model.safetensors or pytorch_model.bin."
        )
    shards = [file for file in files if "-of-" in file.name]
    whole = [file for file in files if file.stem in ("model", "pytorch_model")]
    arrays = {key: x for file in whole or shards for key, x in _read_arrays(file).items()}
    return _read_with_config(arrays, folder, overrides)


def _read_with_config(arrays: Arrays, folder: Path, overrides: Mapping[str, Any]) -> Weights:
    config, processor = read_json(folder / "config.json"), folder / "preprocessor_config.json"
    try:
        if "architecture" in config:
            return read_timm(arrays, config, overrides)
        settings = read_json(processor) if processor.exists() else None
        return read_transformers(arrays, config, settings, overrides)
    except KeyError as error:
        raise UserError(f"its config lacks the key {error}.") from error


def _read_arrays(path: Path) -> Arrays:
    if path.suffix.lower() in _TORCH_SUFFIXES:
        return pth.read_state_dict(path)
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise DamagedFileError(path, error) from error
