"""Reads and writes the record of the images that a model has seen, in workdirs and exports."""

import base64
import io
import zipfile
from pathlib import Path

import numpy as np
import safetensors

from vit_jax.checkpoints import checkpoint, saved
from vit_jax.errors import UserError
from vit_jax.io.storage import Location
from vit_jax.ops.image_hashes import IMAGE_HASH
from vit_jax.weights.seen import SeenImages

SEEN_FILE = checkpoint.SEEN_FILE
INHERITED_FILE = "seen_before.npz"  # What the starting weights and the teacher had seen.

_KEY = "vit_jax_seen_images"
_COMMENT_BYTES = 2**16 - 1 - len(_KEY)


def read_file(path: Location) -> SeenImages | None:
    """Returns the record in one file, or None if there is no such file."""
    return SeenImages.from_bytes(path.read_bytes(), path) if path.exists() else None


def read_workdir(path: Location) -> SeenImages | None:
    """Returns the record of a workdir, given the workdir, its `best` or one of its checkpoints."""
    return read_file(saved.workdir_of(path) / SEEN_FILE) or _from_checkpoint(path)


def read_export(path: Path) -> SeenImages | None:
    """Returns the record in an exported `.npz` file or timm folder. Other weights have none."""
    file, contents = path / "model.safetensors" if path.is_dir() else path, b""
    if file.suffix.lower() == ".npz":
        with zipfile.ZipFile(file) as archive:
            comments = [member.comment for member in archive.infolist()]
        contents = b"".join(x[len(_KEY) :] for x in comments if x.startswith(_KEY.encode()))
    elif file.suffix.lower() == ".safetensors" and file.is_file():
        with safetensors.safe_open(file, "numpy") as tensors:
            contents = base64.b64decode((tensors.metadata() or {}).get(_KEY, ""))
    return SeenImages.from_bytes(contents, file) if contents else None


def safetensors_metadata(seen: SeenImages | None) -> dict[str, str] | None:
    """Returns the entry that holds a record in the header of a safetensors file."""
    most = 1_000_000  # The header may have 100 MB.
    return {_KEY: base64.b64encode(seen.sample(most).to_bytes()).decode()} if seen else None


def add_to_npz(archive: zipfile.ZipFile, seen: SeenImages) -> None:
    """Stores a record in the members' comments, since other loaders take a member for an array."""
    members = archive.infolist()
    room = len(members) * _COMMENT_BYTES
    while len(contents := seen.to_bytes()) > room and len(seen.trained):
        seen = seen.sample(len(seen.trained) // 2)
    for member, start in zip(members, range(0, len(contents), _COMMENT_BYTES), strict=False):
        member.comment = _KEY.encode() + contents[start : start + _COMMENT_BYTES]


def _from_checkpoint(path: Location) -> SeenImages | None:
    """Returns the record of a workdir that has none, or of a checkpoint that was copied out of one.

    Formats 1 to 4 have no record. At most they have digests of a sample of the training files, and
    of all the images that were trained on without labels.
    """
    workdir, step = saved.locate(path)
    checkpoints = saved.SavedRun(workdir, step)
    if record := read_file(
        checkpoints.folder / str(step or max(checkpoints.steps(), default=0)) / SEEN_FILE
    ):
        return record
    run = checkpoints.description()["run"] if checkpoints.steps() else {}
    if "fingerprint" not in run:
        return None
    digests = [int(digest, 16) for *_, digest in run.get("marks", ())]
    is_complete = len(digests) >= run.get("train_size", np.inf)
    if (unlabelled := saved.workdir_of(path) / "unlabelled.npy").exists():
        try:
            digests += np.load(io.BytesIO(unlabelled.read_bytes())).tolist()
        except (ValueError, EOFError) as error:
            raise UserError(f"{unlabelled} is damaged ({error}).") from error
    trained = np.zeros(len(digests), IMAGE_HASH)
    trained["digest"], trained["looks_alike"] = np.array(digests, np.uint64), True
    return SeenImages(trained, is_complete=is_complete, older_run=run)
