"""Class names: those in a model's config, ImageNet's, and matching a data set's to a model's."""

import collections
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from vit_jax.errors import UserError, abridged
from vit_jax.names import fold


@functools.cache
def imagenet() -> dict[str, str]:
    """Returns ImageNet-1k's class names by WordNet id, in their usual order."""
    lines = Path(__file__).with_name("imagenet_labels.txt").read_text("utf-8").splitlines()
    return dict(line.split(" ", 1) for line in lines if not line.startswith("#"))


def names_in_order(names: Mapping[str, str] | Sequence[str] | None) -> tuple[str, ...] | None:
    """Returns a config's class names in order, or None for placeholders such as LABEL_0."""
    if isinstance(names, Mapping):
        names = [names[str(index)] for index in range(len(names))]
    if not names or all(re.fullmatch(r"LABEL_\d+", str(name)) for name in names):
        return None
    return tuple(map(str, names))


def labels_for_order(order: str, num_classes: int) -> tuple[str, ...]:
    """Returns the labels that a source's `#class_order=` stands for.

    `numeric` and `text` name the outputs by numbers, sorted in that way. `data` gives placeholders,
    which match the classes of any data set in its own order.
    """
    numbers = tuple(map(str, range(num_classes)))
    orders = {
        "numeric": numbers,
        "text": tuple(sorted(numbers)),
        "data": tuple(f"output {number}" for number in numbers),
    }
    if order not in orders:
        raise UserError(f"class_order is {' or '.join(orders)}, not {order!r}.")
    return orders[order]


def match_classes(
    classes: Sequence[str], labels: Sequence[str] | None, num_classes: int, *, ordered: bool
) -> list[int]:
    """Returns, for each of a data set's classes, the model's output that has its name.

    Args:
      classes: the data set's class names.
      labels: the model's class names, if it has any.
      num_classes: the model's number of outputs.
      ordered: whether the data set numbers its classes itself, as TFDS does and folders do not.
    """
    in_data_order = (tuple(classes), labels_for_order("data", num_classes))
    if len(classes) == num_classes and tuple(labels or ()) in in_data_order:
        return list(range(num_classes))
    if labels is None and not ordered:
        _require_one_order(classes, num_classes)

    outputs_by_name = _outputs_by_name(labels or [str(index) for index in range(num_classes)])
    found = {name: outputs_by_name.get(fold(name), []) for name in classes}
    if unknown := [name for name in classes if not found[name]]:
        known = f"its classes are {abridged(labels)}" if labels else "it knows classes by number"
        raise UserError(
            f"The model has no class called {abridged(unknown)} ({known}); rename the data's "
            f"classes, or fine-tune the model on them. {_how_to_name(classes, num_classes)}"
        )
    for name, outputs in found.items():
        if len(outputs) > 1:
            raise UserError(f"The class {name!r} matches several of the model's: {outputs}.")
    return [found[name][0] for name in classes]


def known_classes(classes: Sequence[str], labels: Sequence[str] | None) -> dict[int, int]:
    """Maps each class that a model knows by name, and not by number, to that output's index."""
    outputs_by_name = _outputs_by_name(labels or ())
    found = (outputs_by_name.get(fold(x), []) if not x.isdecimal() else [] for x in classes)
    return {index: outputs[0] for index, outputs in enumerate(found) if len(outputs) == 1}


def require_same_order(classes: Sequence[str], labels: Sequence[str] | None) -> None:
    """Refuses label maps whose class names are not the model's, number for number.

    Two names agree if they share a synonym. Classes that have only numbers agree with any names.
    """
    if not labels or any(all(map(str.isdecimal, names)) for names in (classes, labels)):
        return
    if tuple(labels) == labels_for_order("data", len(labels)):
        return
    data, model = [*map(_synonyms, classes)], [*map(_synonyms, labels)]
    others = [index for index, words in enumerate(data) if words.isdisjoint(model[index])]
    if moved := [classes[n] for n in others if any(data[n] & words for words in model)]:
        raise UserError(
            f"The data and the model give {abridged(moved)} different numbers. The model's order "
            f"is {abridged(labels)}; number the label maps like that, or fine-tune it on them."
        )
    if others:
        pairs = [f"{classes[n]} for its {labels[n]}" for n in others]
        raise UserError(
            f"The data's classes are not the model's: the data has {abridged(pairs, 3)}. If these "
            "are other names for the same classes, end the model's source with #class_order=data."
        )


def _require_one_order(classes: Sequence[str], num_classes: int) -> None:
    """Refuses numbered classes whose outputs depend on how the model's trainer sorted them."""
    as_text = {name: index for index, name in enumerate(labels_for_order("text", num_classes))}
    names = [*map(fold, classes)]
    if as_text.keys() >= set(names) and any(as_text[name] != int(name) for name in names):
        raise UserError(
            "The model has no class names, and the data's numbered classes have two orders. End "
            "the model's source with #class_order=text if it was trained on them sorted as text "
            "(0, 1, 10, 11, 2), as torchvision's ImageFolder does, or with #class_order=numeric if "
            "class 2 is output 2, as in timm."
        )


def _how_to_name(classes: Sequence[str], num_classes: int) -> str:
    advice = "To name the model's outputs, end its source with #labels=FIRST,SECOND,..."
    if len(classes) != num_classes:
        return advice
    return f"{advice}, or with #class_order=data if their order is {abridged(classes, 3)}."


def _synonyms(label: str) -> set[str]:
    return {fold(word) for word in label.split(",")}


def _outputs_by_name(labels: Sequence[str]) -> dict[str, list[int]]:
    """Maps names to the outputs that they may mean. A whole label or WordNet id beats a synonym."""
    whole, synonyms = collections.defaultdict(list), collections.defaultdict(list)
    for index, label in enumerate(labels):
        whole[fold(label)].append(index)
        words = _synonyms(label)
        for spelling in words | {word.replace(" ", "_") for word in words}:
            synonyms[spelling].append(index)
    if _is_imagenet(labels):
        whole |= {wordnet_id: [index] for index, wordnet_id in enumerate(imagenet())}
    return {**synonyms, **whole}


def _is_imagenet(labels: Sequence[str]) -> bool:
    """Returns whether these are ImageNet's names. Published lists differ in a few spellings."""
    pairs = zip(labels, imagenet().values(), strict=False)
    agreeing = sum(fold(a.split(",")[0]) == fold(b.split(",")[0]) for a, b in pairs)
    return len(labels) == 1000 and agreeing >= 990
