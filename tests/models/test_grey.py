"""Models that read one channel."""

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.samples import (
    AUGMENTED,
    google_arrays,
    model_of,
    random_images,
    read_results,
    save_npz,
    tiny_pvt,
    tiny_resnet,
    tiny_vit,
)
from tests.scenes import TINY_HEADS
from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.data.augment.on_device import normalise
from vit_jax.errors import UserError
from vit_jax.models import inspection
from vit_jax.visualize import figures
from vit_jax.visualize.attention import draw_attention
from vit_jax.weights import adapt

PICTURE = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
GREY = np.asarray(Image.fromarray(PICTURE).convert("L"))


def test_luma_is_pillows():
    pixels = np.random.default_rng(0).integers(256, size=(500, 500, 3), dtype=np.uint8)
    pixels[0, :256] = np.arange(256)[:, None]
    levels = normalise(pixels.astype(np.float32), Preprocessing(mean=(0,), std=(1 / 255,)))
    np.testing.assert_allclose(levels[..., 0], Image.fromarray(pixels).convert("L"), atol=1e-3)


@pytest.mark.parametrize(
    "module",
    [tiny_vit(num_layers=1), tiny_pvt("pvt_v2_b0", depths=(1, 0, 0, 0)), tiny_resnet()],
    ids=["vit", "pvt", "resnet"],
)
def test_rgb_weights_become_grey_by_summing_the_first_kernel(module):
    rgb = model_of(module)
    grey = vit_jax.Model(adapt.with_overrides(rgb.to_weights(), {"in_channels": 1}))
    images = random_images(2, *module.image_size)[..., :1]
    np.testing.assert_allclose(grey(images), rgb(images.repeat(3, axis=-1)), atol=1e-4)
    assert grey.preprocessing.mean == pytest.approx([0.449])
    assert inspection.first_filters(grey.module, grey.variables["params"]).shape[2] == 1
    with pytest.raises(UserError, match=r"width, 1\), got"):
        grey(images.repeat(3, axis=-1))
    with pytest.raises(UserError, match=r"do not fit a model with .*in_channels"):
        adapt.with_overrides(grey.to_weights(), {"in_channels": 3})


def test_a_grey_file_loads_predicts_and_is_drawn(tmp_path):
    arrays = google_arrays(tiny_vit(num_layers=1, image_size=32, in_channels=1))
    model = vit_jax.load(save_npz(tmp_path / "grey.npz", arrays))
    np.testing.assert_allclose(model.preprocess(PICTURE)[0, ..., 0], GREY / 127.5 - 1, atol=1e-6)
    assert model.predict(PICTURE) == model.predict(GREY)
    assert model.embed(PICTURE).shape == (1, 16)
    assert draw_attention(model, PICTURE).mode == "RGB"
    assert figures.filters(model).axes


def test_under_a_dense_head():
    module = models.with_head(tiny_resnet(in_channels=1), "semantic_fpn")
    model = model_of(models.with_fields(module, **TINY_HEADS["semantic_fpn"] | {"num_classes": 3}))
    np.testing.assert_equal(*model.predict([PICTURE, GREY]))


@pytest.mark.slow
@pytest.mark.parametrize("start", ["scratch", "pretrained"])
def test_training_and_scoring(command, train, colours, backbone, start):
    flags = ["--config.model.in_channels=1", "--config.total_steps=40"]
    if start == "pretrained":
        flags += [f"--config.pretrained={backbone}", *AUGMENTED, "--config.aug.randaugment=timm"]
    outcome = train(*flags)
    assert outcome.status == 0, outcome.err
    assert ("Summed embedding/kernel" in outcome.err) == (start == "pretrained")
    model, results = vit_jax.load(train.workdir), read_results(train.workdir)
    assert (model.module.in_channels, model.preprocessing.mean) == (1, (0.5,))
    assert results["top1"] > 0.6
    evaluate = ["eval", f"--model={train.workdir}", f"--dataset={colours}", "--precision=float32"]
    assert command(*evaluate, "--json").json()["loss"] == pytest.approx(results["loss"], abs=1e-5)


def test_other_channel_counts_run_only_on_arrays(train):
    model = model_of(tiny_vit(num_layers=1, in_channels=4))
    assert model(np.zeros((1, 16, 16, 4), np.float32)).shape == (1, 3)
    for function in (model.predict, model.preprocess, model.embed):
        with pytest.raises(UserError, match="in_channels is 4"):
            function(PICTURE)
    assert "in_channels is 4" in train("--config.model.in_channels=4").refusal()
