"""YOLO's text files of boxes or polygons, one for each image."""

import itertools
import logging
from collections.abc import Collection
from pathlib import Path

from vit_jax.data.dense import boxes, headers
from vit_jax.data.dense.class_names import require_distinct
from vit_jax.data.dense.source import (
    DenseDataset,
    Scene,
    Scenes,
    image_id_of,
    of_objects,
    selected,
)
from vit_jax.data.layouts import find_files, listing
from vit_jax.data.layouts.yolo import yolo_labels, yolo_rows
from vit_jax.data.layouts.yolo.yolo_config import Config, config_at, located
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged

_LOG = logging.getLogger(__name__)

_UNREADABLE_SIZE = (640, 640)  # It keeps a damaged image's place until the loader reports it.


class Yolo(DenseDataset):
    """An image with no label file has no objects."""

    layout = "YOLO"

    def __init__(self, config: Config) -> None:
        self._config = config
        self._read: dict[str, list[Scene]] = {}
        self.only_file = find_files.only_split(config.splits)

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
        empty = repeated = 0
        for image, own_rows, size in zip(images, rows, sizes, strict=True):
            size = size or _UNREADABLE_SIZE
            filled = [x for row in own_rows if (x := yolo_rows.annotation_of(row, size))]
            kept = boxes.without_repeats(filled)
            empty, repeated = (
                empty + len(own_rows) - len(filled),
                repeated + len(filled) - len(kept),
            )
            fields = {"image_id": image_id_of(image), "objects": kept}
            scenes.append(Scene.of_file(image, size, is_measured=True, **fields))
        boxes.report_left_out(empty, repeated, split)
        everything = itertools.chain(scenes, *self._read.values())
        used = {x["category_id"] for scene in everything for x in scene.objects}
        require_distinct({n: config.classes[n] for n in sorted(used)}, config.file)
        return self._read.setdefault(split, scenes)

    def _files(self, split: str) -> tuple[list[Path], list[Path | None]]:
        """The images, and each one's label file."""
        entries = [self._entry(written) for written in self._config.splits[split]]
        images = [*dict.fromkeys(image for entry in entries for image in self._images(entry))]
        found = yolo_labels.label_files(images)
        if images and not found:
            raise UserError(
                f"No image of {split} has a label file. That of {images[0]} would be "
                f"{images[0].stem}.txt, under labels/ in place of images/, or beside it."
            )
        if backgrounds := [str(image) for image in images if image not in found]:
            folders = [_image_folder(entry) for entry in entries if entry.is_dir()]
            if lost := [*map(str, yolo_labels.lost_labels(images, folders))]:
                raise UserError(
                    f"There is no image for the labels in {abridged(lost, 3)}, and no label file "
                    f"for {abridged(backgrounds, 3)}. Give each label file its image's name and "
                    "subfolder, or remove it if its image is gone."
                )
            count = len(backgrounds)
            _LOG.info("%d image(s) of %s have no label file, so no objects.", count, split)
        return images, [found.get(image) for image in images]

    def _entry(self, written: str) -> Path:
        if not (path := located(written, self._config.tops)):
            file, top = self._config.file, self._config.tops[0]
            raise UserError(
                f"{file} names {written}, which is not in {top}. Correct or remove that line."
            )
        return path

    def _images(self, entry: Path) -> list[Path]:
        if entry.is_dir():
            return [*listing.images_under(_image_folder(entry))]
        lines, tops = find_files.lines_of(entry), [entry.parent, *self._config.tops]
        found = {number: located(line, tops) for number, line in lines.items()}
        found = {
            n: x for n, x in found.items() if not lines[n].startswith("#") or (x and x.is_file())
        }
        if missing := [f"{lines[n]} (line {n})" for n, x in found.items() if not x or x.is_dir()]:
            raise UserError(f"{entry} lists images that are not there: {abridged(missing, 3)}.")
        return [*filter(None, found.values())]


def _image_folder(entry: Path) -> Path:
    return find_files.subfolders(entry).get("images", entry)


def open_layout(address: Address) -> Yolo | None:
    """A data.yaml or an obj.data, or a folder with one of them or with a list of class names."""
    if address.path.suffix.lower() in (".yaml", ".yml") and not address.path.exists():
        raise UserError(f"There is no file {address.name}.")
    if address.is_tfds or not (config := config_at(address.path)):
        return None
    if address.image_folder:
        raise UserError(f"Nothing would read image_folder: {config.file} places YOLO's images.")
    return Yolo(config)
