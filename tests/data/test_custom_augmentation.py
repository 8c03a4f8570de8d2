"""Colour jitter, and augmentations from a user's own file."""

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance

import vit_jax
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings
from vit_jax.data.augment import batch_augment
from vit_jax.errors import UserError

IMAGES = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
UNNORMALISED = Preprocessing((8, 8), mean=(0, 0, 0), std=(1, 1, 1))


def augmented(aug):
    drawn = batch_augment.draw(aug, 4, (8, 8), np.random.default_rng(1))
    batch = drawn | {"image": IMAGES, "mask": np.ones(4, bool)}
    return np.asarray(batch_augment.apply(batch, np.eye(4), aug, UNNORMALISED)[0]), drawn


class Shift(vit_jax.Augmentation):
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, key, image):
        return image + self.amount * jax.random.uniform(key)


class Square(vit_jax.Augmentation):
    def __call__(self, key, image):
        return image**2


def test_colour_jitter_is_pillows():
    images, drawn = augmented(AugmentSettings(color_jitter=0.4))
    assert 0.2 < np.abs(drawn["jitter"] - 1).max() <= 0.4
    for ours, pixels, factors in zip(images, IMAGES, drawn["jitter"], strict=True):
        image = Image.fromarray(pixels)
        kinds = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
        for kind, factor in zip(kinds, factors, strict=True):
            image = kind(image).enhance(float(factor))
        np.testing.assert_allclose(255 * ours, image, atol=1.01)


def test_they_run_in_order_on_values_from_0_to_1_with_a_key_for_each_image():
    vit_jax.register("shift", Shift(1.0))
    vit_jax.register("square", Square())
    shifts = augmented(AugmentSettings(custom="square, shift"))[0] - (IMAGES / 255) ** 2
    assert np.ptp(shifts, axis=(1, 2, 3)).max() < 1e-5
    assert len(set(shifts[:, 0, 0, 0].round(4))) == 4


def test_a_changed_shape_is_refused():
    class Crop(vit_jax.Augmentation):
        def __call__(self, key, image):
            return image[1:]

    vit_jax.register("crop", Crop())
    with pytest.raises(UserError, match="must return an image of the shape"):
        augmented(AugmentSettings(custom="crop"))


def test_a_workdir_knows_its_augmentation_again(train):
    assert "no augmentation called 'shift'" in train("--config.aug.custom=shift").refusal()
    vit_jax.register("shift", Shift(0.1))
    assert train("--config.aug.custom=shift").status == 0
    vit_jax.register("shift", Shift(0.2))
    assert "the augmentation shift was" in train("--config.aug.custom=shift").refusal()
