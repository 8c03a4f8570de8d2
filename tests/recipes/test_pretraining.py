"""The pretraining recipes, beside the figures of their sources."""

import math

import jax
import numpy as np
import pytest

import vit_jax
from tests.samples import (
    random_params,
    read_metrics,
    scheduled_optimizer,
    settings_of,
    tiny_pvt,
    tiny_vit,
)
from vit_jax import models
from vit_jax.models.params.tree import flatten
from vit_jax.optim.schedule import make_schedule

IMAGENET = 1_281_167


def recipe(name):
    return settings_of(f"--config={name}", "--config.dataset=x")


def steps_of(settings):
    return math.ceil(settings.epochs * IMAGENET / settings.batch)


@pytest.mark.parametrize(
    ("name", "epochs", "batch", "peak", "at_three_quarters", "end", "loss", "bias"),
    [
        ("vit_i1k", 300, 4096, 3e-3, 0.14645, 0, "sigmoid", -6.9),
        ("vit_i21k", 90, 4096, 1e-3, 0.2575, 1e-5, "sigmoid", -10),
        ("augreg_i1k", 300, 4096, 1e-3, 0.14645, 0, "sigmoid", -6.9),
        ("augreg_i21k", 300, 4096, 1e-3, 0.14645, 0, "sigmoid", -10),
        ("vit_s16_i1k", 90, 1024, 1e-3, 0.14645, 0, "softmax", None),
    ],
)
def test_googles_schedules(name, epochs, batch, peak, at_three_quarters, end, loss, bias):
    settings = recipe(name)
    assert (settings.epochs, settings.batch, settings.grad_norm_clip) == (epochs, batch, 1)
    assert (settings.loss, settings.model.head_bias_init, settings.pp.crop) == (loss, bias, 224)
    total = steps_of(settings)
    schedule, late = make_schedule(settings, total), 10_000 + 0.75 * (total - 10_000)
    rates = [schedule(step) for step in (0, 5000, 10_000, late, total)]
    assert rates == pytest.approx([0, peak / 2, peak, peak * at_three_quarters, end], 1e-4, 1e-9)


def test_pvts_schedule_is_timms_one_epoch_late():
    schedulers, torch = pytest.importorskip("timm.scheduler"), pytest.importorskip("torch")
    settings = recipe("pvt_i1k")
    assert (settings.epochs, settings.batch) == (300, 1024)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    theirs = schedulers.CosineLRScheduler(optimizer, 300, 1e-5, warmup_t=5, warmup_lr_init=1e-6)
    expected = []
    for epoch in range(300):
        expected.append(optimizer.param_groups[0]["lr"])
        theirs.step(epoch)
    schedule, starts = make_schedule(settings, 300 * 1251), np.arange(300) * 1251
    for steps in (starts, starts + 1250):
        np.testing.assert_allclose(schedule(steps), expected, rtol=1e-4)


def test_pvts_schedule_by_its_figures():
    rates = make_schedule(recipe("pvt_i1k"), 3000)(np.array([0, 19, 20, 1510]))
    assert rates == pytest.approx([1e-6, 1e-6, 2.008e-4, 5.05e-4], 1e-4)


@pytest.mark.parametrize(
    ("name", "lost_at_the_peak", "decayed"),
    [
        ("vit_i1k", 3e-3 * 0.3, "kernel"),
        ("vit_i21k", 1e-3 * 0.03, "kernel"),
        ("augreg_i1k", 1e-4, "kernel"),
        ("augreg_i21k", 1e-4, "kernel"),
        ("vit_s16_i1k", 1e-4, "kernel"),
        ("pvt_i1k", 1e-3 * 0.05, ("kernel", "pos_embedding")),
    ],
)
def test_weight_decay(name, lost_at_the_peak, decayed):
    settings = recipe(name)
    params = random_params(tiny_pvt("pvt_tiny") if name == "pvt_i1k" else tiny_vit(num_layers=1))
    params = jax.tree.map(lambda x: x.ravel()[:1], params)
    optimizer = scheduled_optimizer(settings, lambda _: settings.base_lr / 2)
    changes, _ = optimizer.update(
        jax.tree.map(np.zeros_like, params), optimizer.init(params), params
    )
    assert {"cls", "pos_embedding", "scale", "bias"} <= {x.split("/")[-1] for x in flatten(params)}
    for key, array in flatten(params).items():
        expected = -lost_at_the_peak / 2 * array * key.endswith(decayed)
        np.testing.assert_allclose(flatten(changes)[key], expected, rtol=1e-5, err_msg=key)


def test_big_visions_decay_does_not_grow_with_the_rate():
    settings = settings_of("--config=vit_s16_i1k", "--config.base_lr=0.5")
    optimizer, params = scheduled_optimizer(settings, lambda _: 0.5), {"a": {"kernel": np.ones(1)}}
    changes, _ = optimizer.update(
        jax.tree.map(np.zeros_like, params), optimizer.init(params), params
    )
    assert changes["a"]["kernel"] == pytest.approx(-1e-4)


@pytest.mark.parametrize(
    ("name", "magnitude", "mixup"),
    [
        ("augreg_i1k:ViT-Ti_16", 0, 0),
        ("augreg_i1k:ViT-S_32", 15, 0.2),
        ("augreg_i1k:ViT-L_16", 15, 0.5),
        ("augreg_i1k:ViT-B_16,strong1", 20, 0.5),
        ("augreg_i1k:ViT-B_16,strong2", 20, 0.8),
        ("augreg_i21k:ViT-Ti_16", None, 0),
        ("augreg_i21k:ViT-S_16", 0, 0),
        ("augreg_i21k:ViT-B_32", 10, 0.2),
        ("vit_s16_i1k", 10, 0.2),
    ],
)
def test_augreg_levels(name, magnitude, mixup):
    aug = recipe(name).aug
    assert (aug.magnitude if aug.randaugment == "big_vision" else None) == magnitude
    assert (aug.layers, aug.mixup) == (2, mixup)


@pytest.mark.parametrize(
    "name",
    [
        *(f"{name}:testing" for name in ("vit_i1k", "vit_i21k", "vit_s16_i1k", "small_data")),
        *(f"{name}:testing" for name in ("augreg_i1k", "augreg_i21k")),
        "pvt_i1k:pvt_tiny",
        "small_data",
    ],
)
@pytest.mark.slow
def test_every_recipe_takes_steps(command, colours, tmp_path, monkeypatch, name):
    monkeypatch.setitem(models.VARIANTS, "pvt_tiny", tiny_pvt("pvt_tiny"))
    monkeypatch.setitem(models.VARIANTS, "testing", tiny_vit(num_layers=1))
    keys = {"dataset": colours, "pp.crop": 32, "batch": 12, "total_steps": 12, "warmup_steps": 1}
    keys |= {"progress_every": 1, "precision": "float32"}
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    outcome = command(f"--config={name}", f"--workdir={tmp_path}", *flags)
    assert outcome.status == 0, outcome.err

    rows, settings = read_metrics(tmp_path), recipe(name)
    if settings.loss == "sigmoid":  # A zero head gives every class its bias.
        bias = settings.model.head_bias_init
        assert rows[0]["train_loss"] == pytest.approx(3 * np.logaddexp(0, bias) - bias, 1e-5)
    assert rows[-1]["test_loss"] < math.log(3)
    assert vit_jax.load(tmp_path).labels == ("blue", "green", "red")
