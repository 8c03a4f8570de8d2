"""The folder of pictures that `predict --out` writes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image

from vit_jax.io.outputs import OutputFolder


class Gallery:
    """A picture has its image's whole name, in the subfolders that tell the images apart."""

    def __init__(
        self, output: OutputFolder, images: Sequence[Path], endings: Sequence[str]
    ) -> None:
        """Refuses if any picture would replace a user's file. `endings` are as in `add`."""
        places = {str(path): Path(os.path.abspath(path)) for path in images}  # noqa: PTH100
        top = os.path.commonpath([place.parent for place in places.values()])
        self._stems = {name: place.relative_to(top).as_posix() for name, place in places.items()}
        self._output, self._added, self._published = output, 0, 0
        output.claim(stem + ending for stem in self._stems.values() for ending in endings)

    def add(self, file: str, pictures: Mapping[str, Image.Image]) -> None:
        """Saves one image's pictures. The keys are the endings of their names."""
        stem = self._output.scratch / self._stems[file]
        stem.parent.mkdir(parents=True, exist_ok=True)
        for ending, picture in pictures.items():
            picture.save(stem.with_name(stem.name + ending))
        self._added += 1
        # Publishing rewrites the folder's record, so it is done less often as that grows.
        if self._added > self._published * 1.05:
            self._output.publish()
            self._published = self._added
