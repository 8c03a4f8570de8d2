"""Class names: those in a model's config, ImageNet's, and matching a data set's to a model's."""

import collections
import functools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from vit_jax.errors import UserError, abridged
from vit_jax.names import fold

_LOG = logging.getLogger(__name__)


@functools.cache
def imagenet() -> dict[str, str]:
    """From WordNet id to words, for ImageNet-1k's classes in their usual order."""
    lines = Path(__file__).with_name("imagenet_labels.txt").read_text("utf-8").splitlines()
    return dict(line.split(" ", 1) for line in lines if not line.startswith("#"))


def names_in_order(names: Mapping[str, str] | Sequence[str] | None) -> tuple[str, ...] | None:
    """The names in a config.json, or None if it has only placeholders such as LABEL_0."""
    if isinstance(names, Mapping):
        names = [names[str(index)] for index in range(len(names))]
    if not names or all(re.fullmatch(r"LABEL_\d+", str(name)) for name in names):
        return None
    return tuple(map(str, names))


def match_classes(
    classes: Sequence[str], labels: Sequence[str] | None, num_classes: int, *, ordered: bool
) -> list[int]:
    """For each of a data set's classes, the model's output that has its name.

    Args:
      classes: the data set's class names.
      labels: the model's, if it has any.
      num_classes: the model's number of outputs.
      ordered: whether the data set fixes its classes' order, as TFDS does and folders do not.
    """
    if labels is not None and tuple(labels) == tuple(classes):
        return list(range(num_classes))
    if labels is None and ordered and len(classes) == num_classes:
        _LOG.warning("The model has no class names, so it is taken to follow the data's order.")
        return list(range(num_classes))

    tiers = _spellings(labels or [str(index) for index in range(num_classes)])
    found = {name: next((t[fold(name)] for t in tiers if fold(name) in t), []) for name in classes}
    if unknown := [name for name in classes if not found[name]]:
        known = f"its classes are {abridged(labels)}" if labels else "it knows classes by number"
        raise UserError(
            f"The model has no class called {abridged(unknown)} ({known}); "
            "rename the data's classes, or fine-tune the model on them."
        )
    for name, outputs in found.items():
        if len(outputs) > 1:
            raise UserError(f"The class {name!r} matches several of the model's: {outputs}.")
    return [found[name][0] for name in classes]


def require_same_order(classes: Sequence[str], labels: Sequence[str] | None) -> None:
    """For label maps, whose classes go by number. Only a name's first synonym is compared."""
    if not labels or any(all(map(str.isdecimal, names)) for names in (classes, labels)):
        return
    data, model = ([fold(x.split(",")[0].strip()) for x in names] for names in (classes, labels))
    others = [name for name, label in zip(data, model, strict=True) if name != label]
    if moved := [name for name in others if name in model]:
        raise UserError(
            f"The data and the model give {abridged(moved)} different numbers. The model's order "
            f"is {abridged(labels)}; number the label maps like that, or fine-tune it on them."
        )
    if others:
        _LOG.warning("The model has no %s, so classes are matched by number.", abridged(others))


def _spellings(labels: Sequence[str]) -> list[dict[str, list[int]]]:
    """The outputs that a name may mean: by whole name or WordNet id, and else by synonym."""
    whole, synonyms = collections.defaultdict(list), collections.defaultdict(list)
    for index, label in enumerate(labels):
        whole[fold(label)].append(index)
        words = {fold(word) for word in label.split(",")}
        for spelling in words | {word.replace(" ", "_") for word in words}:
            synonyms[spelling].append(index)
    if _is_imagenet(labels):
        whole |= {wordnet_id: [index] for index, wordnet_id in enumerate(imagenet())}
    return [whole, synonyms]


def _is_imagenet(labels: Sequence[str]) -> bool:
    """Published lists differ in a few spellings, so nearly all of the first words must agree."""
    pairs = zip(labels, imagenet().values(), strict=False)
    agreeing = sum(fold(a.split(",")[0]) == fold(b.split(",")[0]) for a, b in pairs)
    return len(labels) == 1000 and agreeing >= 990
