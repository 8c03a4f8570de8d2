"""One checkpoint: a folder with Orbax's items `params`, `optimizer` and `description`.

The description is JSON. It says what the model is and how far its run had come, lists the shape,
type and digest of every array, and has a checksum of its own.
"""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from vit_jax.checkpoints import digests, older_formats
from vit_jax.checkpoints.digests import DamageError
from vit_jax.code_digest import changed_code, code_of
from vit_jax.errors import UserError, abridged
from vit_jax.io import storage
from vit_jax.io.files import json_object
from vit_jax.io.storage import Location
from vit_jax.models.fields import is_built_in
from vit_jax.models.head import Scaling
from vit_jax.models.params.tree import abstract_params, nest, param_shapes, shapes_of
from vit_jax.weights.description import (
    problem_of,
    require_known_format,
    user_code,
    weights_from_json,
    weights_to_json,
)
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

DESCRIPTION = "description/metadata"
SEEN_FILE = "seen.npz"  # The record of the training images, in a workdir and in each checkpoint.
_COMMIT_FILE = "commit_success.txt"  # Orbax writes it last.
_OUR_FILES = re.compile(
    rf"params|optimizer|description|_CHECKPOINT_METADATA|{SEEN_FILE}|\..*|"
    + older_formats.FORMAT_4_FILES
)

# Returns the sharding to restore an array of some shape into, or None to read it into NumPy.
ShardingOf = Callable[[tuple[int, ...]], jax.sharding.Sharding | None]


def start_write(
    folder: Location, weights: Weights, optimizer: Any, record: Mapping[str, Any]
) -> Callable[[], None]:
    """Starts writing a checkpoint, and returns a function that waits until it is whole.

    `record` is added to the description. Arrays that are not finite raise `FloatingPointError`.
    """
    from vit_jax.checkpoints import orbax_io

    items = {"params": _by_name(weights.params), "optimizer": _by_name(optimizer)}
    description = weights_to_json(weights) | dict(record)
    description["arrays"] = {item: digests.list_arrays(arrays) for item, arrays in items.items()}
    if not is_built_in(weights.module):  # A user's class may be edited before this is loaded.
        description["shapes"] = shapes_of(weights.params)
        description["code"] = code_of(model=user_code(weights.module))
    description["checksum"] = digests.json_checksum(description)
    trees = {item: tree for item, arrays in items.items() if (tree := _orbax_tree(arrays))}
    return orbax_io.start_write(folder.parent, int(folder.name), trees, description)


class Checkpoint:
    """Reads a checkpoint of any format. Whatever is found to be damaged raises `DamageError`."""

    def __init__(self, folder: Location) -> None:
        self.folder, names = folder, names_in(folder)
        self._format_4 = None
        if older_formats.markers(names):
            self._format_4 = older_formats.Format4(folder, names)
        self.description = self._format_4.description() if self._format_4 else _description(folder)
        require_known_format(self.description, folder)

    def read(self, item: str, sharding_of: ShardingOf = lambda _: None) -> dict[str, Any]:
        """Reads an item's arrays, under their `/`-joined names. Pass them to `verify` next.

        The older formats are always read whole, into NumPy.
        """
        if self._format_4:
            return self._format_4.arrays(item)
        if "arrays" not in self.description:
            return _by_name(older_formats.read_formats_1_to_3(self.folder / item))
        from vit_jax.checkpoints import orbax_io

        like = {}
        for name, entry in self.description["arrays"][item].items():
            shape = tuple(entry["shape"])
            like[name] = jax.ShapeDtypeStruct(shape, entry["dtype"], sharding=sharding_of(shape))
        arrays = {name: np.empty(x.shape, x.dtype) for name, x in like.items() if not x.size}
        if tree := _orbax_tree(like):
            arrays |= _by_name(orbax_io.read_item(self.folder / item, tree))
        return arrays

    def verify(self, item: str, arrays: Mapping[str, Any]) -> None:
        """Checks an item's arrays against their digests. All hosts must, if they are sharded."""
        digests.verify_arrays(arrays, self.description.get("arrays", {}).get(item, {}))

    def weights(self, arrays: Mapping[str, Any]) -> Weights:
        """Returns the model with the arrays of the item `params`, before any `head_scaling`."""
        module, preprocessing, labels = weights_from_json(self.description)
        shapes = param_shapes(module, preprocessing.size)
        stored = {name: tuple(x) for name, x in self.description.get("shapes", shapes).items()}
        if wrong := _differing(stored, shapes):
            raise UserError(
                f"{type(module).__name__}'s code has changed since {self.folder} was saved, in "
                f"the parameters {abridged(wrong, 3)}; undo that, or train it in a new workdir."
            )
        params = self.as_tree("params", arrays, abstract_params(module, preprocessing.size))
        if changed_code(self.description.get("code", {}), code_of(model=user_code(module))):
            _LOG.warning("The model's code has changed since %s was saved.", self.folder)
        return Weights(module, params, preprocessing, labels, problem_of(self.description))

    def head_scaling(self) -> Scaling | None:
        """Returns the calibration, or a regression's units, that loading applies to the head."""
        stored = self.description.get("head_scaling")
        return Scaling.of(*stored) if stored else None

    def as_tree(self, item: str, arrays: Mapping[str, Any], like: Any) -> Any:
        """Returns an item's arrays in the structure and the types of `like`."""
        wanted = _by_name(like)
        if wrong := _differing(shapes_of(dict(arrays)), shapes_of(wanted)):
            owner = "model" if item == "params" else item
            raise UserError(
                f"The {item} in {self.folder} has other arrays ({abridged(wrong, 3)}), so the "
                f"{owner}'s code has changed; undo that, or train in a new workdir."
            )
        leaves = [arrays[name].astype(x.dtype, copy=False) for name, x in wanted.items()]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)


