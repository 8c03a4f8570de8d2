"""Images, each with a label map: a PNG that gives the class of every pixel."""

import contextlib
import functools
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from vit_jax.data.dense import headers
from vit_jax.data.dense.digests import label_map_digest
from vit_jax.data.dense.source import DenseDataset, Scene, Scenes, digest, selected
from vit_jax.data.layouts import find_files
from vit_jax.data.layouts.label_maps import class_tables, map_coding, map_files, map_folders
from vit_jax.data.layouts.label_maps.class_tables import ClassTable, read_table
from vit_jax.data.layouts.label_maps.map_coding import Coding, coding_of
from vit_jax.data.layouts.label_maps.map_files import Contents
from vit_jax.data.layouts.label_maps.map_folders import Files
from vit_jax.data.source import Address
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

_MANY_MAPS = 2000


class LabelMaps(DenseDataset):
    """Reads every map at the start. `model_classes` are those of a model that is to be scored."""

    layout = "label maps"

    def __init__(
        self,
        folder: Path,
        num_classes: int | None,
        ignore_label: int | None,
        class_table: str | None = None,
        model_classes: Sequence[str] | None = None,
    ) -> None:
        self._folder, self._splits = folder, self._splits_in(folder)
        self.only_file = find_files.only_split(self._splits)
        paths = sorted({path for files in self._splits.values() for path in files.maps.values()})
        if len(paths) > _MANY_MAPS:
            _LOG.info("Reading the %d label maps, to see what they hold.", len(paths))
        self._contents = {x.path: x for x in headers.of_each(_if_readable, paths) if x}
        if paths and not self._contents:
            map_files.contents_of(paths[0])
        maps = [*self._contents.values()]

        has_names = not all(map(str.isdecimal, model_classes or ()))
        table = read_table(Path(class_table).expanduser()) if class_table else None
        coding = None if table or has_names else self._by_number(maps, num_classes, ignore_label)
        table = table or (None if coding else self._own_table(maps))
        self._coding = coding or self._coding_of(maps, table, num_classes, ignore_label)
        self.classes, self.ignore_label = self._coding.classes, self._coding.ignore_label
        self._refuse_label_mapping()
        if has_names and not self._coding.table:
            self._require_class_numbers(maps)
        # A model with many classes may well be scored on a few maps that show only one of them.
        if model_classes is None or len(self.classes) <= 2:
            _require_one_foreground(maps, self._coding)
            _require_two_classes(maps, self._coding, folder)
        if model_classes is None and self.ignore_label is None and self._coding.by != "colour":
            for contents in maps:  # A value outside the classes needs a key, in any split.
                self._coding.labels_of(contents)

    @property
    def split_names(self) -> Collection[str]:
        """Those that have label maps."""
        return self._splits.keys()

    def split(self, spec: str) -> Scenes:
        """It is an error if any of its maps has a value that is no class."""
        pairs = selected(spec, self.split_names, lambda name: self._splits[name].pairs())
        scenes, labels_of = [], self._coding.labels_of
        maps = [self._contents.get(path) or map_files.contents_of(path) for _, path in pairs]
        if "[" not in spec and map_coding.is_black_and_white(maps):
            _require_two_classes(maps, self._coding, f"the split {spec}")
        for (image, path), contents in zip(pairs, maps, strict=True):
            read = functools.partial(map_files.read_labels, path, labels_of)
            labels = labels_of(contents)
            of_map = label_map_digest(zip(labels, contents.checksums, strict=True))
            fields = {"read_labels": read, "held": tuple({*labels}), "map_digest": of_map}
            scenes.append(Scene.of_file(image, contents.size, is_measured=False, **fields))
        fingerprint = digest(image.name for image, _ in pairs)
        return Scenes(spec, scenes, self.classes, fingerprint, ignore_label=self.ignore_label)

    def _splits_in(self, folder: Path) -> Mapping[str, Files]:
        return map_folders.splits_in(folder)

    def _coding_of(
        self, maps: list[Contents], table: ClassTable | None, count: int | None, ignored: int | None
    ) -> Coding:
        if table and table.path.name.lower() == class_tables.ADE20K:
            ignored = ignored or 0
        return coding_of(maps, table, count, ignored)

    def _by_number(
        self, maps: list[Contents], count: int | None, ignored: int | None
    ) -> Coding | None:
        """In ADE20K's layout, the two keys are enough, and come before any tool's table."""
        if not count or ignored is None or not map_folders.is_like_ade20k(self._folder):
            return None
        if not self._tables(class_tables.LISTS):
            with contextlib.suppress(UserError):
                coding = coding_of(maps, None, count, ignored)
                for contents in maps:
                    coding.labels_of(contents)
                return coding
        return None

    def _own_table(self, maps: list[Contents]) -> ClassTable | None:
        """The first that is there or, for maps in colours, the first that has colours."""
        first, needs_colours = None, map_coding.needs_colours(maps)
        for name in (*class_tables.LISTS, *class_tables.OF_TOOLS):
            if not (tables := [*map(read_table, self._tables([name]))]):
                continue
            if other := next((x for x in tables if x[1:] != tables[0][1:]), None):
                raise UserError(
                    f"{tables[0].path} and {other.path} differ; make the maps and the tables "
                    "agree, or name the right one with class_table."
                )
            if tables[0].colours or not needs_colours:
                return tables[0]
            first = first or tables[0]
        return first

    def _tables(self, names: Sequence[str]) -> list[Path]:
        """In the set's own folder, or else in those of its maps."""
        near = sorted({folder for files in self._splits.values() for folder in files.folders})
        for folders in ([self._folder], near):
            found = [find_files.first_of(find_files.files(x, *names), names) for x in folders]
            if any(found):
                return [*filter(None, found)]
        return []

    def _refuse_label_mapping(self) -> None:
        """Ultralytics' YAML can give the maps' values other meanings."""
        for path in find_files.all_files(self._folder, ".yaml", ".yml"):
            is_mapped = re.search(rb"(?m)^label_mapping *:", path.read_bytes())
            if is_mapped and not (self._coding.table and self._coding.table.values):
                raise UserError(
                    f"{path} has a label_mapping, which is not supported. Save the label maps with "
                    "the mapped values and remove that key, or give each value's class in a CSV "
                    "file with the columns `Pixel Value` and `Class`, and set class_table to it."
                )

    def _require_class_numbers(self, maps: list[Contents]) -> None:
        """With no table, a model that names its classes is scored only on plain class numbers."""
        has_colours = any(mark.level is None for x in maps for mark in x.marks)
        if has_colours or 0 < (self.ignore_label or 0) < len(self.classes):
            raise UserError(
                f"No table names the classes of the label maps in {self._folder}, and their values "
                "may not be the model's class numbers. Set --class_table to the table that the "
                "model was trained with, or to a text file with its class names in order."
            )


