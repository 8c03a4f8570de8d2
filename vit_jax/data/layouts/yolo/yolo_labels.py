"""Pairing YOLO's images with their label files."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from vit_jax.data.layouts import find_files, listing
from vit_jax.errors import UserError
from vit_jax.names import fold


def label_files(images: Sequence[Path]) -> dict[Path, Path]:
    """Returns the label file of each image that has one: `x.txt` or `x.jpg.txt` for `x.jpg`."""
    by_folder: dict[Path, list[Path]] = {}
    for image in images:
        by_folder.setdefault(image.parent, []).append(image)
    found: dict[Path, Path] = {}
    for folder, own_images in by_folder.items():
        for place in _label_folders(folder):
            unpaired = [image for image in own_images if image not in found]
            found |= _paired(unpaired, find_files.all_files(place, ".txt"))
    return found


def lost_labels(images: Sequence[Path], folders: Iterable[Path]) -> list[Path]:
    """Returns the files of YOLO rows that belong to no image, near `images` or under `folders`."""
    near = {image.parent for image in images}
    files = {
        x for y in near for place in _label_folders(y) for x in find_files.all_files(place, ".txt")
    }
    for place in (x for folder in folders for x in _label_folders(folder)):
        files |= {*find_files.files_under(place, ".txt").values()}
    # A list may take only some of a folder's images, and the others keep their labels.
    files -= {*label_files([x for folder in near for x in listing.entries(folder)[1]]).values()}
    return sorted(filter(has_rows, files))


def has_rows(path: Path) -> bool:
    """Returns whether a text file has a line that starts as YOLO's rows do."""
    with path.open("rb") as file:
        return bool(re.search(rb"(?m)^\W*[.\d]+([ \t,]+[-+.e\d]+){4}", file.read(1000)))


def _paired(images: Sequence[Path], files: Sequence[Path]) -> dict[Path, Path]:
    """A file goes to the image with its exact name, and otherwise to one in another letter case."""
    exact = {path.stem: path for path in files}
    taken = {name for image in images for name in (image.stem, image.name)}
    folded = {fold(stem): path for stem, path in exact.items() if stem not in taken}
    stems, pairs = {image.stem for image in images}, {}
    for image in images:
        names = [image.stem] if image.name in stems else [image.stem, image.name]
        found = [path for x in names if (path := exact.get(x) or folded.get(fold(x)))]
        if len({*found}) > 1:
            raise UserError(f"{found[0]} and {found[1]} are both for {image}; remove one of them.")
        if found:
            pairs[image] = found[0]
    return pairs


def _label_folders(folder: Path) -> list[Path]:
    """Returns the folder that has `labels` in place of the last `images`, and then `folder`."""
    for above in (folder, *folder.parents):
        if above.name.lower() in ("images", "jpegimages"):
            labels = find_files.subfolders(above.parent).get("labels")
            if labels and (twin := labels / folder.relative_to(above)).is_dir():
                return [twin, folder]
            break
    return [folder]
