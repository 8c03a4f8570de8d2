"""Decides which class each pixel value means, once, from all the label maps of a data set."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, Literal

from vit_jax.data.layouts.label_maps.class_tables import ClassTable
from vit_jax.data.layouts.label_maps.map_files import Maps, MapSummary, PixelValue
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

_LOG = logging.getLogger(__name__)

_VOID_NAMES = ("unlabeled", "unlabelled", "void", "ignore", "ignored", "unknown")
_BACKGROUND_NAMES = ("background", *_VOID_NAMES)
_BLACK_AND_WHITE = {0, 255}
_NAME_A_TABLE = "name a table of the classes' colours, as `name,r,g,b`, with class_table"


@dataclasses.dataclass(frozen=True)
class Coding:
    """The meaning of label maps' pixels.

    Attributes:
      by: the attribute of a `PixelValue` that tells its class.
      labels: for each value of that attribute, the class's index, or -1 if it is ignored.
    """

    classes: tuple[str, ...]
    ignore_label: int | None
    by: Literal["number", "grey", "colour"]
    labels: Mapping[Any, int]
    table: ClassTable | None = None

    def labels_of(self, summary: MapSummary) -> list[int]:
        """Returns the class of each of a map's values, and refuses a value that has none."""
        labels = []
        for value in summary.values:
            label = self.labels.get(getattr(value, self.by))
            # An ignored index 255 may have a class's colour, if that colour pads the palette.
            is_void = self.by == "colour" and value.number == self.ignore_label == 255
            if is_void and (label is None or summary.palette_has(value._replace(number=254))):
                label = -1
            if label is None:
                raise UserError(f"{summary.path} {self._fault(value)}.{_soft_edge_hint([summary])}")
            labels.append(label)
        return labels

    def _fault(self, value: PixelValue) -> str:
        if self.table and self.by == "colour":
            return f"has the colour {value.colour}, which {self.table.path} does not list"
        if getattr(value, self.by) is None:
            return f"is in colours, such as {value.colour}; {_NAME_A_TABLE}"
        known = sorted(x for x, label in self.labels.items() if label >= 0)
        has_gaps = not known or known[-1] - known[0] >= len(known)
        classes = abridged([*map(str, known)]) if has_gaps else f"{known[0]} to {known[-1]}"
        fault = f"has the label {getattr(value, self.by)}, but the classes are {classes}"
        if self.ignore_label is None:
            return f"{fault}; if it marks no class, set head.ignore_label, or eval's --ignore_label"
        return f"{fault} and the ignored label is {self.ignore_label}"


def first_label(ignore_label: int | None) -> int:
    """Returns the value of the first class in a label map: 1 if 0 is ignored, and otherwise 0."""
    return int(ignore_label == 0)


def needs_colours(maps: Maps) -> bool:
    """Returns whether the maps mean nothing without a table of colours."""
    if any(x.kind == "colours" for x in maps):
        return True
    return bool(_find_palette_clash(maps)) and any(x.grey is None for x in _values(maps))


def is_black_and_white(maps: Maps) -> bool:
    """Returns whether the maps have some white, and nothing else but black."""
    return {value.grey for value in _values(maps)} - {0} == {255}


