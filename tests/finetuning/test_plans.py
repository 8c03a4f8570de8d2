"""How the plans follow the work that there is time for."""

import types

import pytest

from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import HeadSettings, Settings
from vit_jax.data.dense.source import Scene, Scenes
from vit_jax.finetuning import budget, classifier_plan, dense_plan, timing
from vit_jax.finetuning.choices import Situation
from vit_jax.models.params.tree import abstract_params
from vit_jax.tasks.start import Data
from vit_jax.weights.weights import Weights

CLASSES = ("a", "b")


def situation_of(train, test, work, head=None, **given):
    module = models.get_model("ViT-S_16", num_layers=3, layer_scale=1.0, image_size=224)
    weights = Weights(module, abstract_params(module), Preprocessing())
    settings = Settings(head=HeadSettings(name=head))
    return Situation(given, settings, Data(CLASSES, train, test), weights, work)


def classifier_keys(images, side, work, class_sizes=None, **given):
    train = types.SimpleNamespace(size=images, sample_shapes=lambda: {(side, side, 3)})
    train.class_sizes, train.read_label = class_sizes, None
    test = types.SimpleNamespace(size=100)
    return classifier_plan.plan(situation_of(train, test, work, **given)).keys


def test_a_classifier_s_plan_follows_the_data_and_the_time():
    photos, small = (classifier_keys(1000, side, 1e13) for side in (500, 32))
    assert (photos["pp.crop"], small["pp.crop"]) == (224, 128)
    assert (photos["method"], photos["base_lr"], photos["head_lr_scale"]) == ("full", 5e-5, 20)
    assert photos["layer_decay"] ** 4 == pytest.approx(0.055, rel=0.05)
    hurried, large = classifier_keys(1000, 500, 2e12), classifier_keys(50_000, 500, 1e16)
    assert (hurried["method"], "keep_best" in hurried) == ("linear", False)
    assert (large["ema_decay"], large["aug.mixup"], large["probe_images"]) == (0.99, 0.8, 20_000)
    assert classifier_keys(1000, 500, 1e13, base_lr=1e-3)["head_lr_scale"] == 1


def test_a_hurried_run_on_small_images_probes_larger_ones(monkeypatch):
    monkeypatch.setattr(budget, "probing_speed_up", lambda _: 1.0)  # It depends on the machine.
    few, many = (classifier_keys(images, 32, 2e12) for images in (1000, 10_000))
    assert (few["method"], few["base_lr"], few["pp.crop"]) == ("linear", 0, 224)
    assert (many["method"], many["base_lr"], many["pp.crop"]) == ("linear", 0, 224)
    assert few["probe_images"] == 1000 and 1500 <= many["probe_images"] < 2000
    assert classifier_keys(1000, 32, 2e12, method="full")["pp.crop"] == 96

    monkeypatch.setattr(budget, "probing_speed_up", lambda _: 2.0)
    quicker = classifier_keys(10_000, 32, 2e12)["probe_images"]
    assert quicker + 100 == pytest.approx(2 * (many["probe_images"] + 100), abs=1)


def test_classes_are_balanced_only_if_chance_explains_their_sizes():
    assert classifier_keys(100, 500, 1e14, (55, 45))["class_balance"] == "logits"
    assert "class_balance" not in classifier_keys(100, 500, 1e14, (80, 20))


def test_a_dense_backbone_is_trained_only_if_there_is_time():
    split = Scenes("train", [Scene("", (360, 480), bytes)] * 100, CLASSES, "")
    short, long = (
        dense_plan.plan(situation_of(split, split, work, "light_segmenter"), False).keys
        for work in (2e12, 1e15)
    )
    assert (short["method"], short["pp.crop"], "pp.max_scale" in short) == ("linear", 320, False)
    assert (long["method"], long["pp.crop"], long["pp.max_scale"]) == ("full", 448, 1.4)


def test_the_steps_fill_the_time():
    assert timing.steps_within(100, lambda steps: 20 + steps / 2) == 160
    assert timing.steps_within(1, lambda steps: 20 + steps / 2) == timing.FEWEST_STEPS
