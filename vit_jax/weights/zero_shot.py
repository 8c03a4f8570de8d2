"""Computes a classifier's head from the names of its classes, for CLIP and SigLIP.

A class's row is its prompts' mean embedding, at length 1, times the model's own scale. The ViT's
output is scaled to length 1 too, so the logits are those of the model's image-text comparison.
"""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Sequence

import numpy as np

from vit_jax import models
from vit_jax.errors import UserError, abridged
from vit_jax.weights import labels
from vit_jax.weights.weights import Text, Weights

_LOG = logging.getLogger(__name__)

PROMPT = "a photo of a {}."


def require_text(text: Text | None) -> Text:
    """Returns the weights' text side, or raises an error if they have none."""
    if text is None:
        raise UserError(
            "These weights can't read text. That needs CLIP or SigLIP as transformers saves them, "
            "with both towers; `vit-jax models text` lists some."
        )
    return text


def with_text_head(
    weights: Weights, classes: Sequence[str], prompt: str | Sequence[str] | None = None
) -> Weights:
    """Returns a classifier of `classes`. Like the model itself, SigLIP's has a sigmoid for each.

    `prompt` is a text with `{}` for the class. It may be several, in a list or with `|` between.
    """
    text = require_text(weights.text)
    prompts = (text.prompts or (PROMPT,)) if prompt is None else _checked_prompts(prompt)
    names = _checked_classes(classes)
    if len(names) == 1 and not text.encoder.has_sigmoid:
        raise UserError("CLIP chooses among classes, so one alone would get 100%; name another.")
    shown = abridged([*map(repr, prompts)])
    _LOG.info("Computing the head for %d classes from the text %s.", len(names), shown)
    vectors = text.encoder.embed(
        [x.replace("{}", _in_words(name)) for name in names for x in prompts]
    )
    rows = vectors.reshape(len(names), len(prompts), -1).mean(axis=1)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)

    module = models.with_fields(weights.module, num_classes=len(names), unit_length=True)
    if module.head_inputs != rows.shape[1]:
        raise UserError(
            f"The image tower gives {module.head_inputs} numbers and the text tower "
            f"{rows.shape[1]}, so they can't be compared."
        )
    bias = np.full(len(names), text.encoder.bias, np.float32)
    return dataclasses.replace(
        weights,
        module=module,
        params={**weights.params, "head": {"kernel": text.encoder.scale * rows.T, "bias": bias}},
        labels=names,
        problem="multi_label" if text.encoder.has_sigmoid else "single_label",
        text=Text(text.encoder, prompts),
    )


def for_data(
    weights: Weights, classes: Sequence[str], problem: str, prompt: str | None = None
) -> Weights:
    """Returns a classifier of a data set's own classes, with a softmax if it has one label each."""
    require_text(weights.text)
    if problem == "regression":
        raise UserError("A head from text tells classes apart, so it can't start a regression.")
    if prompt is None and not (weights.has_trained_head or are_words(classes)):
        raise UserError(
            f"The data's classes, {abridged(classes, 3)}, are numbers, which tell a text tower "
            "nothing. Rename them, or give a prompt if they are what the images show."
        )
    if prompt is not None or weights.labels != tuple(classes):  # Otherwise its head is theirs.
        weights = with_text_head(weights, classes, prompt)
    return for_problem(weights, problem)


def for_problem(weights: Weights, problem: str) -> Weights:
    """Gives a head from text a softmax, even SigLIP's, if the data has one label for each image."""
    if weights.text and problem == "single_label":
        return dataclasses.replace(weights, problem=problem)
    return weights


def are_words(classes: Sequence[str]) -> bool:
    """Returns whether every class has a name that a text tower could make something of."""
    return all(any(map(str.isalpha, name)) for name in classes)


def _in_words(name: str) -> str:
    """Returns a class's name as prose has it. An ImageNet folder's WordNet id becomes its name."""
    if name in labels.imagenet():
        return labels.imagenet()[name].partition(",")[0]
    return name.replace("_", " ")


def _checked_prompts(prompt: str | Sequence[str]) -> tuple[str, ...]:
    texts = prompt.split("|") if isinstance(prompt, str) else prompt
    prompts = tuple(texts) if isinstance(texts, Iterable) else (texts,)
    if not prompts or not all(isinstance(x, str) and "{}" in x for x in prompts):
        raise UserError(
            f"Each prompt needs {{}} where the class's name goes, as in {PROMPT!r}. The prompts "
            f"are {[*prompts]}."
        )
    return prompts


def _checked_classes(classes: Sequence[str]) -> tuple[str, ...]:
    names = () if isinstance(classes, str) else tuple(classes)
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise UserError(f"classes is a list of names, such as ['cat', 'dog'], not {classes!r}.")
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise UserError(f"The classes have {abridged(repeated)} more than once.")
    return names
