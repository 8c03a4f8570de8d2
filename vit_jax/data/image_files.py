"""Reading the image files that a user names for prediction."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.data import crops, listing
from vit_jax.data.decode import Pixels, UnreadableImageError, read_image

PathLike = str | os.PathLike[str]


def paths_of(files: PathLike | Iterable[PathLike]) -> list[Path]:
    """One file or folder, or several, as the images that they stand for."""
    return listing.expand([files] if isinstance(files, str | os.PathLike) else files)


def cropped(preprocessing: Preprocessing, path: Path) -> Pixels:
    """As a classifier sees it in evaluation."""
    return crops.render(crops.evaluation_view(read_image(path), preprocessing), preprocessing)


def read_each(
    paths: Sequence[Path],
    read: Callable[[Path], Pixels],
    on_unreadable: Callable[[UnreadableImageError], None] | None,
    at_once: int,
) -> Iterator[tuple[Path, Pixels]]:
    """In order, on threads. With `on_unreadable`, a bad image is passed over."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for first in range(0, len(paths), at_once):
            group = paths[first : first + at_once]
            for path, future in [(path, pool.submit(read, path)) for path in group]:
                try:
                    yield path, future.result()
                except UnreadableImageError as error:
                    if on_unreadable is None:
                        raise
                    on_unreadable(error)
