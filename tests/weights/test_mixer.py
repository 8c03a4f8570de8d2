"""MLP-Mixer from timm's folders and from Google's files."""

import numpy as np
import pytest

import vit_jax
from tests.samples import save_npz
from tests.twins import assert_close, images_of, nchw, peer, randomised
from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.models.params.tree import flatten, param_shapes, parameter_count


def test_the_variants_have_upstreams_parameter_counts():
    counts = {"B_16": 59_880_472, "B_32": 60_293_428, "L_16": 208_196_168}
    for name, count in counts.items():
        assert parameter_count(param_shapes(models.get_model(f"Mixer-{name}"))) == count


def test_a_twin_loads_from_timms_folder_and_from_googles_file(tmp_path):
    timm = peer("timm")
    theirs = randomised(timm.models.MlpMixer(3, 32, patch_size=8, num_blocks=2, embed_dim=12))
    theirs.pretrained_cfg = timm.get_pretrained_cfg("mixer_b16_224").to_dict()
    theirs.pretrained_cfg |= {"architecture": "mixer_b16_224", "input_size": (3, 32, 32)}
    timm.models._hub.save_for_hf(theirs, tmp_path / "timm", safe_serialization=True)
    model, images = vit_jax.load(tmp_path / "timm"), images_of(32, 32)
    assert_close(model(images), theirs(nchw(images)))
    with pytest.raises(UserError, match="takes only images of"):
        model(images_of(32, 64))

    arrays = flatten(model.to_weights().params)
    assert arrays["MixerBlock_1/token_mixing/Dense_0/kernel"].shape == (16, 6)
    googles = vit_jax.load(save_npz(tmp_path / "mixer.npz", arrays))
    assert googles.module == models.with_fields(model.module, gelu="tanh")
    np.testing.assert_equal(flatten(googles.to_weights().params), arrays)
