"""The folder of pictures that `predict --out` writes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image

from vit_jax.errors import UserError
from vit_jax.files import replacing


class Gallery:
    """A picture has its image's whole name, in the subfolders that tell the images apart."""

    def __init__(self, folder: Path, images: Sequence[Path]) -> None:
        places = {str(path): Path(os.path.abspath(path)) for path in images}  # noqa: PTH100
        top = os.path.commonpath([place.parent for place in places.values()])
        self._stems = {name: folder / place.relative_to(top) for name, place in places.items()}
        if Path(top).resolve() == folder.resolve():
            raise UserError(f"{folder} holds the images themselves; choose another --out.")

    def add(self, file: str, pictures: Mapping[str, Image.Image]) -> None:
        """Saves one image's pictures. The keys are the endings of their names."""
        stem = self._stems[file]
        stem.parent.mkdir(parents=True, exist_ok=True)
        for ending, picture in pictures.items():
            with replacing(stem.with_name(stem.name + ending)) as scratch:
                picture.save(scratch)
