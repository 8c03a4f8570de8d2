"""What the pixels of label maps mean. It is decided once, from all the maps of a set."""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from vit_jax.data.layouts.label_maps.class_tables import ClassTable
from vit_jax.data.layouts.label_maps.map_files import Contents, Mark
from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

_LOG = logging.getLogger(__name__)

_VOID = ("unlabeled", "unlabelled", "void", "ignore", "ignored", "unknown")
_NO_CLASS = ("background", *_VOID)
_BLACK_AND_WHITE = {0, 255}
_NAME_A_TABLE = "name a table of the classes' colours, as `name,r,g,b`, with class_table"


@dataclasses.dataclass(frozen=True)
class Coding:
    """`labels` has the class, or -1, for each value of the field of a `Mark` that `by` names."""

    classes: tuple[str, ...]
    ignore_label: int | None
    by: Literal["number", "level", "colour"]
    labels: Mapping[Any, int]
    table: ClassTable | None = None

    def labels_of(self, contents: Contents) -> list[int]:
        """The class of each mark. It is an error if one has none."""
        labels = [self._label(mark, contents) for mark in contents.marks]
        if None in labels:
            fault = self._fault(contents.marks[labels.index(None)])
            raise UserError(f"{contents.path} {fault}.{_on_soft_edges([contents])}")
        return labels  # type: ignore[return-value]

    def _label(self, mark: Mark, contents: Contents) -> int | None:
        is_void = self.by == "colour" and mark.number == self.ignore_label == 255
        if is_void and contents.shows(mark._replace(number=254)):  # It is the palette's padding.
            return -1
        return self.labels.get(getattr(mark, self.by), -1 if is_void else None)

    def _fault(self, mark: Mark) -> str:
        if self.table and self.by == "colour":
            return f"has the colour {mark.colour}, which {self.table.path} does not list"
        if (value := getattr(mark, self.by)) is None:
            return f"is in colours, such as {mark.colour}; {_NAME_A_TABLE}"
        known = sorted({*self.labels} - {x for x, label in self.labels.items() if label < 0})
        has_gaps = not known or known[-1] - known[0] > len(known)
        classes = abridged([*map(str, known)]) if has_gaps else f"{known[0]} to {known[-1]}"
        fault = f"has the label {value}, but the classes are {classes}"
        if self.ignore_label is None:
            return f"{fault}; if it marks no class, set head.ignore_label, or eval's --ignore_label"
        return f"{fault} and the ignored label is {self.ignore_label}"


def first_label(ignore_label: int | None) -> int:
    """The value that stands for the first class in a label map."""
    return int(ignore_label == 0)


def needs_colours(maps: Sequence[Contents]) -> bool:
    """Whether the maps mean nothing without a table of colours."""
    if any(x.kind == "colours" for x in maps):
        return True
    return bool(_clash(maps)) and any(x.level is None for x in _marks(maps))


def is_black_and_white(maps: Sequence[Contents]) -> bool:
    """Whether they show nothing else, and some white."""
    levels = {mark.level for mark in _marks(maps)}
    return 255 in levels and levels <= _BLACK_AND_WHITE


