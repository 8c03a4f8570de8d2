"""TNT and T2T-ViT as backbones."""

import math
import shutil

import jax
import numpy as np
import pytest

import vit_jax
from tests.samples import (
    flags_of,
    model_of,
    params_of,
    random_images,
    random_params,
    read_results,
    settings_of,
    tiny_resnet,
)
from tests.scenes import TINY_HEADS, label_folder, tiny_run
from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.model import Model
from vit_jax.models import inspection
from vit_jax.models.baselines.t2t import sinusoids
from vit_jax.models.params.roles import roles_of
from vit_jax.models.params.tree import abstract_params, as_variables, flatten, param_shapes
from vit_jax.weights import adapt
from vit_jax.weights.catalogue import CATALOGUE
from vit_jax.weights.description import module_from_json, module_to_json

BODY = {"hidden_size": 32, "num_layers": 2, "mlp_dim": 64, "num_heads": 2}
TINY = {
    "tnt_s": BODY | {"inner_size": 8, "inner_heads": 2},
    "t2t_vit_7": BODY | {"token_size": 16},
    "t2t_vit_t_14": BODY | {"token_size": 16},
}
each_kind = pytest.mark.parametrize("name", TINY)


def tiny(name, **fields):
    return models.get_model(name, **TINY[name] | {"num_classes": 3, "image_size": 32} | fields)


def tiny_flags(name):
    aliased = ("num_layers", "mlp_dim", "num_heads")
    return flags_of(
        **{f"model__{'transformer__' * (x in aliased)}{x}": y for x, y in TINY[name].items()}
    )


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        *(("t2t_vit_7", 4.3), ("t2t_vit_10", 5.9), ("t2t_vit_12", 6.9)),
        *((f"t2t_vit{t}_14", 21.5) for t in ("", "_t")),
        *((f"t2t_vit{t}_19", 39.2) for t in ("", "_t")),
        *((f"t2t_vit{t}_24", 64.1) for t in ("", "_t")),
    ],
)
def test_t2ts_published_counts_include_its_fixed_tables(name, millions):
    count = sum(map(math.prod, param_shapes(models.get_model(name)).values()))
    assert round(count / 1e6, 1) == millions


def test_sinusoids():
    expected = [math.sin(2), math.cos(2), math.sin(0.02), math.cos(0.02)]
    np.testing.assert_allclose(sinusoids(3, 4)[0, 2], expected, rtol=1e-6)


@each_kind
@pytest.mark.parametrize("head", ["semantic_fpn", "retinanet"])
def test_a_dense_head_on_an_image_that_no_stride_divides(name, head):
    module = models.with_fields(models.with_head(tiny(name), head), **TINY_HEADS[head])
    maps = jax.eval_shape(
        lambda x: module.apply(x, random_images(1, 70, 100), 8, train=False, method="stages"),
        as_variables(abstract_params(module)),
    )
    assert [x.shape[1:3] for x in maps] == [(9, 13), (5, 7), (3, 4)]


@each_kind
def test_a_description_rebuilds_the_module(name):
    assert module_from_json(module_to_json(tiny(name, in_channels=1))) == tiny(name, in_channels=1)


@each_kind
def test_every_parameter_has_its_depth(name):
    roles = roles_of(param_shapes(tiny(name)), tiny(name))
    depths = {x: role.depth for x, role in roles.items() if role.part != "statistics"}
    assert set(depths.values()) == {0, 1, 2, 3}
    assert (depths["cls"], depths["head/kernel"]) == (3, 0)
    assert {depths[x] for x in depths if "block1/" in x or "block_1/" in x} == {1}


@pytest.mark.parametrize("name", ["tnt_s", "t2t_vit_7"])
def test_a_resized_model_computes_what_the_first_does_at_that_size(name):
    model, images = model_of(tiny(name, num_layers=1)), random_images(2, 48, 64)
    resized = Model(adapt.with_image_size(model.to_weights(), (48, 64)))
    head = model.variables["params"]["head"]
    logits = resized.embed(images) @ head["kernel"] + head["bias"]
    np.testing.assert_allclose(logits, model(images), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tnt_s", "t2t_vit_t_14"])
def test_remat_and_a_scan_change_no_gradient(name):
    plain, images = tiny(name, num_layers=3), random_images(2, 32, 32)

    def gradient(module):
        def loss(params):
            return module.apply(as_variables(params), images, train=False).sum()

        return flatten(jax.jit(jax.grad(loss))(random_params(plain)))

    other = gradient(models.with_fields(plain, remat=True, scan_layers=True))
    for key, expected in gradient(plain).items():
        np.testing.assert_allclose(other[key], expected, atol=1e-5, rtol=1e-3, err_msg=key)


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("tnt_s", {"inner_heads": 3}, "8 can't be split among 3"),
        ("tnt_s", {"legacy": True, "word_stride": 3}, "must divide"),
        ("tnt_s", {"image_size": 8}, "smaller than"),
        ("t2t_vit_7", {"token_block": "convolution"}, "performer, transformer"),
        ("t2t_vit_7", {"image_size": 2}, "too small"),
    ],
)
def test_fields_that_do_not_fit(name, fields, cause):
    with pytest.raises(UserError, match=cause):
        param_shapes(tiny(name, **fields))


