"""Keeping the trained rows of the classes whose names match."""

import jax
import numpy as np
import pytest

from tests.samples import model_of, random_images, tiny_vit
from tests.scenes import TINY_HEADS
from vit_jax import Model, models
from vit_jax.weights import adapt
from vit_jax.weights.class_rows import with_matching_rows

OLD, NEW = ("cat", "person, human", "dog"), ("Dog", "human")


def before_and_after(head):
    module = tiny_vit(num_layers=1)
    if head:
        fields = TINY_HEADS.get(head, {"width": 8, "head_channels": 8})
        module = models.with_fields(models.with_head(module, head), **fields, num_classes=3)
    old, images = model_of(module, labels=OLD).to_weights(), random_images(1, 32, 32)
    new = with_matching_rows(adapt.with_new_head(old, len(NEW)), old, NEW)
    return Model(old)(images), Model(new)(images)


@pytest.mark.parametrize("head", [None, "light_segmenter"])
def test_the_kept_classes_have_their_old_logits(head):
    before, after = before_and_after(head)
    np.testing.assert_allclose(after, before[..., [2, 1]], atol=1e-5)


@pytest.mark.slow
def test_each_of_retinanet_s_anchors_keeps_its_rows():
    before, after = (
        x[0][0].reshape(-1, 9, x[0][0].shape[-1] // 9) for x in before_and_after("retinanet")
    )
    np.testing.assert_allclose(after, before[..., [2, 1]], atol=1e-5)


def test_detr_gives_the_kept_classes_their_old_probabilities():
    before, after = (jax.nn.softmax(logits) for logits, _ in before_and_after("detr"))
    np.testing.assert_allclose(after[..., :2], before[..., [2, 1]], atol=1e-5)
