"""Embeddings and grey models, against timm and transformers. Needs `make reference`."""

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.samples import random_images
from tests.weights.test_peers import PVT, VIT, nchw, randomised, timm_folder, transformers

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 24, "image_size": 32, "patch_size": 8}


@pytest.mark.parametrize(("channels", "pooled"), [(3, False), (1, True)])
def test_embed_writes_transformers_vector(command, tmp_path, channels, pooled):
    kind = transformers.ViTModel if pooled else transformers.ViTForImageClassification
    theirs = randomised(kind(transformers.ViTConfig(num_channels=channels, **SIZES)))
    processor = transformers.ViTImageProcessorPil(
        size={"height": 32, "width": 32}, image_mean=[0.4] * channels, image_std=[0.3] * channels
    )
    for part in (theirs, processor):
        part.save_pretrained(tmp_path / "model")
    pixels = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
    image = Image.fromarray(pixels).convert("L" if channels == 1 else "RGB")
    image.save(tmp_path / "a.png")
    inputs = processor(image, return_tensors="pt")
    expected = (
        theirs(**inputs).pooler_output if pooled else theirs.vit(**inputs).last_hidden_state[:, 0]
    )
    command("embed", f"--model={tmp_path}/model", f"--out={tmp_path}/e.npz", tmp_path / "a.png")
    np.testing.assert_allclose(np.load(tmp_path / "e.npz")["embeddings"], expected, 0, 1e-4)


def test_transformers_says_the_problem(tmp_path):
    config = transformers.ViTConfig(problem_type="multi_label_classification", **SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    assert vit_jax.load(tmp_path).problem == "multi_label"


@pytest.mark.parametrize(
    ("name", "args"),
    [("vit_tiny_patch16_224", VIT), pytest.param("pvt_v2_b0", PVT, marks=pytest.mark.slow)],
)
def test_timms_grey_models(tmp_path, name, args):
    theirs, images = timm_folder(tmp_path, name, in_chans=1, **args), random_images(2, 32, 32)
    model = vit_jax.load(tmp_path)
    np.testing.assert_allclose(model(images[..., :1]), theirs(nchw(images[..., :1])), 0, 1e-4)
    assert model.preprocess(np.zeros((9, 9, 3), np.uint8)).shape[3] == 1
