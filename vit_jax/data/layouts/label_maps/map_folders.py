"""Where images and their label maps lie, and which belongs to which."""

import collections
import re
from pathlib import Path
from typing import NamedTuple

from vit_jax.data.layouts import find_files, listing
from vit_jax.errors import UserError, abridged

_IMAGES = ("images", "image", "imgs", "img", "img_dir")
_MAPS = ("annotations", "masks", "mask", "labels", "ann_dir")


class Files(NamedTuple):
    """A split's images and maps, by their names within their folders, and the folders to search.

    `fault` says why the split can't be used, if it can't.
    """

    images: dict[str, Path]
    maps: dict[str, Path]
    folders: tuple[Path, ...] = ()
    fault: str | None = None

    def pairs(self) -> list[tuple[Path, Path]]:
        """Every image must have a label map, and every map an image."""
        if self.fault:
            raise UserError(self.fault)
        images, maps = find_files.by_stem(self.images), find_files.by_stem(self.maps)
        suffix = suffix_of(images, maps)
        wanted = {stem + suffix for stem in images}
        if alone := [str(maps[stem]) for stem in maps if stem not in wanted]:
            raise UserError(f"There is no image for the label map {abridged(alone, 3)}.")
        if alone := [str(images[stem]) for stem in images if stem + suffix not in maps]:
            raise UserError(f"There is no label map for the image {abridged(alone, 3)}.")
        return [(images[stem], maps[stem + suffix]) for stem in sorted(images)]


def splits_in(folder: Path) -> dict[str, Files]:
    """Those that have label maps."""
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}.")
    top = find_files.subfolders(folder)
    images, maps = find_files.first_of(top, _IMAGES), _maps_among(top)
    if images and maps and (found := find_files.subfolders(maps)):
        beside = find_files.subfolders(images)
        apart = {name: _apart(beside.get(name), path) for name, path in found.items()}
        is_split = any(map(find_files.is_split, found))
        return apart if is_split else find_files.unsplit(_apart(images, maps)) | apart
    splits = {}
    for whole_name, path in top.items():
        name = whole_name.removesuffix("_images")
        twin = find_files.first_of(top, (f"{name}{x}" for x in ("_labels", "_masks", "annot")))
        if find_files.is_split(name) and (files := _apart(path, twin) if twin else _within(path)):
            splits[name] = files
    if not splits and (files := _within(folder, with_splits=False)):
        splits = find_files.unsplit(files)
    if not splits:
        raise UserError(
            f"{folder} needs the folders images/SPLIT and annotations/SPLIT, or SPLIT/images and "
            "SPLIT/masks, or X_mask.png beside each image, or VOC's SegmentationClass."
        )
    return splits


def is_like_ade20k(folder: Path) -> bool:
    """Whether it has `images` and `annotations`."""
    return {"images", "annotations"} <= find_files.subfolders(folder).keys()


def suffix_of(images: dict[str, Path], maps: dict[str, Path]) -> str:
    """What most maps add to their images' stems, such as `_mask`."""
    if images.keys() == maps.keys():
        return ""
    counts = collections.Counter(
        stem[cut:]
        for stem in maps
        for cut in range(len(stem), 0, -1)
        if stem[:cut] in images and not stem[cut:].isdigit()
    )
    return max(counts, key=lambda suffix: (counts[suffix], -len(suffix)), default="")


def _maps_among(top: dict[str, Path]) -> Path | None:
    """`annotations` or `labels` may hold the boxes, beside `masks`."""
    return next((top[x] for x in _MAPS if x in top and any(listing.names_under(top[x]))), None)


def _apart(images: Path | None, maps: Path) -> Files:
    found = find_files.images_in(images) if images else {}
    return Files(found, find_files.images_in(maps), (maps, maps.parent))


def _within(folder: Path, *, with_splits: bool = True) -> Files | None:
    """`images` and `masks` or, as Roboflow writes, `X_mask.png` beside each image."""
    top = find_files.subfolders(folder)
    images, maps = find_files.first_of(top, _IMAGES), _maps_among(top)
    if images and maps:
        return _apart(images, maps)
    named = find_files.images_in(folder) if with_splits or not top else {}
    found = {x: path for x, path in named.items() if re.search(r"[_-]mask$", find_files.stem_of(x))}
    others = {name: path for name, path in named.items() if name not in found}
    return Files(others, found, (folder,)) if found and others else None
