"""YOLO's text files of boxes or polygons, one for each image."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from vit_jax.data import listing
from vit_jax.data.dense import headers, places, yolo_rows
from vit_jax.data.dense.source import (
    DenseDataset,
    Scene,
    Scenes,
    image_id_of,
    of_objects,
    report_empty,
    selected,
)
from vit_jax.data.dense.yolo_config import Config, config_at, located
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

_LOG = logging.getLogger(__name__)

_UNREADABLE_SIZE = (640, 640)  # It keeps a damaged image's place until the loader reports it.


class Yolo(DenseDataset):
    """An image with no label file has no objects."""

    layout = "YOLO"

    def __init__(self, config: Config) -> None:
        self._config = config
        self._read: dict[str, list[Scene]] = {}
        self.only_file = places.only_split(config.splits)

    @property
    def split_names(self) -> Collection[str]:
        """Those that its files or its folders name."""
        return self._config.splits.keys()

    def split(self, spec: str) -> Scenes:
        """Reads every label file, and every image's header for its size."""
        scenes, classes = selected(spec, self.split_names, self._scenes), self._config.classes
        return of_objects(spec, scenes, dict(enumerate(classes)))

    def _scenes(self, split: str) -> list[Scene]:
        if split in self._read:
            return self._read[split]
        config, (images, labels) = self._config, self._files(split)
        shape = len(config.classes), config.keypoint_numbers
        rows = [yolo_rows.rows_in(path, *shape) if path else [] for path in labels]
        if not config.has_polygons and yolo_rows.look_like_poses([x for y in rows for x in y]):
            raise UserError(
                f"The rows of {split}, as in {next(filter(None, labels))}, could be poses or "
                "polygons; give data.yaml the poses' kpt_shape, or the line `task: segment`."
            )
        scenes, sizes = [], headers.of_each(headers.upright_size, images)
        for image, own_rows, size in zip(images, rows, sizes, strict=True):
            size = size or _UNREADABLE_SIZE
            objects = [x for row in own_rows if (x := yolo_rows.annotation_of(row, size))]
            fields = {"image_id": image_id_of(image), "objects": objects}
            scenes.append(Scene.of_file(image, size, is_measured=True, **fields))
        report_empty(sum(map(len, rows)) - sum(len(x.objects) for x in scenes), split)
        return self._read.setdefault(split, scenes)

    def _files(self, split: str) -> tuple[list[Path], list[Path | None]]:
        """The images, and each one's label file."""
        entries = [self._entry(written) for written in self._config.splits[split]]
        images = [*dict.fromkeys(image for entry in entries for image in self._images(entry))]
        in_folders = {folder: _label_files(folder) for folder in {x.parent for x in images}}
        labels = [in_folders[x.parent].get(x.stem) for x in images]
        taken = {*labels}  # The rest may have an image's name in another letter case.
        spare = {x: {*files.values()} - taken for x, files in in_folders.items()}
        folded = {(folder, fold(x.stem)): x for folder in spare for x in spare[folder]}
        pairs = zip(images, labels, strict=True)
        labels = [path or folded.get((x.parent, fold(x.stem))) for x, path in pairs]
        if images and not any(labels):
            raise UserError(
                f"No image of {split} has a label file. That of {images[0]} would be "
                f"{images[0].stem}.txt, under labels/ in place of images/, or beside it."
            )
        if backgrounds := labels.count(None):
            _LOG.info("%d image(s) of %s have no label file, so no objects.", backgrounds, split)
        if all(map(Path.is_dir, entries)):  # A list may well take only some of a folder.
            files = {path for paths in spare.values() for path in paths}
            if alone := sorted(str(x) for x in files - {*labels} if x.stem.lower() != "classes"):
                _LOG.warning("There is no image for the labels in %s.", abridged(alone, 3))
        return images, labels

    def _entry(self, written: str) -> Path:
        if not (path := located(written, self._config.tops)):
            file, top = self._config.file, self._config.tops[0]
            raise UserError(
                f"{file} names {written}, which is not in {top}. Correct or remove that line."
            )
        return path

    def _images(self, entry: Path) -> list[Path]:
        if entry.is_dir():
            return [*listing.images_under(places.subfolders(entry).get("images", entry))]
        lines, tops = places.lines_of(entry), [entry.parent, *self._config.tops]
        found = {number: located(line, tops) for number, line in lines.items()}
        if missing := [f"{lines[n]} (line {n})" for n, x in found.items() if not x or x.is_dir()]:
            raise UserError(f"{entry} lists images that are not there: {abridged(missing, 3)}.")
        return [*filter(None, found.values())]


def open_layout(address: Address) -> Yolo | None:
    """A data.yaml or an obj.data, or a folder with one of them or with a list of class names."""
    if address.path.suffix.lower() in (".yaml", ".yml") and not address.path.exists():
        raise UserError(f"There is no file {address.name}.")
    if address.is_tfds or not (config := config_at(address.path)):
        return None
    if address.image_folder:
        raise UserError(f"Nothing would read image_folder: {config.file} places YOLO's images.")
    return Yolo(config)


def _label_files(folder: Path) -> dict[str, Path]:
    """For a folder of images: those with `labels` for the last `images`, or else its own."""
    for candidate in (*_twins(folder), folder):
        if candidate.is_dir() and (found := places.all_files(candidate, ".txt")):
            return {path.stem: path for path in found}
    return {}


def _twins(folder: Path) -> Sequence[Path]:
    for above in (folder, *folder.parents):
        if above.name.lower() in ("images", "jpegimages"):
            labels = places.subfolders(above.parent).get("labels")
            return [labels / folder.relative_to(above)] if labels else []
    return []
