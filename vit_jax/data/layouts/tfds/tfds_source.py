"""Reads TFDS data sets from ArrayRecord or TFRecord files."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow_datasets as tfds
from google.protobuf import json_format
from tensorflow_datasets.core import example_parser, read_only_builder

from vit_jax.data import open_file_limit
from vit_jax.data.layouts.tfds.records import Records
from vit_jax.data.source import Address, Encoded, Split, no_such_split
from vit_jax.errors import NOT_IMPORTED, MissingExtraError, UserError, suggestion
from vit_jax.io import storage
from vit_jax.io.files import read_json

_LOG = logging.getLogger(__name__)

EXACT_NAMES = "class_names.json"  # `prepare` writes here any names that TFDS would alter.


class LabelRule(NamedTuple):
    """Says how to compute an image's class from one feature of its record."""

    feature: str
    label_of: Callable[[Any], int]
    num_classes: int


class Shards:
    """The records of any TFDS data set. Opening it downloads and prepares it if necessary."""

    def __init__(self, name: str, data_dir: str | None, manual_dir: str | None) -> None:
        self.info = _open_builder(name, data_dir, manual_dir).info
        self._format = self.info.file_format.value if self.info.file_format else "tfrecord"
        if self._format not in ("array_record", "tfrecord"):
            raise UserError(f"{name} is stored as {self._format}; prepare it as array_record.")
        parser = example_parser.ExampleParserNp(self.info.features.get_serialized_info())
        # Worker processes get this rather than `example`, so that they needn't load `info` again.
        self.parse = functools.partial(_parse_record, parser, str(self.info.data_dir))

    def records(self, spec: str) -> Records:
        """Returns a split's serialised records, as a sequence."""
        try:
            instructions = self.info.splits[spec].file_instructions
        except (KeyError, ValueError, AssertionError) as error:
            raise no_such_split(spec, list(self.info.splits)) from error
        present = {path.name for path in storage.as_path(self.info.data_dir).iterdir()}
        for part in instructions:
            if storage.as_path(part.filename).name not in present:
                raise UserError(
                    f"The shard {part.filename} is missing; prepare the data set again."
                )
        return Records(self._format, [(str(x.filename), x.skip, x.take) for x in instructions])

    def example(self, records: Records, index: int) -> Any:
        """Returns one record's features, with images still encoded."""
        return self.parse(records, index)

    def stored_at(self, spec: str) -> Callable[[], np.ndarray]:
        """Returns the function for a split's `Split.stored_at`."""
        takes = [part.take for part in self.info.splits[spec].file_instructions]
        return lambda: np.stack([np.repeat(range(len(takes)), takes), np.arange(sum(takes))], 1)


