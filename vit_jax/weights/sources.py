"""From a name, an address or a path to weights, through the reader that the format needs."""

import ast
import contextlib
import dataclasses
import functools
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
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
    npz,
    peft_adapter,
    pvt_authors,
    state_dict,
    t2t_authors,
    tnt,
    unwrap,
)
from vit_jax.weights.formats.mmlab import checkpoint
from vit_jax.weights.formats.timm import hub_names, timm_folder
from vit_jax.weights.formats.transformers import transformers_folder
from vit_jax.weights.model_files import model_files
from vit_jax.weights.reader import Opened, Reader
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

_SUFFIX = re.compile(r"(.+)#([\w.]+)(?:=([^#/]+))?")
_MEANING = ("labels", "class_order", "problem")
_NO_TYPE = "its config lacks the key 'model_type', and timm's 'architecture'."

REGISTERED: dict[str, Reader] = {}  # These are asked first.
_READERS: tuple[Reader, ...] = (
    saved,
    npz,
    checkpoint,
    pvt_authors,
    t2t_authors,
    tnt,
    timm_folder,
    transformers_folder,
    state_dict,
)


def read_weights(
    source: str,
    overrides: Mapping[str, Any],
    preprocessing: Preprocessing | None = None,
    *,
    with_decoder: bool = False,
) -> Weights:
    """Loads weights as they were saved. `overrides` are module fields that a file can't state.

    A source may end in `#PART`, which `unwrap` explains, and in more fields as `#FIELD=VALUE`.
    `#labels=`, `#class_order=` and `#problem=` say what the outputs mean.
    Given the `preprocessing` that the caller will use, a reader does not refuse the file's own.
    A masked autoencoder is read as its encoder alone, unless it is wanted `with_decoder`.
    """
    name, part, fields = _split(source)
    with _opened(name, preprocessing) as path, contextlib.ExitStack() as stack:
        fields = _address(name)[1] | fields
        opened = Opened(path, part, preprocessing)
        if peft_adapter.is_adapter(opened):
            base = stack.enter_context(_opened(peft_adapter.base_of(opened), preprocessing))
            opened = peft_adapter.Adapted(opened, base)
        fields, is_workdir = fields | dict(overrides), saved.knows(opened)
        meaning = {key: fields.pop(key) for key in _MEANING if key in fields}
        if is_workdir and not opened.part:
            weights = _read(opened, {})
            weights = weights if with_decoder else mae_decoder.without_decoder(weights)
            weights = adapt.with_overrides(weights, fields)
        else:
            weights = _read(opened, fields)
            if with_decoder and not npz.knows(opened):
                weights = mae_decoder.with_published(weights, opened)
        seen = seen_files.read_workdir(path) if is_workdir else seen_files.read_export(path)
        weights = dataclasses.replace(_with_stated_meaning(weights, meaning), seen=seen)
    if is_dense(weights.module) or is_workdir:
        return weights
    return _with_usual_meaning(weights, meaning)


def _with_stated_meaning(weights: Weights, meaning: Mapping[str, Any]) -> Weights:
    """Applies the class names and the problem that follow a source."""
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
    if (
        weights.module.num_classes == 1
        and weights.problem == "single_label"
        and "problem" not in stated
    ):
        _LOG.info("The one output is taken to be a sigmoid's logit; #problem= says otherwise.")
        return dataclasses.replace(weights, problem="multi_label")
    return weights


def place_of(source: str) -> Location:
    """Where to look for the records of a source that may be a workdir."""
    source = _split(source)[0]
    return storage.locate(source) if download.is_folder(source) else Path(source).expanduser()


def read_npz_tree(path: str | os.PathLike[str]) -> Params:
    """The arrays of a local or remote `.npz` file, nested under linen's names and unchecked."""
    with _opened(os.fspath(path)) as local:
        return npz.read_tree(local)


def _read(opened: Opened, overrides: Mapping[str, Any]) -> Weights:
    reader = next((x for x in (*REGISTERED.values(), *_READERS) if x.knows(opened)), None)
    if reader is None:
        raise UserError(_unknown(opened))
    if opened.part and reader in (saved, npz):
        raise UserError(f"#{opened.part} is for the checkpoints that torch writes; leave it out.")
    fields = dict(overrides)
    # The package's readers see a file's own channels in its arrays.
    later = {"in_channels": fields.pop("in_channels", None)} if reader in _READERS else {}
    later |= {"patch_size": fields.pop("patch_size", None)} if reader is npz else {}
    try:
        weights = reader.read(opened, fields)
    except KeyError as error:
        raise UserError(f"its config lacks the key {error}.") from error
    later = {name: value for name, value in later.items() if value is not None}
    return adapt.with_overrides(weights, later) if later else weights


def _split(source: str) -> tuple[str, str | None, dict[str, Any]]:
    """The source itself, and the part and the fields that follow it. A path may have a # too."""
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


def _require_supported(preprocessing: Preprocessing | None, folder: Path) -> None:
    """From its configs alone. A registered reader may know any model."""
    opened = Opened(folder, None, preprocessing)
    if (adapter := opened.json(peft_adapter.CONFIG)) is not None:
        peft_adapter.require_supported(adapter)
    if REGISTERED or opened.config is None:
        return
    if tnt.knows(opened):
        tnt.from_config(opened.config)
    elif timm_folder.knows(opened):
        timm_folder.require_supported(opened.config)
    elif transformers_folder.knows(opened):
        transformers_folder.require_readable(opened)
    else:
        raise UserError(_NO_TYPE)


@contextlib.contextmanager
def _opened(source: str, preprocessing: Preprocessing | None = None) -> Iterator[Location]:
    """Yields a source's path, local unless it is a workdir's, and names the source in any error."""
    local = Path(source).expanduser()
    downloads = False
    try:
        address, _ = _address(source)
        is_folder = download.is_folder(address)
        downloads = address.startswith(("gs://", "https://", "http://")) and not is_folder
        if is_folder:
            yield _fetch_folder(storage.locate(address))
        elif address.startswith("hf://"):
            yield hub.fetch_repository(
                address, functools.partial(_require_supported, preprocessing)
            )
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


def _fetch_folder(folder: Location) -> Location:
    """A workdir is read in place, since it changes and most of it is the optimizer's state."""
    if saved.knows(Opened(folder)):
        return folder
    names = [path.name for path in folder.iterdir()]
    arrays = model_files(names, lambda name: folder / name)
    arrays += [x for x in names if x.startswith("adapter_model.")]
    configs = [name for name in names if name.endswith(".json")]
    return download.fetch_files(str(folder), arrays + configs) if arrays else folder


def _address(source: str) -> tuple[str, dict[str, Any]]:
    """Where a published name's weights are, and the fields that the name sets."""
    if source in CATALOGUE and not Path(source).exists():
        return CATALOGUE[source].address, {}
    if hub_names.is_timm_name(source) and not Path(source).exists():
        return hub_names.resolve(source)
    return source, {}


def _unknown(opened: Opened) -> str:
    if not opened.is_file:
        return _NO_TYPE
    return (
        f"its arrays, such as {next(iter(opened.arrays), 'none')}, are not those of a known ViT, "
        "PVT or ResNet; for a transformers model, give the folder with its config.json."
        + unwrap.hint(opened.arrays)
    )


def _not_found(source: str) -> str:
    if source in models.VARIANTS and (found := [n for n in CATALOGUE if n.endswith(f"/{source}")]):
        return f"that is an architecture, whose published weights are {abridged(found)}."
    hint = suggestion(source, CATALOGUE) or " `vit-jax models` lists the names."
    return f"there is no such file, folder or published model.{hint}"
