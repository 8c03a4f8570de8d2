"""The check of whether mirroring keeps the labels."""

import dataclasses

import numpy as np
import pytest

from tests.samples import model_of, tiny_vit
from vit_jax.data.dense.source import Scene, Scenes
from vit_jax.data.source import Split
from vit_jax.finetuning import mirroring
from vit_jax.tasks.classification.features import Features


def wedge(rng, faces_left):
    pixels = rng.integers(0, 80, (16, 16, 3), np.uint8)
    pixels[np.tril_indices(16, -int(rng.integers(2, 4)))] += 150
    return pixels if faces_left else pixels[:, ::-1].copy()


def verdict_on(images, labels, problem="single_label"):
    def blind_features(split):  # Like a model that can't tell an image from its mirror image.
        values = np.array([split.read(n)[0].mean(axis=(0, 1)) for n in range(split.size)])
        return Features(values, None, np.full(split.size, "", object))

    split = Split("train", len(images), lambda n: (images[n], labels[n]), "")
    names = ("a", "b") if problem == "single_label" else ("angle",)
    weights = model_of(tiny_vit(num_classes=len(names)), labels=names).to_weights()
    weights = dataclasses.replace(weights, problem=problem)
    return mirroring.check_classes(split, weights, blind_features)


def test_only_labels_that_ignore_the_direction_are_mirrored():
    rng = np.random.default_rng(0)
    directions = np.arange(40) % 2
    images = [wedge(rng, x) for x in directions]
    lit = [image + np.uint8(20 * (n >= 20)) for n, image in enumerate(images)]
    assert verdict_on(lit, np.arange(40) // 20).is_on
    assert "confuse classes" in verdict_on(images, np.arange(40) // 20).reason
    assert "looks different in a mirror" in verdict_on(images, directions).reason
    assert not verdict_on(images, directions[:, None] * 90.0, "regression").is_on
    assert "too few" in verdict_on(images[:22], np.arange(22) // 20).reason


@pytest.mark.parametrize(("sides", "mirrors"), [((0, 40), True), ((0, 0), False)])
def test_an_object_that_is_always_on_one_side_is_not_mirrored(monkeypatch, sides, mirrors):
    monkeypatch.setattr(Scene, "pixels", lambda *_: np.zeros((20, 50, 3), np.uint8))
    lung = {"area": 100, "iscrowd": 0, "category_id": 1}
    objects = [[lung | {"bbox": [sides[n % 2], 0, 10, 10]}] for n in range(20)]
    scenes = [Scene(str(n), (20, 50), bytes, objects=x) for n, x in enumerate(objects)]
    assert mirroring.check_scenes(Scenes("train", scenes, ("lung",), "", (1,))).is_on == mirrors
