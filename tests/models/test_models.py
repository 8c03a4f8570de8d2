import subprocess
import sys

import jax
import numpy as np
import pytest

import vit_jax
from tests.samples import random_images, random_params, tiny_pvt, tiny_vit
from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models.params.tree import flatten, param_shapes, parameter_count
from vit_jax.ops import hardware
from vit_jax.ops.cpu.chunks import map_over_chunks
from vit_jax.weights.weights import Weights

PARAMETERS = {
    "ViT-Ti_16": 5_717_416,
    "ViT-S_16": 22_050_664,
    "ViT-S_32": 22_878_952,
    "ViT-B_8": 86_576_872,
    "ViT-B_16": 86_567_656,
    "ViT-B_32": 88_224_232,
    "ViT-L_16": 304_326_632,
    "ViT-L_32": 306_535_400,
    "ViT-H_14": 632_045_800,
    "R+ViT-Ti_16": 6_337_704,
    "R26+ViT-S_32": 36_431_912,
    "R26+ViT-B_32": 101_383_976,
    "R50+ViT-B_16": 98_659_112,
    "R50+ViT-L_32": 328_994_856,
    "ViT-S_16-gap-norep": 22_049_896,
    "ViT-S_32-gap-norep": 22_878_184,
    "ViT-B_16-gap-norep": 86_566_120,
    "ViT-B_32-gap-norep": 88_222_696,
    "testing": 21_390,
    "testing-unpooled": 21_370,
    "pvt_tiny": 13_229_288,
    "pvt_small": 24_485_864,
    "pvt_medium": 44_208_104,
    "pvt_large": 61_369_320,
    "pvt_v2_b0": 3_666_760,
    "pvt_v2_b1": 14_009_000,
    "pvt_v2_b2": 25_362_856,
    "pvt_v2_b2_li": 22_553_512,
    "pvt_v2_b3": 45_238_696,
    "pvt_v2_b4": 62_556_072,
    "pvt_v2_b5": 81_956_008,
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
    "resnet101": 44_549_160,
    "resnext101_32x4d": 44_177_704,
    "resnext101_64x4d": 83_455_272,
    "ViT-Micro_2": 166_376,
    "ViT-Mini_4": 665_448,
    "ViT-Mini_conv": 1_716_328,
    "Mixer-B_16": 59_880_472,
    "Mixer-B_32": 60_293_428,
    "Mixer-L_16": 208_196_168,
    "tnt_s": 23_768_584,
    "tnt_b": 65_428_680,
    "t2t_vit_7": 4_255_694,
    "t2t_vit_10": 5_834_702,
    "t2t_vit_12": 6_887_374,
    "t2t_vit_14": 21_465_806,
    "t2t_vit_19": 39_085_070,
    "t2t_vit_24": 64_000_974,
    "t2t_vit_t_14": 21_465_422,
    "t2t_vit_t_19": 39_084_686,
    "t2t_vit_t_24": 64_000_590,
}


def apply(module, images, *, method=None, key=None):
    def run(params, images):
        rngs = {} if key is None else {"dropout": jax.random.key(key)}
        return module.apply({"params": params}, images, train=bool(rngs), rngs=rngs, method=method)

    return jax.jit(run)(random_params(module), images)


@pytest.mark.parametrize("name", models.VARIANTS)
def test_parameter_count(name):
    shapes = param_shapes(models.get_model(name, image_size=224))
    assert parameter_count(shapes) == PARAMETERS[name]


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (tiny_vit(), [(8, 12, 16)]),
        (tiny_vit(classifier="gap", position_embedding="sincos2d"), [(8, 12, 16)]),
        (tiny_vit(resnet_layers=(1, 1), patch_size=1), [(8, 12, 16)]),
        (tiny_pvt("pvt_tiny"), [(16, 24, 8), (8, 12, 16), (4, 6, 40), (2, 3, 64)]),
        (tiny_pvt("pvt_v2_b2_li"), [(16, 24, 8), (8, 12, 16), (4, 6, 40), (2, 3, 64)]),
    ],
)
def test_features_of_a_non_square_image(module, expected):
    variables, images = {"params": random_params(module)}, random_images(2, 64, 96)
    maps = jax.eval_shape(lambda: module.apply(variables, images, train=False, method="features"))
    assert [x.shape[1:] for x in maps] == expected
    assert [64 // x.shape[1] for x in maps] == list(module.strides)


def test_the_last_block_may_skip_every_token_but_the_class_token():
    images = random_images(2, 16, 24)
    every_token = apply(tiny_vit(classifier="token_unpooled"), images)
    np.testing.assert_allclose(apply(tiny_vit(), images), every_token[:, 0], atol=1e-5)


def test_only_positions_tell_patches_apart():
    images = random_images(1, 16, 16)
    for kind, blind in {"none": True, "learned": False, "sincos2d": False}.items():
        logits = apply(tiny_vit(position_embedding=kind), np.r_[images, np.roll(images, 8, 1)])
        assert np.allclose(*logits, atol=1e-5) == blind


@pytest.mark.parametrize("rate", ["dropout_rate", "attention_dropout_rate", "drop_path_rate"])
def test_noise_acts_in_training_only(rate):
    module, images = tiny_vit(**{rate: 0.5}), random_images(1, 16, 16).repeat(8, axis=0)
    np.testing.assert_array_equal(apply(module, images), apply(tiny_vit(), images))
    noisy = apply(module, images, key=0)
    assert len(np.unique(noisy.round(4), axis=0)) > 1


@pytest.mark.slow
def test_chunking_changes_neither_outputs_nor_gradients(monkeypatch):
    module, images = tiny_pvt("pvt_v2_b0", depths=(1, 1, 0, 0)), random_images(4, 32, 32)

    def run():
        def loss(params):
            return (module.apply({"params": params}, images, train=False) ** 2).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(random_params(module)))

    whole = run()
    monkeypatch.setattr(hardware, "_CPU_CHUNK_VALUES", 8192)
    assert hardware.chunk_count(4, 64 * 64) == 2
    for actual, expected in zip(run(), whole, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("batch", "chunks"), [(6, 3), (5, 1), (1, 1), (0, 1)])