@pytest.mark.parametrize(
    ("name", "format"), [("tnt_s", "npz"), ("t2t_vit_7", "npz"), ("t2t_vit_7", "timm")]
)
def test_a_format_that_can_not_hold_one(tmp_path, name, format):
    with pytest.raises(UserError, match="onnx"):
        model_of(tiny(name)).export(tmp_path / "out.npz", format)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("recipe", "batch", "rate", "decay"),
    [
        ("t2t_i1k:t2t_vit_7", 512, 1e-3, 0.03),
        ("t2t_i1k", 512, 5e-4, 0.05),
        ("t2t_i1k:t2t_vit_t_19", 512, 5e-4, 0.065),
        ("tnt_i1k", 1024, 1e-3, 0.05),
    ],
)
def test_recipes(recipe, batch, rate, decay):
    settings = settings_of(f"--config={recipe}")
    assert (settings.batch, settings.base_lr, settings.weight_decay) == (batch, rate, decay)
    assert settings.model.model_name.startswith(recipe[:3])


@each_kind
def test_a_dense_recipe_starts_from_published_weights(name):
    assert settings_of(f"--config=detr:{name}").pretrained in CATALOGUE


@each_kind
def test_what_can_be_drawn(name):
    model = model_of(tiny(name))
    tables = inspection.position_tables(model.module, model.variables["params"])
    assert [*tables] == ([(2, 2)] if name == "tnt_s" else [])
    with pytest.raises(UserError, match="no attention that can be drawn"):
        model.attention(random_images(1, 32, 32))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tnt_s", "t2t_vit_7"])
def test_learns_digits_and_resumes(command, tmp_path, name):
    steps = {"total_steps": 200, "checkpoint_every": 180, "weight_decay_on": "all"}
    flags = flags_of(model__model_name=name, pp__crop=16, precision="float32", **steps)
    arguments = ["--config=demo", *flags, *tiny_flags(name), f"--workdir={tmp_path}"]
    assert command(*arguments).status == 0
    accuracy, finished = read_results(tmp_path)["top1"], params_of(tmp_path)
    assert accuracy > 0.8

    shutil.rmtree(tmp_path / "checkpoints" / "200")
    (tmp_path / "results.json").unlink()
    halfway = params_of(tmp_path)
    assert command(*arguments).status == 0
    np.testing.assert_equal(params_of(tmp_path), finished)
    fixed = {x for x in finished if np.array_equal(finished[x], halfway[x])}
    assert fixed == {x for x in finished if x.startswith("batch_stats/")}
    assert type(vit_jax.load(tmp_path).module) is type(tiny(name))


@pytest.mark.slow
def test_fixed_tables_go_through_training_under_a_dense_head(command, tmp_path):
    name = "t2t_vit_7"
    _, *flags = tiny_run("semantic_fpn", label_folder(tmp_path / "data"))
    workdir = tmp_path / "run"
    outcome = command(
        f"--config=semantic_fpn:{name}", *flags, *tiny_flags(name), f"--workdir={workdir}"
    )
    assert outcome.status == 0, outcome.err
    (result,) = vit_jax.load(workdir).predict([np.zeros((45, 60, 3), np.uint8)])
    assert result["label_map"].shape == (45, 60)
    np.testing.assert_array_equal(
        params_of(workdir)["batch_stats/backbone/positions"], sinusoids(197, 32)
    )


def test_frozen_statistics_give_training_the_gradient_of_evaluation():
    """In training they are folded into the kernels."""
    module, images = tiny_resnet(frozen_statistics=True), random_images(2, 32, 32)
    variables = as_variables(random_params(module))

    def gradient(train):
        def loss(params):
            return module.apply(variables | {"params": params}, images, train=train).var()

        return flatten(jax.jit(jax.grad(loss))(variables["params"]))

    folded, plain = gradient(True), gradient(False)
    for name, expected in plain.items():
        np.testing.assert_allclose(folded[name], expected, 0, 1e-4 * abs(expected).max() + 1e-9)