def _require_two_classes(maps: Sequence[Contents], coding: Coding, where: object) -> None:
    """Refuses binary masks whose foreground or background would be ignored."""
    values = sorted({getattr(mark, coding.by) for x in maps for mark in x.marks}, key=str)
    labels = [coding.labels[x] for x in values if x in coding.labels]
    if len(values) == len(labels) == 2 and labels.count(-1) == 1:
        raise UserError(
            f"The label maps in {where} hold only {values[0]} and {values[1]}, and ignoring "
            f"{coding.ignore_label} leaves one class. Leave head.ignore_label unset, or give "
            "eval an --ignore_label that the maps don't use."
        )


def _require_one_foreground(maps: Sequence[Contents], coding: Coding) -> None:
    """Refuses binary masks of which some have 1 for the foreground, and the others 255."""
    values = {x.path: {getattr(mark, coding.by) for mark in x.marks} for x in maps}
    is_mixed = set().union(*values.values()) - {0} == {1, 255} and coding.labels.get(255, -1) < 0
    if is_mixed and not any(x >= {1, 255} for x in values.values()):
        one, other = (next(path for path in values if n in values[path]) for n in (1, 255))
        raise UserError(
            f"Some label maps mark pixels with 1, as {one} does, and the others with 255, as "
            f"{other} does. If both are the foreground, save them all alike. If 255 marks no "
            "class, save it as 254 and set head.ignore_label=254."
        )


def open_layout(address: Address) -> LabelMaps:
    """Any folder."""
    keys = address.num_classes, address.ignore_label, address.class_table, address.model_classes
    return LabelMaps(address.path, *keys)


def _if_readable(path: Path) -> Contents | None:
    with contextlib.suppress(UserError):  # A split that uses it will say why.
        return map_files.contents_of(path)
    return None
