"""Reads images that each have a label map: a PNG that gives the class of every pixel."""

import contextlib
import functools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from vit_jax.data.dense import digests, headers
from vit_jax.data.dense.source import DenseDataset, Scene, Scenes, load_slices
from vit_jax.data.layouts import find_files
from vit_jax.data.layouts.label_maps import class_tables, map_coding, map_files, map_folders
from vit_jax.data.layouts.label_maps.class_tables import ClassTable, read_table
from vit_jax.data.layouts.label_maps.map_coding import Coding
from vit_jax.data.layouts.label_maps.map_files import Maps, MapSummary
from vit_jax.data.source import Address
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)


class LabelMaps(DenseDataset):
    """A folder of images and label maps. It reads every map at the start, to see what they mean.

    Args:
      num_classes, ignore_label, class_table: the config keys of those names.
      model_classes: the class names of a model that is to be scored, or None for training.
    """

    layout = "label maps"

    def __init__(
        self,
        folder: Path,
        num_classes: int | None,
        ignore_label: int | None,
        class_table: str | None = None,
        model_classes: Sequence[str] | None = None,
    ) -> None:
        self._folder, self._splits = folder, self._find_splits(folder)
        self.split_names = list(self._splits)
        self.only_file = find_files.aliased_split(self._splits)
        paths = sorted({path for files in self._splits.values() for path in files.maps.values()})
        if len(paths) > 2000:
            _LOG.info("Reading the %d label maps, to see what they hold.", len(paths))
        self._maps = {x.path: x for x in headers.map_files(_summarise_if_readable, paths) if x}
        if paths and not self._maps:
            map_files.summarise(paths[0])  # It raises the reason.
        maps = list(self._maps.values())

        model_has_names = not all(map(str.isdecimal, model_classes or ()))
        coding = None
        if not (class_table or model_has_names):
            coding = self._coding_from_keys(maps, num_classes, ignore_label)
        if not coding:
            given = read_table(Path(class_table).expanduser()) if class_table else None
            table = given or self._find_table(maps)
            coding = self._choose_coding(maps, table, num_classes, ignore_label)
        self._coding, self.classes, self.ignore_label = coding, coding.classes, coding.ignore_label

        _refuse_label_mapping(folder, coding)
        if model_has_names and not coding.table:
            _require_class_numbers(maps, coding, folder)
        # A model with many classes may well be scored on a few maps that show only one of them.
        if model_classes is None or len(self.classes) <= 2:
            _require_one_foreground(maps, coding)
            _require_two_classes(maps, coding, folder)
        if model_classes is None and self.ignore_label is None and coding.by != "colour":
            for summary in maps:  # A value outside the classes needs a key, in any split.
                coding.labels_of(summary)

    def split(self, spec: str) -> Scenes:
        """Returns a split, and refuses it if one of its maps has a value that is not a class."""
        pairs = load_slices(spec, self._splits, lambda name: self._splits[name].pairs())
        maps = [self._maps.get(path) or map_files.summarise(path) for _, path in pairs]
        is_whole_split = "[" not in spec  # A slice may well show only one class.
        if is_whole_split and map_coding.is_black_and_white(maps):
            _require_two_classes(maps, self._coding, f"the split {spec}")
        scenes = []
        for (image, path), summary in zip(pairs, maps, strict=True):
            read = functools.partial(map_files.read_labels, path, self._coding.labels_of)
            labels = self._coding.labels_of(summary)
            # The summary has a checksum of the region that each pixel value covers.
            of_map = digests.label_map_digest(zip(labels, summary.checksums, strict=True))
            scene = Scene.of_file(
                image,
                summary.size,
                is_measured=False,  # This is the map's size, so the image's is yet to be checked.
                read_labels=read,
                classes_present=tuple(set(labels)),
                map_digest=of_map,
            )
            scenes.append(scene)
        fingerprint = digests.digest(image.name for image, _ in pairs)
        return Scenes(spec, scenes, self.classes, fingerprint, ignore_label=self.ignore_label)

    def _find_splits(self, folder: Path) -> Mapping[str, map_folders.SplitFiles]:
        return map_folders.find_splits(folder)

    def _choose_coding(
        self, maps: Maps, table: ClassTable | None, count: int | None, ignored: int | None
    ) -> Coding:
        if table and table.path.name.lower() == class_tables.ADE20K:
            ignored = ignored or 0
        return map_coding.choose_coding(maps, table, count, ignored)

    def _coding_from_keys(
        self, maps: Maps, count: int | None, ignored: int | None
    ) -> Coding | None:
        """Numbers the classes if both keys are set and fit ADE20K's layout, with no classes.txt."""
        is_like_ade20k = {"images", "annotations"} <= find_files.subfolders(self._folder).keys()
        if count and ignored is not None and is_like_ade20k and not self._find(class_tables.LISTS):
            with contextlib.suppress(UserError):
                coding = map_coding.choose_coding(maps, None, count, ignored)
                for summary in maps:
                    coding.labels_of(summary)
                return coding
        return None

    def _find_table(self, maps: Maps) -> ClassTable | None:
        """Returns the data's first class table or, for maps in colours, its first with colours."""
        first, needs_colours = None, map_coding.needs_colours(maps)
        for name in (*class_tables.LISTS, *class_tables.OF_TOOLS):
            if not (tables := [read_table(path) for path in self._find([name])]):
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

    def _find(self, names: Sequence[str]) -> list[Path]:
        """Finds files with one of the names in the data's own folder, or else near its maps."""
        near = sorted({folder for files in self._splits.values() for folder in files.table_folders})
        for folders in ([self._folder], near):
            files = (find_files.files_by_name(folder, *names) for folder in folders)
            if found := [path for x in files if (path := find_files.first_of(x, names))]:
                return found
        return []