def choose_coding(
    maps: Maps, table: ClassTable | None, count: int | None, ignored: int | None
) -> Coding:
    """Decides what the maps mean, given any class table, number of classes and ignored label."""
    # The classes and their values: a table's own, or else counted from the first label.
    rows = dict(zip(table.values, table.names, strict=True)) if table and table.values else {}
    classes = tuple(name for value, name in rows.items() if value != ignored)
    if table and not rows:
        classes = table.names
    if table and count not in (None, len(classes)):
        raise UserError(f"{table.path} names {len(classes)} classes, and the model has {count}.")
    count = count or len(classes) or (2 if is_black_and_white(maps) else 0)
    first = first_label(ignored)
    values = [x for x in rows if x != ignored] or range(first, first + count)
    labels: dict[Any, int] = {value: label for label, value in enumerate(values)}
    if void := [(x, n) for n, x in rows.items() if fold(x) in _VOID_NAMES and n != ignored]:
        _LOG.info("%r is a class like any other; head.ignore_label=%d ignores it.", *void[0])

    # Maps in a table's colours. Grey maps with other colours hold the rows' values instead.
    if table and table.colours:
        is_grey = all(x.colour == (x.number,) * 3 for x in _values(maps))
        are_listed = all(x.colour in table.colours or x.number == ignored for x in _values(maps))
        if are_listed or not is_grey:
            labels = {x: labels.get(n, -1) for x, n in zip(table.colours, rows, strict=True)}
            return Coding(classes, ignored, "colour", labels, table)

    # Binary masks.
    no_class = {} if ignored is None else {ignored: -1}
    may_be_binary = count in (0, 2) and ignored not in _BLACK_AND_WHITE
    known = set(labels) | (_BLACK_AND_WHITE if may_be_binary and ignored is None else set())
    by = _index_or_grey(maps, known, ignored)
    found = {getattr(value, by) for value in _values(maps)} - {ignored}
    if may_be_binary and found - {0} == {255}:
        _LOG.info("The label maps are black and white: 0 is the first class, and 255 the second.")
        return Coding(classes or ("0", "1"), ignored, by, {0: 0, 255: 1} | no_class, table)

    # Class numbers.
    if not count and (coloured := [x.path for x in maps if x.kind == "colours"]):
        raise UserError(f"{coloured[0]} is in colours; {_NAME_A_TABLE}.")
    # Once the ignored value is stated, values with no gap can only be classes. Soft edges leave
    # gaps, or run up to white.
    are_numbered = found == {*range(first, first + len(found))} and 1 < len(found) < 254
    if not count and ignored is not None and are_numbered:
        return choose_coding(maps, table, len(found), ignored)
    if not count:
        raise UserError(
            f"The label maps have the values {abridged([*map(str, sorted(found))], 12)}, and no "
            "file names their classes. Set --config.head.num_classes or class_table, and set "
            f"--config.head.ignore_label to any value that marks no class.{_soft_edge_hint(maps)}"
        )
    if first and count < 255 and 255 not in labels:  # mmsegmentation ignores 255 in ADE20K too.
        labels[255] = -1
    may_start_at_zero = not rows and count not in found  # A list that starts at 1 ends at `count`.
    if first and table and may_start_at_zero and fold(classes[0]).strip("_ ") in _BACKGROUND_NAMES:
        raise UserError(
            f"The label 0 is ignored, so {classes[0]!r} in {table.path} would name the label 1. If "
            "it names the label 0, remove its line. Otherwise set class_table to a CSV file with "
            "the columns `Pixel Value` and `Class`."
        )
    return Coding(classes or tuple(map(str, values)), ignored, by, labels | no_class, table)


def _soft_edge_hint(maps: Maps) -> str:
    greys = {value.grey for value in _values(maps)}
    if greys > _BLACK_AND_WHITE and any(127 < (x or 0) < 255 for x in greys):
        return " If black and white masks have soft edges, round them to 0 and 255."
    return ""


def _index_or_grey(maps: Maps, known: set[int], ignored: int | None) -> Literal["number", "grey"]:
    """Chooses a palette's indices, unless the palette is only how a program packed a grey map."""
    greys, clash = {x.grey for x in _values(maps, "palette")}, _find_palette_clash(maps)
    # Packing gives only greys, and never two indices to one grey.
    has_repeats = any(len({value.colour for value in x.values}) < len(x.values) for x in maps)
    if None in greys or has_repeats or not greys:
        if clash:
            raise UserError(f"The palettes of {clash}, so an index is no class; {_NAME_A_TABLE}.")
        return "number"
    # Black and white with an ignored 255 are two indices: one class alone would mean nothing.
    are_labels = greys <= known or (len(greys) > 2 and greys <= {*known, ignored})
    unpacked = {value.grey for value in _values(maps, "grey")}
    indices = {value.number for value in _values(maps, "palette")}
    match_other_maps = greys <= unpacked and not indices <= unpacked
    return "grey" if clash or are_labels or match_other_maps else "number"


def _find_palette_clash(maps: Maps) -> str | None:
    """Describes two maps in which an index has two colours, or a colour two indices, if any."""
    seen: dict[object, tuple[PixelValue, MapSummary]] = {}
    for summary in (x for x in maps if x.kind == "palette"):
        for value in summary.values:
            for key in (value.number, value.colour):
                old, other = seen.setdefault(key, (value, summary))
                # One palette may give two classes the same colour, as ADE20K's does.
                if old != value and not (other.palette_has(value) or summary.palette_has(old)):
                    return (
                        f"{other.path} and {summary.path} disagree: {old.number} is {old.colour} "
                        f"in one, and {value.number} is {value.colour} in the other"
                    )
    return None


def _values(maps: Maps, kind: str | None = None) -> set[PixelValue]:
    return {value for x in maps if kind in (None, x.kind) for value in x.values}
