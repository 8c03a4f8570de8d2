"""Turns a source into `Weights`: finds or downloads its files, and hands them to their reader.

A source is a published name, an address or a path, with optional suffixes such as `#raw`.
"""

import ast
import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from vit_jax import models
from vit_jax.checkpoints import saved
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import DamagedFileError, UserError, abridged, suggestion
from vit_jax.io import storage
from vit_jax.io.storage import Location
from vit_jax.models.backbone import is_dense
from vit_jax.models.params.tree import Params
from vit_jax.weights import adapt, download, hub, labels, mae_decoder, seen_files
from vit_jax.weights.catalogue import CATALOGUE
from vit_jax.weights.formats import (
    mixer,
    npz,
    peft_adapter,
    pvt_authors,
    state_dict,
    t2t_authors,
    tnt,
)
from vit_jax.weights.formats.mmlab import checkpoint as mmlab
from vit_jax.weights.formats.timm import architectures, timm_folder
from vit_jax.weights.formats.transformers import transformers_folder
from vit_jax.weights.formats.unwrap import suggest_part
from vit_jax.weights.model_files import ADAPTER_CONFIG, weight_files
from vit_jax.weights.reader import Fields, OpenedSource, Reader
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

_SUFFIX = re.compile(r"(.+)#([\w.]+)(?:=([^#/]+))?")
_HUB_ID = re.compile(r"([A-Za-z\d][\w-]*)/\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (".npz", ".pth", ".pt", ".bin", ".ckpt", ".safetensors", ".tar", ".onnx", ".json")
_MEANING = ("labels", "class_order", "problem")  # The suffixes that say what the outputs mean.
_NO_TYPE = "its config lacks the key 'model_type', and timm's 'architecture'."

REGISTERED: dict[str, Reader] = {}  # The user's readers, which are asked first.
_READERS: tuple[Reader, ...] = (
    saved,
    mixer,
    npz,
    mmlab,
    pvt_authors,
    t2t_authors,
    tnt,
    timm_folder,
    transformers_folder,
    state_dict,
)


def read_weights(
    source: str,
    overrides: Fields,
    preprocessing: Preprocessing | None = None,
    *,
    with_decoder: bool = False,
) -> Weights:
    """Returns the weights of a source as they were saved.

    Args:
      source: may end in `#PART`, for one of a checkpoint's models, and in any `#FIELD=VALUE`.
      overrides: fields of the module that the file can't state, such as `num_heads`.
      preprocessing: what the caller will use instead of the file's, which then needn't be readable.
      with_decoder: whether a masked autoencoder keeps its decoder.
    """
    name, part, suffix_fields = _split_suffixes(source)
    with _fetch(name, preprocessing) as path, contextlib.ExitStack() as stack:
        opened = OpenedSource(path, part, preprocessing)
        if peft_adapter.is_adapter(opened):
            base = stack.enter_context(_fetch(peft_adapter.find_base(opened), preprocessing))
            opened = peft_adapter.AdaptedBase(opened, base)
        fields = {**_resolve_name(name)[1], **suffix_fields, **overrides}
        is_workdir = saved.knows(opened)
        meaning = {key: fields.pop(key) for key in _MEANING if key in fields}
        if is_workdir and not opened.part:
            weights = _read(opened, {})
            weights = weights if with_decoder else mae_decoder.without_decoder(weights)
            weights = adapt.with_overrides(weights, fields)
        else:
            weights = _read(opened, fields)
            if with_decoder and not npz.knows(opened):
                weights = mae_decoder.with_stored_decoder(weights, opened)
        seen = seen_files.read_workdir(path) if is_workdir else seen_files.read_export(path)
        weights = dataclasses.replace(_with_stated_meaning(weights, meaning), seen=seen)
    if is_dense(weights.module) or is_workdir:
        return weights
    return _with_usual_meaning(weights, meaning)


def _with_stated_meaning(weights: Weights, meaning: dict[str, str]) -> Weights:
    """Applies a source's `#labels=`, `#class_order=` and `#problem=`."""
    if "labels" in meaning and "class_order" in meaning:
        raise UserError("A source takes #labels= or #class_order=, and this has both.")
    if "labels" in meaning:
        names = tuple(name.strip() for name in meaning["labels"].split(","))
        weights = dataclasses.replace(weights, labels=names)
    if "class_order" in meaning:
        names = labels.labels_for_order(meaning["class_order"], weights.module.num_classes)
        weights = dataclasses.replace(weights, labels=names)
    if "problem" in meaning:
        weights.require_classifier()
        weights = dataclasses.replace(weights, problem=meaning["problem"])
    return weights


def _with_usual_meaning(weights: Weights, stated: Collection[str]) -> Weights:
    """Applies what the number of a classifier's outputs suggests, unless the user states it."""
    if weights.labels is None and weights.module.num_classes == 1000:
        _LOG.info("The weights name no classes, so their 1,000 are taken to be ImageNet's.")
        return dataclasses.replace(weights, labels=tuple(labels.imagenet().values()))
    has_one_logit = weights.module.num_classes == 1 and weights.problem == "single_label"
    if has_one_logit and "problem" not in stated:
        _LOG.info("The one output is taken to be a sigmoid's logit; #problem= says otherwise.")
        return dataclasses.replace(weights, problem="multi_label")
    return weights


def locate_source(source: str) -> Location:
    """Returns the path of a source that may be a workdir, without downloading anything."""
    source = _split_suffixes(source)[0]
    return storage.locate(source) if download.is_folder(source) else Path(source).expanduser()


def hub_revision(source: str) -> tuple[str, str] | None:
    """Returns the repository and the commit of a source that has been fetched from the hub."""
    address, _ = _resolve_name(_split_suffixes(source)[0])
    return hub.cached_revision(address) if address.startswith("hf://") else None


def pinned(source: str, repository: str, commit: str) -> str:
    """Returns a source from the hub as the address of one commit, with the same suffixes."""
    name = _split_suffixes(source)[0]
    implied = "".join(f"#{key}={value}" for key, value in _resolve_name(name)[1].items())
    return f"hf://{repository}@{commit}{implied}{source.removeprefix(name)}"


def read_npz_tree(path: str | os.PathLike[str]) -> Params:
    """Returns the arrays of a local or remote `.npz` file, unchecked, under linen's names.

    Example:
      params = vit_jax.checkpoint.load("ViT-B_16.npz")
    """
    with _fetch(os.fspath(path)) as local:
        return npz.read_tree(local)


def _read(opened: OpenedSource, overrides: Fields) -> Weights:
    """Reads a local source with the first reader that knows its format."""
    reader = next((x for x in (*REGISTERED.values(), *_READERS) if x.knows(opened)), None)
    if reader is None and not opened.is_file:
        raise UserError(_NO_TYPE)
    if reader is None:
        raise UserError(
            f"its arrays, such as {next(iter(opened.arrays), 'none')}, are not those of a known "
            "ViT, PVT or ResNet; for a transformers model, give the folder with its config.json."
            + suggest_part(opened.arrays)
        )
    if opened.part and reader in (saved, npz):
        raise UserError(f"#{opened.part} is for the checkpoints that torch writes; leave it out.")
    converted = _converted_fields(reader)
    try:
        weights = reader.read(opened, {x: overrides[x] for x in overrides if x not in converted})
    except KeyError as error:
        raise UserError(f"its config lacks the key {error}.") from error
    for field in converted:
        if overrides.get(field) is not None:
            weights = adapt.with_overrides(weights, {field: overrides[field]})
    return weights


def _converted_fields(reader: Reader) -> tuple[str, ...]:
    """Returns the fields that a reader finds in the file, so that overrides convert its arrays."""
    if reader not in _READERS:
        return ()
    if reader is tnt:  # Its files don't tell their patch size.
        return ("in_channels",)
    return ("in_channels", "patch_size") if reader is npz else ("patch_size", "in_channels")


def _split_suffixes(source: str) -> tuple[str, str | None, dict[str, Any]]:
    """Splits `NAME#PART#FIELD=VALUE` into those three. A path that exists keeps any # in it."""
    part, fields = None, {}
    while (found := _SUFFIX.fullmatch(source)) and not Path(source).expanduser().exists():
        source, key, value = found.groups()
        if value is not None:
            fields[key] = value if key in _MEANING else _literal(value)
        elif part:
            raise UserError(f"A source takes one part, and this has #{key} and #{part}.")
        else:
            part = key
    return source, part, fields


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _require_supported(folder: Path, preprocessing: Preprocessing | None) -> None:
    """Refuses an unsupported model from its configs, before its weights are downloaded."""
    opened = OpenedSource(folder, None, preprocessing)
    if (adapter := opened.json(ADAPTER_CONFIG)) is not None:
        peft_adapter.require_supported(adapter)
    if REGISTERED or opened.config is None:  # A user's reader may know any model.
        return
    if tnt.knows(opened):
        tnt.from_config(opened.config)
    elif mixer.knows(opened):
        mixer.require_supported(opened.config)
    elif timm_folder.knows(opened):
        timm_folder.require_supported(opened.config)
    elif transformers_folder.knows(opened):
        transformers_folder.require_supported(opened)
    else:
        raise UserError(_NO_TYPE)


@contextlib.contextmanager
def _fetch(source: str, preprocessing: Preprocessing | None = None) -> Iterator[Location]:
    """Yields a source's path, local unless it is a workdir's, and names the source in any error."""
    local = Path(source).expanduser()
    download_path = None
    try:
        address, _ = _resolve_name(source)
        if download.is_folder(address):
            yield _fetch_folder(storage.locate(address))
        elif address.startswith("hf://"):
            yield hub.fetch_repository(address, lambda x: _require_supported(x, preprocessing))
        elif address.startswith(("gs://", "https://", "http://")):
            download_path = download.cache_path(address)
            yield download.fetch_file(address, download_path)
        elif source and local.exists():
            yield local
        else:
            raise UserError(_not_found(source))
    except UserError as error:
        if download_path and isinstance(error, DamagedFileError):
            download_path.unlink()
        raise UserError(f"Can't load {source}: {error}") from error


def _fetch_folder(folder: Location) -> Location:
    """Downloads a bucket's folder. A workdir is large and changes, so it is read in place."""
    if saved.knows(OpenedSource(folder)):
        return folder
    names = [path.name for path in folder.iterdir()]
    arrays = weight_files(names, lambda name: folder / name)
    configs = [name for name in names if name.endswith(".json")]
    return download.fetch_files(str(folder), arrays + configs) if arrays else folder


def _resolve_name(source: str) -> tuple[str, dict[str, Any]]:
    """Returns a published name's address and the fields it implies. Other sources are unchanged."""
    if source in CATALOGUE and not Path(source).exists():
        return CATALOGUE[source].address, {}
    if architectures.is_timm_name(source) and not Path(source).exists():
        return architectures.hub_address(source)
    return (f"hf://{source}" if _is_hub_id(source) else source), {}


def _is_hub_id(source: str) -> bool:
    """Returns whether a source is `OWNER/NAME`, and can't be a mistyped path or catalogue name."""
    found = _HUB_ID.fullmatch(source)
    if not found or Path(found[1]).exists() or source.lower().endswith(_FILE_ENDINGS):
        return False
    ours = (name for name, entry in CATALOGUE.items() if entry.address != f"hf://{name}")
    return found[1] != "runs" and not any(name.startswith(f"{found[1]}/") for name in ours)


def _not_found(source: str) -> str:
    if source in models.VARIANTS and (found := [n for n in CATALOGUE if n.endswith(f"/{source}")]):
        return f"that is an architecture, whose published weights are {abridged(found)}."
    hint = suggestion(source, CATALOGUE) or " `vit-jax models` lists the names."
    return f"there is no such file, folder or published model.{hint}"