def test_a_cpu_infers_in_equal_chunks_that_are_large_enough(batch, chunks):
    images, seen = np.arange(batch * 4.0).reshape(batch, 2, 2, 1), []

    def function(chunk):
        seen.append(len(chunk))
        return [chunk, chunk.sum(axis=(1, 2, 3))]

    same, sums = map_over_chunks(function, images, least_pixels=8)
    assert seen == [batch // chunks]
    np.testing.assert_array_equal(same, images)
    np.testing.assert_array_equal(sums, images.sum(axis=(1, 2, 3)))


def test_a_pvt_gives_the_same_logits_in_chunks(monkeypatch):
    module, images = tiny_pvt("pvt_v2_b0", depths=(1, 0, 0, 0)), random_images(4, 32, 32)
    monkeypatch.setattr(type(module), "cpu_chunk_pixels", 2 * 32 * 32)
    model = vit_jax.Model(Weights(module, random_params(module), Preprocessing((32, 32))))
    assert "scan" in str(jax.make_jaxpr(model)(images))
    np.testing.assert_allclose(model(images), apply(module, images), atol=1e-5)


def test_the_limit_on_a_chunk_changes_no_dropout_mask(monkeypatch):
    module = tiny_pvt("pvt_v2_b0", depths=(1, 0, 0, 0), dropout_rate=0.5, drop_path_rate=0.0)
    images = random_images(1, 32, 32).repeat(4, axis=0)
    whole = apply(module, images, key=0)
    monkeypatch.setattr(hardware, "_CPU_CHUNK_VALUES", 1)
    assert hardware.chunk_count(4, 64 * 64) == 4
    limited = apply(module, images, key=0)
    assert len(np.unique(limited.round(4), axis=0)) == 4
    np.testing.assert_allclose(limited, whole, atol=1e-5)


@pytest.mark.parametrize("module", [tiny_vit(), tiny_pvt("pvt_v2_b0")])
def test_bfloat16_is_close_to_float32(module):
    images = random_images(2, 32, 32)
    exact = apply(module, images)
    rounded = apply(models.with_fields(module, precision="bfloat16"), images)
    assert rounded.dtype == np.float32
    assert 0 < abs(rounded - exact).max() < 0.05 * abs(exact).max()


def test_a_model_works_inside_the_callers_own_transformations():
    module, images = tiny_vit(), random_images(2, 16, 16)
    model = vit_jax.Model(Weights(module, random_params(module), Preprocessing((16, 16))))
    for logits in (jax.jit(model)(images), jax.jit(lambda: model(images))()):
        np.testing.assert_allclose(logits, model(images), atol=1e-5)
    assert jax.grad(lambda x: model(x).sum())(images).any()


def test_create_is_seeded_and_starts_with_a_zero_head():
    first, again, other = (
        flatten(vit_jax.create("testing", 7, seed).variables["params"]) for seed in (0, 0, 1)
    )
    assert (first["embedding/kernel"] == again["embedding/kernel"]).all()
    assert (first["embedding/kernel"] != other["embedding/kernel"]).any()
    np.testing.assert_array_equal(first["head/kernel"], np.zeros((10, 7)))


def test_create_and_the_model_benchmark_need_no_data_or_config_library():
    program = (
        "import sys, vit_jax, benchmarks.ours, benchmarks.speed; vit_jax.create('testing');"
        "print({'ml_collections', 'grain', 'tensorflow_datasets', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("module", "images", "message"),
    [
        (tiny_vit(), np.zeros((1, 3, 16, 16), np.float32), r"\(batch, height, width, 3\)"),
        (tiny_vit(), np.zeros((1, 16, 16, 3), np.uint8), "normalised"),
        (tiny_vit(), random_images(1, 4, 16), "smaller than one"),
        (tiny_pvt("pvt_v2_b0"), random_images(1, 16, 64), "too small .* stage 1"),
    ],
)
def test_bad_images_are_refused(module, images, message):
    with pytest.raises(UserError, match=message):
        apply(module, images)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("vit-b_16", {}, "Did you mean ViT-B_16"),
        ("ViT-B_16", {"num_head": 2}, "Did you mean num_heads"),
        ("ViT-B_16", {"num_heads": 5}, "768 can't be split among 5"),
        ("ViT-B_16", {"gelu": "erf"}, "tanh, exact"),
        ("pvt_tiny", {"num_heads": 4}, "each of PVT's 4 stages"),
    ],
)
def test_bad_architectures_are_refused(name, fields, message):
    with pytest.raises(UserError, match=message):
        models.get_model(name, **fields)
