"""No setting is ignored."""

import jax
import numpy as np
import pytest

import vit_jax
from tests.registry import KEYS
from tests.samples import (
    flags_of,
    random_params,
    scheduled_optimizer,
    tiny_pvt,
    tiny_resnet,
    tiny_vit,
)
from vit_jax import models
from vit_jax.config.settings import Settings
from vit_jax.errors import UserError
from vit_jax.models.params.roles import roles_of
from vit_jax.models.params.tree import flatten, param_shapes


@pytest.mark.parametrize(
    "keys",
    [
        {"aug.magnitude": 5.0},
        {"aug.layers": 3},
        {"pp.min_area": 0.5},
        {"shuffle_buffer": 10},
        {"tfds_data_dir": "sets"},
        {"epochs": 3.0},
        {"warmup_epochs": 1.0, "warmup_steps": 2},
        {"start_lr": 1e-3, "warmup_steps": 0},
        {"end_lr": 1.0},
        {"reset_head": True},
        {"weight_decay_on": "all", "weight_decay": 0.0},
        {"model_or_filename": "B_16"},
        {"pretrained_dir": "folder", "pretrained": "x"},
        {"model.model_name": "pvt_tiny", "pretrained": "x"},
        {"model.drop_path_rate": 0.1, "method": "linear", "pp.augment": "none"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_key_that_nothing_reads_is_refused(train, colours, tmp_path, keys):
    key = next(iter(keys))
    assert f"{key} would have no effect, because" in train(*flags_of(**keys)).refusal()
    with pytest.raises(UserError, match=f"{key} would have no effect"):
        vit_jax.train("small_data_plain:testing", tmp_path, KEYS | keys | {"dataset": colours})


def test_a_recipes_own_keys_may_be_switched_off_but_a_users_recipe_is_checked(train, tmp_path):
    flags = flags_of(aug__randaugment="none", accum_steps=3)
    assert "no effect" not in train(*flags, recipe=["--config=pvt_i1k"]).err
    mine, recipe = tmp_path / "mine.py", [f"--config={tmp_path}/mine.py"]
    mine.write_text("from configs.pvt_i1k import get_config")
    assert "no effect" not in train(*flags, recipe=recipe).refusal()
    mine.write_text(
        "from configs import pvt_i1k\n"
        "def get_config():\n"
        "    config = pvt_i1k.get_config()\n"
        "    config.aug.randaugment = 'none'\n"
        "    return config\n"
    )
    assert "aug.magnitude would have no effect" in train(recipe=recipe).refusal()


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("net", {"layer_decay": 0.5}, "gives none for BatchNorm_0/bias"),
        ("gated", {"layer_decay": 0.5}, "gives none for gate;"),
        ("net", {"remat": True}, "remat would have no effect"),
        ("net", {"precision": "bfloat16"}, "precision would have no effect"),
        ("net", {"method": "lora"}, "this model has none"),
        ("net", {"optimizer": "lion", "optim_dtype": "float32"}, "keeps its own state"),
        ("testing", {"model.resnet_width_factor": 2.0}, "not a hybrid"),
        ("testing", {"model.num_layers": 2, "model.transformer.num_layers": 3}, "one setting"),
    ],
)
def test_a_key_that_the_model_can_not_heed(own, colours, tmp_path, name, keys, message):
    with pytest.raises(UserError, match=message):
        vit_jax.train(
            f"small_data_plain:{name}", tmp_path / "run", KEYS | keys | {"dataset": colours}
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "module",
    [
        tiny_vit(resnet_layers=(1,), patch_size=1, representation_size=4),
        tiny_vit(stem_widths=(4,)),
        tiny_pvt("pvt_tiny"),
        tiny_pvt("pvt_v2_b0"),
        models.with_head(tiny_resnet(), "semantic_fpn"),
    ],
)
def test_every_stock_parameter_has_a_depth(module):
    assert None not in {role.depth for role in roles_of(param_shapes(module), module).values()}


def test_a_module_may_state_its_own_depths(own):
    class Deep(own.Net):
        def layer_depths(self, names):
            return dict.fromkeys(names, 2)

    roles = roles_of(param_shapes(Deep(3), (16, 16)), Deep(3), (16, 16))
    assert (roles["Conv_0/kernel"].depth, roles["Dense_0/kernel"].part) == (2, "head")


def test_decay_on_all_reaches_any_name_but_no_statistic():
    params = random_params(tiny_resnet()) | {"gate": np.ones(1, np.float32)}
    params = jax.tree.map(lambda x: np.ones(1, np.float32), params)
    optimizer = scheduled_optimizer(
        Settings(weight_decay=0.5, weight_decay_on="all"), lambda _: 1.0
    )
    zeros = jax.tree.map(np.zeros_like, params)
    for name, change in flatten(optimizer.update(zeros, optimizer.init(params), params)[0]).items():
        assert change == (0 if name.startswith("batch_stats") else -0.5), name