def coding_of(
    maps: Sequence[Contents], table: ClassTable | None, count: int | None, ignored: int | None
) -> Coding:
    """`count` is the number of classes, if the user or a model gives it."""
    rows = dict(zip(table.values, table.names, strict=True)) if table and table.values else {}
    classes = tuple(name for value, name in rows.items() if value != ignored)
    if table and not rows:
        classes = table.names
    if table and count not in (None, len(classes)):
        raise UserError(f"{table.path} names {len(classes)} classes, and the model has {count}.")
    count, first = count or len(classes), first_label(ignored)
    if not count and is_black_and_white(maps):
        count = 2
    values = [x for x in rows if x != ignored] or range(first, first + count)
    labels: dict[Any, int] = {value: label for label, value in enumerate(values)}

    if void := [(value, x) for value, x in rows.items() if fold(x) in _VOID and value != ignored]:
        _LOG.info("%r is a class like any other; head.ignore_label=%d ignores it.", *void[0][::-1])
    if table and table.colours:
        colours = dict(zip(table.colours, table.values, strict=True))
        is_grey = all(x.colour == (x.number,) * 3 for x in _marks(maps))
        strays = [x for x in _marks(maps) if x.colour not in colours and x.number != ignored]
        if not (is_grey and strays):  # Otherwise the maps hold the rows' numbers.
            labels = {colour: labels.get(value, -1) for colour, value in colours.items()}
            return Coding(classes, ignored, "colour", labels, table)

    may_be_binary = count in (0, 2) and ignored not in _BLACK_AND_WHITE
    known = {*labels} | (_BLACK_AND_WHITE if may_be_binary and ignored is None else set())
    by = _reading(maps, known, ignored)
    found = {getattr(mark, by) for mark in _marks(maps)} - {ignored}
    if may_be_binary and 255 in found and found <= _BLACK_AND_WHITE:
        _LOG.info("The label maps are black and white: 0 is the first class, and 255 the second.")
        return Coding(classes or ("0", "1"), ignored, by, {0: 0, 255: 1, ignored: -1}, table)
    if not count:
        raise UserError(_how_many(maps, found))
    if first and count < 255 and 255 not in labels:  # mmsegmentation ignores 255 in ADE20K too.
        labels[255] = -1
    may_start_at_zero = not rows and count not in found  # A list that starts at 1 ends at `count`.
    if first and table and may_start_at_zero and fold(classes[0]).strip("_ ") in _NO_CLASS:
        raise UserError(
            f"The label 0 is ignored, so {classes[0]!r} in {table.path} would name the label 1. If "
            "it names the label 0, remove its line. Otherwise set class_table to a CSV file with "
            "the columns `Pixel Value` and `Class`."
        )
    classes = classes or tuple(map(str, values))
    return Coding(classes, ignored, by, labels | {ignored: -1}, table)


def _how_many(maps: Sequence[Contents], found: Collection[int | None]) -> str:
    if coloured := next((x for x in maps if x.kind == "colours"), None):
        return f"{coloured.path} is in colours; {_NAME_A_TABLE}."
    return (
        f"The label maps have the values {abridged([*map(str, sorted(x or 0 for x in found))], 12)}"
        ", and no file names their classes. Set --config.head.num_classes or class_table, and set "
        "--config.head.ignore_label to any value that marks no class."
    ) + _on_soft_edges(maps)


def _on_soft_edges(maps: Sequence[Contents]) -> str:
    levels = {mark.level for mark in _marks(maps)}
    may_be = levels > _BLACK_AND_WHITE and any(127 < (x or 0) < 255 for x in levels)
    return " If black and white masks have soft edges, round them to 0 and 255." * may_be


def _reading(
    maps: Sequence[Contents], known: set[int], ignored: int | None
) -> Literal["number", "level"]:
    """A palette is read as indices, unless it is only how a program packed a grey map."""
    levels, clash = {x.level for x in _marks(maps, "palette")}, _clash(maps)
    # Packing never gives one grey two indices.
    repeats = any(len({mark.colour for mark in x.marks}) < len(x.marks) for x in maps)
    if clash and (None in levels or repeats):
        raise UserError(f"The palettes of {clash}, so an index is no class; {_NAME_A_TABLE}.")
    unpacked = {mark.level for mark in _marks(maps, "grey")}
    if None in levels or repeats or not levels:
        return "number"
    # Black and white with an ignored 255 are two indices: one class alone would mean nothing.
    are_labels = levels <= known or (len(levels) > 2 and levels <= {*known, ignored})
    indices = {mark.number for mark in _marks(maps, "palette")}
    as_the_others = levels <= unpacked and not indices <= unpacked
    return "level" if clash or are_labels or as_the_others else "number"


def _clash(maps: Sequence[Contents]) -> str | None:
    """Two files in which an index has two colours, or a colour two indices."""
    seen: dict[object, tuple[Mark, Contents]] = {}
    for contents in (x for x in maps if x.kind == "palette"):
        for mark in contents.marks:
            for key in (mark.number, mark.colour):
                earlier, other = seen.setdefault(key, (mark, contents))
                # One palette may give two classes the same colour, as ADE20K's does.
                if earlier != mark and not (other.shows(mark) or contents.shows(earlier)):
                    return (
                        f"{other.path} and {contents.path} disagree: {earlier.number} is "
                        f"{earlier.colour} in one, and {mark.number} is {mark.colour} in the other"
                    )
    return None


def _marks(maps: Sequence[Contents], kind: str | None = None) -> set[Mark]:
    return {mark for x in maps if kind in (None, x.kind) for mark in x.marks}