class TfdsDataset:
    """A TFDS data set with an `image` feature, and either a `label` feature or a `LabelRule`."""

    ordered = True
    problem = "single_label"
    layout = "TFDS shards"
    holds_out = False

    def __init__(
        self, name: str, data_dir: str | None, manual_dir: str | None, rule: LabelRule | None = None
    ) -> None:
        self._shards = Shards(name, data_dir, manual_dir)
        self._info = self._shards.info
        features = dict(self._info.features.items())
        key = rule.feature if rule else "label"
        has_names = isinstance(features.get(key), tfds.features.ClassLabel)
        has_image = isinstance(features.get("image"), tfds.features.Image)
        if not (has_image and (key in features if rule else has_names)):
            raise UserError(
                f"Classification needs the features image and {key}, and {name} has "
                f"{', '.join(features)}."
            )
        names = tuple(features[key].names) if has_names else ()
        if (exact := storage.as_path(self._info.data_dir) / EXACT_NAMES).exists():
            originals = read_json(exact)
            names = tuple(originals.get(name, name) for name in names)
        self._rule = rule = rule or LabelRule(key, int, len(names))
        numbers = tuple(map(str, range(rule.num_classes)))
        self.classes = names if len(names) == rule.num_classes else numbers
        self.full_name: str = self._info.full_name
        self.split_sizes = {name: x.num_examples for name, x in self._info.splits.items()}

    def split(self, spec: str) -> Split:
        """Returns a split. As in TFDS, a slice counts through the records in their stored order."""
        records, parse = self._shards.records(spec), self._shards.parse
        rule, name = self._rule, self._info.name

        def read_encoded(index: int) -> Encoded:
            example = parse(records, index)
            if (label := int(rule.label_of(example[rule.feature]))) < 0:
                raise UserError(
                    f"{name}'s split {spec!r} has images with no labels; choose another."
                )
            return Encoded(example["image"], f"{index} of {name}'s {spec}", label)

        fingerprint = f"{self._info.full_name} {spec} {len(records)}"
        split = Split.of_encoded(spec, len(records), read_encoded, fingerprint)
        return dataclasses.replace(split, stored_at=self._shards.stored_at(spec))

    def overlap(self, first: str, second: str) -> int:
        """Returns the number of images that two splits have in common."""
        parts = (self._info.splits[spec].file_instructions for spec in (first, second))
        return sum(
            max(min(a.skip + a.take, b.skip + b.take) - max(a.skip, b.skip), 0)
            for a, b in itertools.product(*parts)
            if a.filename == b.filename
        )

    @property
    def split_names(self) -> tuple[str, ...]:
        """The names of the splits that have labels."""
        return tuple(
            name
            for name, split in self._info.splits.items()
            if split.num_examples and self._first_label(name) >= 0
        )

    def evaluation_split(self) -> str:
        """Returns `test`, or `validation` if `test` is absent or, like ImageNet's, unlabelled."""
        for name in ("test", "validation"):
            if name in self.split_names:
                return name
        raise UserError(
            f"{self._info.name} has no labelled test or validation split; name slices, such as "
            "pp.train=train[:90%] and pp.test=train[90%:]."
        )

    def _first_label(self, spec: str) -> int:
        example = self._shards.parse(self._shards.records(spec), 0)
        return self._rule.label_of(example[self._rule.feature])


def open_layout(address: Address) -> TfdsDataset:
    """Opens a TFDS data set. This layout is tried last, so it raises and never returns None."""
    blank = None if address.needs_labels else LabelRule("image", lambda _: 0, 0)
    return TfdsDataset(*address.for_tfds, blank)


def is_prepared(name: str, data_dir: str | None) -> bool:
    """Returns whether a data set's files are on disk, in a version that the name allows."""
    with contextlib.suppress(tfds.core.DatasetNotFoundError):
        return bool(read_only_builder.builder_from_files(name, data_dir=data_dir))
    return False


def _parse_record(parser: Any, folder: str, records: Records, index: int) -> Any:
    try:
        return parser.parse_example(records[index])
    except (RuntimeError, IndexError) as error:  # ArrayRecord's complaints.
        open_file_limit.raise_if_exhausted(error)
        raise UserError(
            f"A shard in {folder} is cut off or damaged ({error}); prepare the data set again."
        ) from error


def _open_builder(name: str, data_dir: str | None, manual_dir: str | None) -> Any:
    """Returns a TFDS builder. Prepared files are opened read-only, which needs no network."""
    if (storage.as_path(name) / "dataset_info.json").exists():
        try:
            return tfds.builder_from_directory(name)
        except (json_format.ParseError, ValueError) as error:
            raise UserError(
                f"The description of the data set in {name} is damaged ({error}); prepare it again."
            ) from error
    try:
        return read_only_builder.builder_from_files(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        pass
    except ValueError as error:
        raise UserError(f"{name} is neither a folder nor a TFDS name.") from error

    known = tfds.list_builders(with_community_datasets=False)
    if name.partition(":")[0].partition("/")[0] not in known:
        hint = suggestion(name, known) or f" {NOT_IMPORTED}"
        raise UserError(f"{name} is neither a folder nor a TFDS name.{hint}")
    _LOG.info("Preparing %s with TFDS, which happens only once.", name)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            builder = tfds.builder(name, data_dir=data_dir, file_format="array_record")
            builder.download_and_prepare(
                download_config=tfds.download.DownloadConfig(manual_dir=manual_dir)
            )
    except Exception as error:  # Each builder fails in its own way.
        if isinstance(error, ImportError) and "tensorflow" in str(error).lower():
            raise MissingExtraError(f"Preparing {name}", "tensorflow") from error
        raise UserError(f"TFDS could not prepare {name}: {error}") from error
    return builder
