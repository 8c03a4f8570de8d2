"""vit-jax embed --model=SOURCE --out=FILE.npz FILE_OR_FOLDER...

Writes the vector that the model's head reads for each image: the array `embeddings`, and the name
of each row's image in `files`.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import flags

import vit_jax
from vit_jax.cli.arguments import parse, shared_flags
from vit_jax.cli.compilation import use_cache
from vit_jax.errors import UserError
from vit_jax.io.console import progress_bar
from vit_jax.io.outputs import writing_file
from vit_jax.io.storage import Location, as_path, is_bucket, locate

_LOG = logging.getLogger(__name__)


def run(arguments: Sequence[str]) -> None:
    """Embeds the images, and writes the file whole or not at all."""
    values = shared_flags("model", "precision", "skip_unreadable", "merge_tokens", "overwrite")
    # Vectors are kept, and compared with those of other machines and libraries.
    values.set_default("precision", "float32")
    flags.DEFINE_string("out", None, "the .npz file to write.", flag_values=values)
    inputs = parse(values, arguments, __doc__, required=["model", "out"], positional=True)
    if not inputs:
        raise UserError("No images are named; give files or folders after the flags.")

    from vit_jax.data.layouts.listing import expand
    from vit_jax.models.summary import summary

    use_cache()
    paths, out = expand(inputs), locate(values.out)
    _check_out(out, as_path(values.model))
    with writing_file(out, "embed", overwrite=values.overwrite) as scratch:
        model = vit_jax.load(
            values.model, precision=values.precision, merge_tokens=values.merge_tokens
        )
        params, size = model.variables["params"], model.preprocessing.size
        _LOG.info("%s", summary(model.module, train=False, params=params, size=size))
        files, vectors = _embed_files(model, paths, values.skip_unreadable)
        with scratch.open("wb") as stream:
            np.savez(stream, allow_pickle=False, files=np.array(files), embeddings=vectors)
    _LOG.info("Wrote %s, with embeddings of shape %s.", out, vectors.shape)


def _check_out(out: Location, source: Location) -> None:
    if out.suffix.lower() != ".npz" or out.is_dir():
        raise UserError(f"--out must name a file that ends in .npz, and {out} is not one.")
    is_local = not (is_bucket(out) or is_bucket(source))
    if out == source or (is_local and out.exists() and source.exists() and out.samefile(source)):
        raise UserError(f"{out} holds the model itself; choose another --out.")


def _embed_files(
    model: "vit_jax.Model", paths: Sequence[Path], skip_unreadable: bool
) -> tuple[list[str], np.ndarray]:
    """Returns the names of the readable files, and an array with a row for each."""

    def on_unreadable(error: UserError) -> None:
        if not skip_unreadable:
            raise UserError(f"{error} Remove it, or pass --skip_unreadable.") from error
        _LOG.warning("%s It is left out.", error)

    files: list[str] = []
    with progress_bar("Embedding", len(paths)) as advance:
        for file, vector in model.embed_each(paths, on_unreadable):
            if not files:  # Filling one array takes half the memory of stacking a list.
                vectors = np.empty((len(paths), *vector.shape), np.float32)
            vectors[len(files)] = vector
            files.append(str(file))
            advance()
    if not files:
        raise UserError(f"None of the {len(paths)} images could be read.")
    return files, vectors[: len(files)]
