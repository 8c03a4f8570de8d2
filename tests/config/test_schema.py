import re

import jax
import numpy as np
import pytest

from tests.paths import ROOT
from tests.samples import TINY_RUN, scheduled_optimizer, settings_of
from vit_jax.config.schema import as_dict, flatten
from vit_jax.config.settings import Settings
from vit_jax.errors import UserError
from vit_jax.optim.schedule import make_schedule


def test_upstreams_recipes_keep_upstreams_values():
    vit = settings_of(f"--config={ROOT}/configs/vit.py:b16,cifar10")
    assert (vit.base_lr, vit.total_steps, vit.warmup_steps) == (0.01, 10_000, 500)
    assert (vit.batch, vit.accum_steps, vit.pp.crop, vit.pp.train) == (512, 8, 384, "train[:98%]")
    assert (vit.optimizer, vit.pp.augmentation, vit.pp.min_area) == ("sgd", "inception", 0.05)
    hybrid = settings_of("--config", "vit:r50_b16,imagenet2012")
    assert (hybrid.model.model_name, hybrid.base_lr) == ("R50+ViT-B_16", 0.03)
    gap = settings_of("--config=vit.py:s16_gap_norep,cifar100")
    assert gap.model.model_name == "ViT-S_16-gap-norep"
    augreg = settings_of("--config=augreg:R_Ti_16", "--config.dataset=x")
    assert (augreg.total_steps, augreg.warmup_steps) == (500, 100)


def test_flags_reach_unset_and_nested_keys():
    settings = settings_of(
        "--config=finetune",
        "--config.dataset=x",
        "--config.epochs=2",
        "--config.pp.flip=False",
        "--config.model.patches.size=(4,8)",
        "--config.model.transformer.dropout_rate=0.2",
    )
    assert (settings.epochs, settings.pp.flip) == (2.0, False)
    assert settings.model.overrides() == {"patch_size": (4, 8), "dropout_rate": 0.2}


def test_a_recipes_crop_fraction_can_be_set_aside():
    flags = ["--config=vit_s16_i1k", "--config.dataset=x", "--config.pp.squash_eval"]
    with pytest.raises(UserError, match="crop_fraction=0 turns it off"):
        settings_of(*flags)
    assert settings_of(*flags, "--config.pp.crop_fraction=0").pp.squash_eval


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.bach=3", "no config key 'bach'. Did you mean batch?"),
        ("--config.pp.corp=3", "Did you mean pp.crop?"),
        ("--config.batch=many", "config.batch"),
        ("--config.batch=0", "at least 1"),
        ("--config.base_lr=nan", "finite"),
        ("--config.decay_type=step", "cosine or linear"),
        ("--config.trainer=inference_time", "must be train"),
        ("--config.accum_steps=3", "multiple of 3"),
        ("--config.pp.resize=20", "pp.resize can't go with"),
        ("--config.pp.crop_fraction=0.001", "0 or at least 0.01"),
        ("--config.pp.crop=8", "smaller than one of this model's patches"),
        ("--config.pp.test=valid", "no split 'valid'"),
        ("--config.model.model_name=ViT-B16", "Did you mean ViT-B_16?"),
        ("--config.pretrained=ViT-B_16", "imagenet21k/ViT-B_16"),
        ("--config.model.patches.size=4", "two positive integers"),
        ("--config.model.patches.size=4x4", "tuple of positive integers"),
        ("--wokdir=x", "Did you mean --workdir?"),
        ("stray", "'stray' was not expected"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_workdir(command, colours, tmp_path, flag, message):
    outcome = command(*TINY_RUN, f"--config.dataset={colours}", f"--workdir={tmp_path}/run", flag)
    assert message in outcome.refusal()
    assert outcome.refusal().count("\n") == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=configs/nope.py"], "no config file configs/nope.py"),
        (["--config=vit"], "vit.py:MODEL,DATASET"),
        (["--config=vit:b17,cifar10"], "b16"),
        (["--config=demo:extra"], "takes 0 positional arguments"),
        (["--config=finetune"], "--config.dataset"),
        (["--config=finetune", "--config.dataset=digits"], "--config.pretrained"),
        (["--config=vit:b16,cifar10", "--config.dataset=digits"], "--config.pretrained_dir"),
        (["--config.batch=2"], "--config"),
    ],
)
def test_mistakes_in_naming_a_recipe(command, tmp_path, arguments, message):
    assert message in command(*arguments, f"--workdir={tmp_path}").refusal()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("c = default_config(); c.bach = 3; return c", "Did you mean batch?"),
        ("return undefined", "undefined"),
        ("return (", "mine.py"),
    ],
)
def test_mistakes_in_ones_own_recipe(command, tmp_path, body, message):
    source = f"from vit_jax.config.schema import default_config\ndef get_config():\n    {body}\n"
    (tmp_path / "mine.py").write_text(source)
    assert message in command(f"--config={tmp_path}/mine.py", f"--workdir={tmp_path}").refusal()


def test_the_manual_lists_every_key():
    listed = set(re.findall(r"`([\w.]+)`", (ROOT / "docs" / "config.md").read_text()))
    assert not flatten(as_dict(Settings())).keys() - listed


@pytest.mark.parametrize(
    ("decay", "expected"),
    [("cosine", [0, 0.5, 1, 0.853553, 0]), ("linear", [0, 0.5, 1, 0.7500025, 1e-5])],
)
def test_schedules(decay, expected):
    schedule = make_schedule(Settings(base_lr=1.0, warmup_steps=10, decay_type=decay), 50)
    assert [schedule(step) for step in (0, 5, 10, 20, 50)] == pytest.approx(expected, abs=1e-6)


def test_adamw_decays_only_kernels_and_scales_the_head():
    settings = Settings(optimizer="adamw", weight_decay=0.5, head_lr_scale=10.0)
    optimizer = scheduled_optimizer(settings, lambda _: 0.1)
    params = {name: {"kernel": np.float32([2]), "bias": np.float32([2])} for name in ("a", "head")}
    changes, _ = optimizer.update(params, optimizer.init(params), params)
    assert np.ravel(jax.tree.leaves(changes)) == pytest.approx([-0.1, -0.2, -1, -2], rel=1e-4)
