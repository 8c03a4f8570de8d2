"""The check of whether a crop keeps the labels."""

import dataclasses

import cv2
import numpy as np
import pytest

from tests.samples import model_of, tiny_vit
from vit_jax.data.source import Split
from vit_jax.finetuning import cropping
from vit_jax.tasks.classification.features import Features


def verdict_on(images, labels, problem="single_label"):
    def thumbnails(split):
        pairs = [split.read(n) for n in range(split.size)]
        values = [cv2.resize(x, (8, 8), interpolation=cv2.INTER_AREA).ravel() for x, _ in pairs]
        labels = np.array([label for _, label in pairs])
        return Features(np.array(values), labels, np.full(split.size, "", object))

    split = Split("train", len(images), lambda n: (images[n], labels[n]), "")
    weights = model_of(tiny_vit(num_classes=2), labels=("a", "b")).to_weights()
    return cropping.check_classes(split, dataclasses.replace(weights, problem=problem), thumbnails)


@pytest.mark.parametrize("problem", ["single_label", "regression"])
def test_images_are_cropped_only_if_the_label_is_not_at_their_edge(problem):
    rng, is_lit = np.random.default_rng(0), np.arange(100) % 2
    labels = is_lit if problem == "single_label" else is_lit[:, None] * 7.0
    dark = rng.integers(0, 80, (100, 32, 32, 3), np.uint8)
    everywhere, in_a_corner = dark.copy(), dark.copy()
    everywhere[is_lit == 1] += 100
    in_a_corner[is_lit == 1, :3, :3] += 170
    assert verdict_on(everywhere, labels, problem).is_on
    assert "much harder" in verdict_on(in_a_corner, labels, problem).reason
    assert "say too little" in verdict_on(dark, labels, problem).reason
    assert "too few" in verdict_on(everywhere[:30], labels, problem).reason
