"""What holds for ViT holds with each later paper's changes. test_twins.py checks their outputs."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests.samples import random_images
from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import LoraSettings
from vit_jax.errors import UserError
from vit_jax.export import npz
from vit_jax.models import head, inspection
from vit_jax.models.cost import multiply_accumulates
from vit_jax.models.methods import lora
from vit_jax.models.params.roles import roles_of
from vit_jax.models.params.tree import as_variables, flatten, nest, param_shapes
from vit_jax.ops.activations import gelu
from vit_jax.weights import adapt
from vit_jax.weights.description import module_from_json, module_to_json
from vit_jax.weights.weights import Weights

SIZE = (16, 16)
KINDS = {
    "rotary": {
        "position_embedding": "rotary",
        "registers": 2,
        "layer_scale": 1e-5,
        "swiglu": True,
        "key_bias": False,
        "qk_norm": True,
        "pre_norm": True,
        "projection_size": 5,
    },
    "pooled": {
        "classifier": "map",
        "registers": 2,
        "prefix_positions": False,
        "final_norm": "pooled",
        "block": "post_norm",
        "norm": "rms",
        "patch_norm": True,
        "qkv_bias": False,
        "proj_bias": False,
        "patch_bias": False,
        "gelu": "quick",
    },
    "distilled": {"distillation_token": True, "attention_norm": True, "mlp_norm": True},
    "differential": {"differential": True, "block": "parallel", "num_layers": 3},
}


def tiny(**fields):
    vit = models.VisionTransformer((4, 4), 16, 2, 24, 2, num_classes=3, image_size=SIZE)
    module, rng = models.with_fields(vit, **fields), np.random.default_rng(0)
    shapes = param_shapes(module).items()
    params = nest({name: rng.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes})
    return Weights(module, params, Preprocessing(SIZE))


@functools.cache
def compiled(module):
    return jax.jit(functools.partial(module.apply, train=False))


def run(weights, images, **fields):
    return compiled(models.with_fields(weights.module, **fields))(
        as_variables(weights.params), images
    )


@pytest.mark.parametrize("kind", KINDS)
def test_heads_scans_and_adapters(kind):
    weights, images = tiny(**KINDS[kind]), random_images(2, *SIZE)
    module, params = weights.module, weights.params
    assert module_from_json(module_to_json(module)) == module
    logits = run(weights, images)
    np.testing.assert_allclose(run(weights, images, scan_layers=True, remat=True), logits, 0, 1e-5)

    embedded = jax.jit(functools.partial(head.embed, module))(params, images)
    np.testing.assert_allclose(head.apply_head(module, params, SIZE, embedded), logits, 0, 1e-5)
    new = adapt.with_new_head(weights, 7)
    assert {x: y.shape for x, y in flatten(new.params).items()} == param_shapes(new.module)

    settings = LoraSettings(rank=2, targets="query,key,value,out,mlp")
    adapted = flatten(lora.with_adapters(params, settings, 0, module))
    adapted |= {name: x + 0.1 for name, x in adapted.items() if name.endswith("up/kernel")}
    apart = run(dataclasses.replace(weights, params=nest(adapted)), images)
    merged = run(dataclasses.replace(weights, params=lora.merge_adapters(nest(adapted))), images)
    np.testing.assert_allclose(merged, apart, 0, 1e-4)
    assert abs(apart - logits).max() > 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_each_parameter_has_its_depth(kind):
    module = tiny(**KINDS[kind]).module
    for name, role in roles_of(param_shapes(module), module).items():
        if name.startswith(("head", "pool", "projection", "Transformer/encoder_norm")):
            assert role.depth == 0, name
        elif "encoderblock" not in name:
            assert role.depth == module.num_layers + 1, name


@pytest.mark.parametrize("kind", ["rotary", "pooled", "distilled"])
def test_attention_maps_leave_out_the_prefix(kind):
    weights, images = tiny(**KINDS[kind]), random_images(1, 16, 12)
    module, prefix = weights.module, sum(weights.module.prefix_tokens.values())

    @jax.jit
    def inspect(variables):
        return (
            inspection.attention_weights(module, variables, images),
            inspection.attention_maps(module, variables, images),
        )

    blocks, maps = inspect({"params": weights.params})
    assert [x.shape for x in blocks] == [(1, 2, prefix + 12, prefix + 12)] * 2
    if kind != "pooled":
        read = blocks[-1][0, 1, : 1 + module.distillation_token, prefix:].mean(axis=0)
        np.testing.assert_allclose(maps["head 1"][0, ::4, ::4].ravel(), read, 0, 1e-6)
    assert 0 < maps["rollout"][0, ::4, ::4].sum() < 1  # The prefix has the rest.


def test_a_map_follows_both_the_token_and_the_mean():
    def head_0(classifier):
        weights = tiny(classifier=classifier, class_token=True, num_layers=1)
        draw = jax.jit(functools.partial(inspection.attention_maps, weights.module))
        return draw({"params": weights.params}, random_images(1, *SIZE))["head 0"]

    np.testing.assert_allclose(head_0("token_gap"), (head_0("token") + head_0("gap")) / 2, 0, 1e-6)


def test_attention_pooling_is_counted():
    both = (tiny(classifier="map"), tiny(classifier="gap"))
    costs = [multiply_accumulates(x.module, x.params) for x in both]
    assert costs[0] - costs[1] == (2 * 16 + 2) * 16 * 16 + 2 * 16 * 16 + 2 * 16 * 24


def test_quick_gelus_gradient():
    x = np.linspace(-4, 4, 9, dtype=np.float32)
    expected = jax.grad(lambda x: (x * jax.nn.sigmoid(1.702 * x)).sum())(x)
    np.testing.assert_allclose(jax.grad(lambda x: gelu(x, "quick").sum())(x), expected, 0, 1e-6)


@pytest.mark.parametrize(
    "fields",
    [{"gelu": "quick"}, {"block": "post_norm"}, {"position_embedding": "rotary"}, {"registers": 1}],
)
def test_googles_layout_refuses_what_it_lacks(tmp_path, fields):
    with pytest.raises(UserError, match=f"can't hold a ViT with {next(iter(fields))}="):
        npz.write(tiny(**fields), tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"class_token": False}, "needs the class token"),
        ({"distillation_token": True, "classifier": "gap"}, "reads two tokens"),
        ({"position_embedding": "rotary", "num_heads": 8}, "4 divides, not 2"),
        ({"differential": True, "qk_norm": True}, "no qk_norm"),
        ({"final_norm": "last"}, "tokens, pooled, none"),
        ({"stem_strides": (2,)}, "one stride for each"),
    ],
)
def test_fields_that_make_no_model(fields, message):
    with pytest.raises(UserError, match=message):
        tiny(**fields)
