"""Reads YOLO's layout: a text file of boxes or polygons for each image."""

import itertools
import logging
from pathlib import Path

from vit_jax.data.dense import boxes, headers
from vit_jax.data.dense.class_names import require_distinct
from vit_jax.data.dense.source import DenseDataset, Scene, Scenes, load_slices
from vit_jax.data.layouts import find_files
from vit_jax.data.layouts.yolo import yolo_labels
from vit_jax.data.layouts.yolo.yolo_config import Config, find_config, resolve_path
from vit_jax.data.source import Address
from vit_jax.errors import UserError, abridged

_LOG = logging.getLogger(__name__)

_UNREADABLE_SIZE = (640, 640)  # A damaged image keeps its place until the loader reports it.


class Yolo(DenseDataset):
    """A YOLO data set. An image with no label file has no objects."""

    layout = "YOLO"

    def __init__(self, config: Config) -> None:
        self._config, self.split_names = config, list(config.splits)
        self.only_file = find_files.aliased_split(config.splits)
        self._loaded: dict[str, list[Scene]] = {}

    def split(self, spec: str) -> Scenes:
        """Returns a split, after reading its label files and its images' headers."""
        scenes = load_slices(spec, self.split_names, self._scenes)
        return boxes.make_split(spec, scenes, dict(enumerate(self._config.classes)))

    def _scenes(self, split: str) -> list[Scene]:
        if split in self._loaded:
            return self._loaded[split]
        config, (images, labels) = self._config, self._find_files(split)
        counts = len(config.classes), config.keypoint_numbers
        rows = [yolo_labels.read_rows(labels[x], *counts) if x in labels else [] for x in images]
        if not config.has_polygons and yolo_labels.look_like_poses([*itertools.chain(*rows)]):
            raise UserError(
                f"The rows of {split}, as in {next(iter(labels.values()))}, could be poses or "
                "polygons; give data.yaml the poses' kpt_shape, or the line `task: segment`."
            )
        scenes, sizes = [], headers.map_files(headers.upright_size, images)
        for image, own_rows, size in zip(images, rows, sizes, strict=True):
            size = size or _UNREADABLE_SIZE
            objects = [x for row in own_rows if (x := yolo_labels.to_annotation(row, size))]
            fields = {"image_id": boxes.image_id_of(image), "objects": objects}
            scenes.append(Scene.of_file(image, size, is_measured=True, **fields))
        scenes = boxes.drop_repeats(scenes, sum(map(len, rows)), split)
        so_far = itertools.chain(scenes, *self._loaded.values())
        used = {x["category_id"] for scene in so_far for x in scene.objects}
        require_distinct({n: config.classes[n] for n in sorted(used)}, config.file)
        return self._loaded.setdefault(split, scenes)

    def _find_files(self, split: str) -> tuple[list[Path], dict[Path, Path]]:
        """Returns a split's images, and the label file of each image that has one."""
        images: list[Path] = []
        folders, roots = [], self._config.roots
        for written in self._config.splits[split]:
            if not (path := resolve_path(written, roots)):
                raise UserError(
                    f"{self._config.file} names {written}, which is not in {roots[0]}. Correct or "
                    "remove that line."
                )
            if path.is_dir():
                folders.append(find_files.subfolders(path).get("images", path))
                images += find_files.images_under(folders[-1]).values()
            else:
                images += _read_image_list(path, roots)
        images = list(dict.fromkeys(images))
        labels = yolo_labels.find_label_files(images)
        if images and not labels:
            raise UserError(
                f"No image of {split} has a label file. That of {images[0]} would be "
                f"{images[0].stem}.txt, under labels/ in place of images/, or beside it."
            )
        if bare := [str(image) for image in images if image not in labels]:
            if orphans := [str(x) for x in yolo_labels.find_orphans(images, folders)]:
                raise UserError(
                    f"There is no image for the labels in {abridged(orphans, 3)}, and no label "
                    f"file for {abridged(bare, 3)}. Give each label file its image's name and "
                    "subfolder, or remove it if its image is gone."
                )
            _LOG.info("%d image(s) of %s have no label file, so no objects.", len(bare), split)
        return images, labels


def _read_image_list(path: Path, roots: list[Path]) -> list[Path]:
    """Reads an image's path from each line. A `#` starts a comment, unless the line is a file."""
    images, missing = [], []
    for number, line in find_files.read_lines(path).items():
        image = resolve_path(line, [path.parent, *roots])
        if image and not image.is_dir():
            images.append(image)
        elif not line.startswith("#"):
            missing.append(f"{line} (line {number})")
    if missing:
        raise UserError(f"{path} lists images that are not there: {abridged(missing, 3)}.")
    return images


def open_layout(address: Address) -> Yolo | None:
    """Opens a data.yaml or an obj.data, or a folder with one of them or with a list of classes."""
    if address.path.suffix.lower() in (".yaml", ".yml") and not address.path.exists():
        raise UserError(f"There is no file {address.name}.")
    if address.is_tfds or not (config := find_config(address.path)):
        return None
    if address.image_folder:
        raise UserError(f"Remove image_folder: {config.file} says where YOLO's images are.")
    return Yolo(config)