def open_layout(address: Address) -> LabelMaps:
    """Opens any folder. This is the last layout tried, so one without label maps is an error."""
    keys = address.num_classes, address.ignore_label, address.class_table, address.model_classes
    return LabelMaps(address.path, *keys)


def _summarise_if_readable(path: Path) -> MapSummary | None:
    with contextlib.suppress(UserError):  # A split that uses the map will report it.
        return map_files.summarise(path)
    return None


def _refuse_label_mapping(folder: Path, coding: Coding) -> None:
    """Refuses Ultralytics' `label_mapping`, unless a table says what each value means."""
    for path in find_files.list_files(folder, ".yaml", ".yml"):
        is_mapped = re.search(rb"(?m)^label_mapping *:", path.read_bytes())
        if is_mapped and not (coding.table and coding.table.values):
            raise UserError(
                f"{path} has a label_mapping, which is not supported. Save the label maps with "
                "the mapped values and remove that key, or give each value's class in a CSV "
                "file with the columns `Pixel Value` and `Class`, and set class_table to it."
            )


def _require_class_numbers(maps: Maps, coding: Coding, folder: Path) -> None:
    """Refuses maps whose values may not be the numbers of a model's named classes."""
    has_colours = any(value.grey is None for x in maps for value in x.values)
    if has_colours or 0 < (coding.ignore_label or 0) < len(coding.classes):
        raise UserError(
            f"No table names the classes of the label maps in {folder}, and their values "
            "may not be the model's class numbers. Set --class_table to the table that the "
            "model was trained with, or to a text file with its class names in order."
        )


def _require_two_classes(maps: Maps, coding: Coding, where: object) -> None:
    """Refuses binary masks whose foreground or background would be ignored."""
    values = sorted({getattr(value, coding.by) for x in maps for value in x.values}, key=str)
    labels = [coding.labels[x] for x in values if x in coding.labels]
    if len(values) == len(labels) == 2 and labels.count(-1) == 1:
        raise UserError(
            f"The label maps in {where} hold only {values[0]} and {values[1]}, and ignoring "
            f"{coding.ignore_label} leaves one class. Leave head.ignore_label unset, or give "
            "eval an --ignore_label that the maps don't use."
        )


def _require_one_foreground(maps: Maps, coding: Coding) -> None:
    """Refuses binary masks of which some have 1 for the foreground, and the others 255."""
    values = {x.path: {getattr(value, coding.by) for value in x.values} for x in maps}
    is_mixed = set().union(*values.values()) - {0} == {1, 255} and coding.labels.get(255, -1) < 0
    if is_mixed and not any(x >= {1, 255} for x in values.values()):
        one, other = (next(path for path in values if n in values[path]) for n in (1, 255))
        raise UserError(
            f"Some label maps mark pixels with 1, as {one} does, and the others with 255, as "
            f"{other} does. If both are the foreground, save them all alike. If 255 marks no "
            "class, save it as 254 and set head.ignore_label=254."
        )
