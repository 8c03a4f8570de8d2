"""`Model.features` from files and at chosen layers, and the windows that RF-DETR's ViT has."""

import numpy as np
import pytest
from PIL import Image

from tests.samples import model_of, random_images, tiny_pvt, tiny_vit
from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.models.methods.block_outputs import BlockOutputs


def test_a_blocks_map_is_that_of_the_model_cut_off_there():
    model, images = model_of(tiny_vit(num_layers=2, registers=1)), random_images(2, 16, 24)
    last, first = model.features(images, layers=[-1, 0])
    np.testing.assert_allclose(last, model.features(images)[0], atol=1e-5)
    model.module = models.with_fields(model.module, num_layers=1)
    np.testing.assert_allclose(first, model.features(images)[0], atol=1e-5)


def test_an_image_may_keep_its_shape():
    model, photo = model_of(tiny_vit(num_layers=1)), Image.new("RGB", (100, 50), "red")
    assert model.features(photo)[0].shape == (1, 2, 2, 16)
    assert model.features([photo, photo], keep_aspect_ratio=True)[0].shape == (2, 2, 4, 16)
    with pytest.raises(UserError, match="one at a time"):
        model.features([photo, photo.rotate(90, expand=True)], keep_aspect_ratio=True)


@pytest.mark.parametrize(
    ("module", "images", "layers", "message"),
    [
        (tiny_vit(), np.zeros((1, 3, 16, 16), np.float32), None, "channels seem to come first"),
        (tiny_vit(), random_images(1, 16, 16), [3], "3 blocks"),
        (tiny_vit(), random_images(1, 16, 16), 2, "is a list"),
        (tiny_pvt("pvt_v2_b0"), random_images(1, 32, 32), [4], "4 stages"),
    ],
)
def test_refusals(module, images, layers, message):
    with pytest.raises(UserError, match=message):
        model_of(module).features(images, layers)


def test_each_window_of_a_rectangle_is_encoded_as_an_image_of_its_own():
    """transformers can't be the judge of this, since it mixes up a rectangle's windows."""
    model = model_of(tiny_vit(num_layers=1, position_embedding="none"))
    images, options = random_images(2, 32, 48), {"method": "features", "train": False}
    collect = BlockOutputs((0,), windows=2)
    (whole,) = model.module.apply(model.variables, images, run_blocks=collect, **options)
    np.testing.assert_allclose(whole[:, :2, 3:], model.features(images[:, :16, 24:])[0], atol=1e-5)
