"""Finds a VTAB task's four splits, in a folder of list files or in TFDS."""

from pathlib import Path
from typing import NamedTuple

from vit_jax.config.settings import Settings
from vit_jax.data.layouts.list_files import SPLITS, ListDataset, find_lists
from vit_jax.data.source import Split
from vit_jax.errors import UserError
from vit_jax.io.storage import is_bucket
from vit_jax.transfer.vtab_tasks import VtabTask, find_task

TFDS = "tfds"


class MissingTaskError(UserError):
    """A task whose data is not there. The message has the remedy."""


class Source(NamedTuple):
    """A task's data.

    Attributes:
      departures: the ways in which it is known not to be the official data.
      doubts: what else a reader of its score should know.
    """

    name: str
    classes: tuple[str, ...]
    splits: dict[str, Split]
    departures: list[str]
    doubts: list[str]


def check_root(settings: Settings) -> None:
    """Refuses a `dataset` that can hold no task."""
    if is_bucket(settings.dataset or ""):
        raise UserError(
            f"VTAB can't read list files in a bucket; copy {settings.dataset} to a disk, or use "
            f"--config.dataset={TFDS} with --config.tfds_data_dir."
        )
    if settings.dataset != TFDS and not Path(settings.dataset or "").expanduser().is_dir():
        raise UserError(
            f"There is no folder {settings.dataset}; for VTAB, --config.dataset is the folder that "
            f"has a folder for each task, or {TFDS}."
        )


def open_task(task: VtabTask, settings: Settings) -> Source:
    """Checks all that can be checked without reading the images."""
    source = (_from_tfds if settings.dataset == TFDS else _from_lists)(task, settings)
    for name, official in task.official_sizes.items():
        if (size := source.splits[name].size) != official:
            source.departures.append(f"{name} has {size:,} images, not the official {official:,}")
    return source


def _from_lists(task: VtabTask, settings: Settings) -> Source:
    root = Path(settings.dataset or "").expanduser()
    candidates = [root.resolve(), *sorted(root.iterdir())]
    named = [path for path in candidates if find_task(path.name) == task and path.is_dir()]
    folders = [path for path in named if find_lists(path)]
    if len(folders) > 1:
        raise UserError(f"Both {folders[0]} and {folders[1]} may be this task; keep one.")
    if not folders:
        raise MissingTaskError(
            f"put {', '.join(f'{name}.txt' for name in SPLITS)} in "
            f"{named[0] if named else root / task.name}, or use --config.dataset={TFDS}."
        )
    dataset = ListDataset(folders[0], task.num_classes)
    return Source("list files", dataset.classes, {x: dataset.split(x) for x in SPLITS}, [], [])


def _from_tfds(task: VtabTask, settings: Settings) -> Source:
    from vit_jax.data.layouts.tfds import tfds_source  # It takes seconds to import.

    names, folder = [task.tfds, *filter(None, [task.newer])], settings.tfds_data_dir
    name = next((name for name in names if tfds_source.is_prepared(name, folder)), None)
    if not (name or settings.download):
        by_hand = "download its files into --config.tfds_manual_dir, as TFDS's catalog says, and "
        raise MissingTaskError(
            f"{by_hand if task.manual else ''}pass --config.download to prepare {names[-1]}, "
            "or name its place with --config.tfds_data_dir, or use --config.dataset=FOLDER."
        )
    rule = tfds_source.LabelRule(task.feature, task.label_of, task.num_classes)
    dataset = tfds_source.TfdsDataset(name or names[-1], folder, settings.tfds_manual_dir, rule)

    departures, cut, sizes = [], task.cut, dataset.split_sizes
    if absent := {"train", cut.split if cut else "validation"} - sizes.keys():
        raise UserError(f"{dataset.full_name} lacks the split {min(absent)}; prepare it again.")
    if cut and sizes[cut.split] != cut.official_size:
        departures.append(
            f"TFDS's {cut.split} has {sizes[cut.split]:,} images, "
            f"not the official {cut.official_size:,}"
        )
    doubt = f"VTAB uses {task.tfds}, and the order of {dataset.full_name} may differ"
    doubts = [doubt] if (name or names[-1]) != task.tfds else []
    splits = {split: dataset.split(spec) for split, spec in task.slices(sizes).items()}
    return Source(dataset.full_name, dataset.classes, splits, departures, doubts)
