"""Finds the folders of images and of label maps, and pairs each image with its map."""

import collections
import re
from pathlib import Path
from typing import NamedTuple

from vit_jax.data.layouts import find_files, listing
from vit_jax.errors import UserError, abridged

_IMAGES = ("images", "image", "imgs", "img", "img_dir")
_MAPS = ("annotations", "masks", "mask", "labels", "ann_dir")
_MAP_FOLDER_ENDINGS = ("_labels", "_masks", "annot")  # As in `train_labels`.


class SplitFiles(NamedTuple):
    """A split's images and label maps, by their paths within their folders.

    Attributes:
      table_folders: where to look for a table of the classes.
      fault: the message, if the split can't be used.
    """

    images: dict[str, Path]
    maps: dict[str, Path]
    table_folders: tuple[Path, ...] = ()
    fault: str | None = None

    def is_mostly_paired(self) -> bool:
        """Returns whether most of the maps are named after an image."""
        images, maps = find_files.by_stem(self.images), find_files.by_stem(self.maps)
        suffix = _common_suffix(images, maps)
        return sum(stem + suffix in maps for stem in images) > len(maps) / 2

    def pairs(self) -> list[tuple[Path, Path]]:
        """Returns each image with its label map, and refuses a file that has no partner."""
        if self.fault:
            raise UserError(self.fault)
        images, maps = find_files.by_stem(self.images), find_files.by_stem(self.maps)
        suffix = _common_suffix(images, maps)
        wanted = {stem + suffix for stem in images}
        if alone := [str(maps[stem]) for stem in maps if stem not in wanted]:
            raise UserError(f"There is no image for the label map {abridged(alone, 3)}.")
        if alone := [str(images[stem]) for stem in images if stem + suffix not in maps]:
            raise UserError(f"There is no label map for the image {abridged(alone, 3)}.")
        return [(images[stem], maps[stem + suffix]) for stem in sorted(images)]


def find_splits(folder: Path) -> dict[str, SplitFiles]:
    """Finds the splits that have label maps."""
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}.")
    subfolders = find_files.subfolders(folder)
    images, maps = find_files.first_of(subfolders, _IMAGES), _maps_folder(subfolders)
    if images and maps and find_files.subfolders(maps):
        return paired_splits(images, maps)
    splits = {}
    for whole_name, path in subfolders.items():
        name = whole_name.removesuffix("_images")
        if find_files.is_split(name):
            maps = find_files.first_of(subfolders, (name + x for x in _MAP_FOLDER_ENDINGS))
            if files := _from_two_folders(path, maps) if maps else _from_one_folder(path):
                splits[name] = files
    if not splits and (files := _from_one_folder(folder, nested=False)):
        splits = find_files.single_split(files)
    if not splits:
        raise UserError(
            f"{folder} needs the folders images/SPLIT and annotations/SPLIT, or SPLIT/images and "
            "SPLIT/masks, or X_mask.png beside each image, or VOC's SegmentationClass."
        )
    return splits


def paired_splits(images: Path, maps: Path) -> dict[str, SplitFiles]:
    """Returns the splits of a folder of images and one of maps, which may have a subfolder each."""
    beside, found = find_files.subfolders(images), find_files.subfolders(maps)
    splits = {name: _from_two_folders(beside.get(name), path) for name, path in found.items()}
    if any(map(find_files.is_split, splits)):
        return splits
    return find_files.single_split(_from_two_folders(images, maps)) | splits


def has_label_maps(folder: Path) -> bool:
    """Returns whether a folder has a map for most of the images of some split."""
    try:
        return any(split.is_mostly_paired() for split in find_splits(folder).values())
    except UserError:
        return False


def _common_suffix(images: dict[str, Path], maps: dict[str, Path]) -> str:
    """Returns what most maps add to their images' stems, such as `_mask`."""
    if images.keys() == maps.keys():
        return ""
    counts = collections.Counter(
        stem[cut:]
        for stem in maps
        for cut in range(len(stem), 0, -1)
        if stem[:cut] in images and not stem[cut:].isdigit()
    )
    return max(counts, key=lambda suffix: (counts[suffix], -len(suffix)), default="")


def _maps_folder(subfolders: dict[str, Path]) -> Path | None:
    """Returns the first usual folder that has images. `annotations` may hold only boxes."""
    candidates = (subfolders[name] for name in _MAPS if name in subfolders)
    return next((folder for folder in candidates if any(listing.names_under(folder))), None)


def _from_two_folders(images: Path | None, maps: Path) -> SplitFiles:
    found = find_files.images_under(images) if images else {}
    return SplitFiles(found, find_files.images_under(maps), (maps, maps.parent))


def _from_one_folder(folder: Path, *, nested: bool = True) -> SplitFiles | None:
    """Finds `images` and `masks` or, as Roboflow writes, `X_mask.png` beside each image."""
    subfolders = find_files.subfolders(folder)
    images, maps = find_files.first_of(subfolders, _IMAGES), _maps_folder(subfolders)
    if images and maps:
        return _from_two_folders(images, maps)
    named = find_files.images_under(folder) if nested or not subfolders else {}
    found = {x: path for x, path in named.items() if re.search(r"[_-]mask$", find_files.stem_of(x))}
    others = {name: path for name, path in named.items() if name not in found}
    return SplitFiles(others, found, (folder,)) if found and others else None