def is_whole(folder: Location) -> bool:
    """Returns False for a checkpoint whose save or deletion is going on, or was cut off."""
    names = names_in(folder)
    if markers := older_formats.markers(names):
        return len(markers) >= int(markers[0]["hosts"])
    if _COMMIT_FILE in names or not all(map(_OUR_FILES.fullmatch, names)):
        return True
    try:  # Formats 1 to 3 may have no commit file, since they were renamed once they were whole.
        return _description(folder)["format_version"] not in (4, 5)
    except DamageError:
        return False


def flush_to_disk(folder: Location) -> None:
    """Makes a checkpoint outlast a loss of power. Orbax does so only for the arrays' files."""
    for path in () if storage.is_bucket(folder) else (*folder.rglob("*"), folder, folder.parent):
        # Some file systems can't sync a folder.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            os.fsync(descriptor)


def delete(folder: Location) -> None:
    """Removes a checkpoint. What marks it as whole goes first, so half of one is never read."""
    is_link = not storage.is_bucket(folder) and folder.is_symlink()
    names = [] if is_link else names_in(folder)  # A link's files are another workdir's.
    markers = [marker[0] for marker in older_formats.markers(names)]
    for name in (*markers, _COMMIT_FILE, "description"):
        if name in names:
            storage.remove(folder / name)
    storage.remove(folder)


def names_in(folder: Location) -> list[str]:
    """Lists a folder, which another process may have deleted."""
    try:
        return [path.name for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _description(folder: Location) -> dict[str, Any]:
    try:
        description = json_object((folder / DESCRIPTION).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise DamageError(f"{DESCRIPTION}: {error}") from error
    version, checksum = description.get("format_version"), description.pop("checksum", None)
    if not isinstance(version, int):
        raise DamageError(f"{DESCRIPTION} has no format_version")
    if (version == 5 or checksum is not None) and checksum != digests.json_checksum(description):
        raise DamageError(f"{DESCRIPTION} does not match its checksum")
    return description


def _by_name(tree: Any) -> dict[str, Any]:
    """Returns the leaves of any tree, in order, under their `/`-joined paths."""
    leaves = jax.tree.leaves_with_path(tree)
    named = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}
    if len(named) < len(leaves):
        raise ValueError("two of its arrays have the same path")
    return {name: np.asarray(x) if np.isscalar(x) else x for name, x in named.items()}


def _orbax_tree(arrays: Mapping[str, Any]) -> Any:
    """Nests arrays in plain dicts, and leaves out the empty ones, which Orbax can't store."""
    return nest({name: array for name, array in arrays.items() if array.size})


def _differing(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    return [name for name in {**wanted, **stored} if stored.get(name) != wanted.get(name)]
