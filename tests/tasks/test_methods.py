"""LoRA, the linear probe and layer-wise decay."""

import shutil

import jax
import numpy as np
import optax
import pytest

import vit_jax
from tests.samples import (
    COLOURS,
    colour_folders,
    flags_of,
    model_of,
    params_of,
    random_images,
    random_params,
    read_metrics,
    read_results,
    scheduled_optimizer,
    tiny_pvt,
    tiny_vit,
)
from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import LoraSettings, Settings
from vit_jax.data.datasets import open_dataset
from vit_jax.models.methods import lora
from vit_jax.models.params.depths import layers_below_head
from vit_jax.models.params.tree import flatten, nest, param_shapes
from vit_jax.tasks.classification.features import FeatureFeed
from vit_jax.tasks.classification.losses import Classification
from vit_jax.training.compiled_steps import CompiledSteps
from vit_jax.training.learner import first_state
from vit_jax.training.run_cache import RunCache
from vit_jax.weights.sources import read_weights

EVERY_LAYER = LoraSettings(rank=2, alpha=3.0, targets="query,key,value,out,mlp")
HEAD = ("head/kernel", "head/bias")


@pytest.mark.parametrize(
    "module",
    [tiny_vit(scan_layers=True, remat=True), tiny_pvt("pvt_tiny"), tiny_pvt("pvt_v2_b0")],
    ids=["vit", "pvt", "pvt_v2"],
)
def test_merged_and_unmerged_logits_agree(module):
    params, rng = random_params(module), np.random.default_rng(1)
    flat = flatten(lora.with_adapters(params, EVERY_LAYER, seed=0))
    ups = [name for name in flat if name.endswith("up/kernel")]
    assert len(ups) == 6 * sum(name.endswith("query/kernel") for name in flat)
    assert not any(flat[name].any() for name in ups)
    adapted = nest(flat | {x: rng.normal(size=flat[x].shape).astype(np.float32) for x in ups})
    merged = jax.jit(lora.merge_adapters)(adapted)
    assert jax.tree.map(np.shape, merged) == jax.tree.map(np.shape, params)

    images = random_images(2, *module.image_size)
    logits = jax.jit(lambda params: module.apply({"params": params}, images, train=False))
    np.testing.assert_allclose(logits(adapted), logits(merged), atol=1e-4)
    assert np.abs(logits(merged) - logits(params)).max() > 1e-2


def test_an_adapter_is_scaled_by_alpha_over_rank():
    layer = {"kernel": np.zeros((1, 1), np.float32), "bias": np.zeros(1, np.float32)}
    params = lora.with_adapters({"out": layer}, EVERY_LAYER, seed=0)
    params["out"]["lora"] |= {
        "down": {"kernel": np.ones((1, 2))},
        "up": {"kernel": np.ones((2, 1))},
    }
    assert lora.merge_adapters(params)["out"]["kernel"] == 3


@pytest.mark.parametrize(("method", "adapters"), [("lora", 3 * 2 * 2 * 16 * 8), ("linear", 0)])
def test_only_adapters_and_the_head_have_gradients_and_optimizer_state(method, adapters):
    module, settings = tiny_vit(), Settings(method=method, optimizer="adamw")
    programs = CompiledSteps(Classification(module, Preprocessing((16, 16)), range(3)), settings)
    state, _ = first_state(settings, programs, random_params(module))
    trained = adapters + 17 * 3
    assert sum(x.size for x in jax.tree.leaves(state.params)) == trained
    assert sum(x.size for x in jax.tree.leaves(state.optimizer) if x.ndim) == 2 * trained


@pytest.mark.parametrize(
    ("method", "changed"), [("lora", ("query/kernel", "value/kernel")), ("linear", ())]
)
def test_a_method_leaves_an_ordinary_model_and_resumes_exactly(
    train, backbone, colours, command, tmp_path, method, changed
):
    keys = {"batch": 8, "total_steps": 8, "checkpoint_every": 4, "progress_every": 2}
    flags = flags_of(pretrained=backbone, base_lr=0.1, ema_decay=0.5, precision="float32", **keys)
    recipe = [f"--config=finetune:{method}", *flags]
    assert train(recipe=recipe).status == 0
    before, after = flatten(vit_jax.load(backbone).variables["params"]), params_of(train.workdir)
    assert before.keys() == after.keys()
    for name, array in after.items():
        assert np.array_equal(array, before[name]) != name.endswith((*changed, *HEAD)), name
    flags = [f"--model={train.workdir}", f"--dataset={colours}", "--precision=float32", "--json"]
    scores = command("eval", *flags).json()
    assert scores["loss"] == pytest.approx(read_results(train.workdir)["loss"], abs=1e-5)
    assert scores["top1"] == 1

    unbroken = shutil.copytree(train.workdir, tmp_path / "unbroken")
    shutil.rmtree(train.workdir / "checkpoints" / "8")
    assert "Resuming after step 4" in train(recipe=recipe).err
    np.testing.assert_equal(params_of(train.workdir), after)
    assert read_metrics(train.workdir)[-1]["train_loss"] == read_metrics(unbroken)[-1]["train_loss"]


@pytest.mark.parametrize("method", ["linear", "lora"])
@pytest.mark.slow
def test_pvt_takes_each_method(train, monkeypatch, method):
    monkeypatch.setitem(models.VARIANTS, "testing", tiny_pvt("pvt_v2_b0", depths=(1, 0, 0, 0)))
    flags = flags_of(method=method, pp__crop=32, pp__augment="none", total_steps=20)
    assert train(*flags).status == 0
    assert read_results(train.workdir)["top1"] == 1


def test_features_are_the_heads_inputs_and_skip_unreadable_images(colours, backbone, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    dataset = open_dataset(str(data))
    split, paths = dataset.split("test"), dataset.paths("test")
    paths(17).write_bytes(b"broken")
    weights = read_weights(str(backbone), {})
    features = RunCache().features(weights, Settings(batch=8))(split)
    assert [index for index, failure in enumerate(features.failures) if failure] == [17]
    assert str(paths(17)) in features.failures[17]

    head = weights.params["head"]
    ours = jax.nn.softmax(features.values[20] @ head["kernel"] + head["bias"])
    best = vit_jax.load(backbone).predict(paths(20))[0]["predictions"][0]
    assert ours[best["index"]] == pytest.approx(best["probability"], abs=1e-2)

    feed = FeatureFeed(split, lambda _: features)
    for batches in (feed.evaluation(8), feed.training(7, None, 0, range(3, 6), None)):
        arrays, unreadable = zip(*batches, strict=True)
        seen = np.concatenate([x["features"][x["mask"]] for x in arrays])
        assert sorted(seen[:, 0]) == sorted(np.delete(features.values[:, 0], 17))
        assert sum(map(len, unreadable)) == 1


def test_splits_with_the_same_file_names_have_their_own_features(train, backbone, tmp_path):
    colour_folders(tmp_path / "data/train", 8)
    moved = dict(zip(("green", "red", "blue"), COLOURS.values(), strict=True))
    colour_folders(tmp_path / "data/test", 8, seed=1, colours=moved)
    flags = flags_of(pretrained=backbone, dataset=tmp_path / "data", batch=8, total_steps=8)
    assert train(*flags, "--config.base_lr=0.1", recipe=["--config=finetune:linear"]).status == 0
    assert read_results(train.workdir)["top1"] == 0


def test_layer_decay_scales_each_layer_below_the_head():
    params = jax.tree.map(lambda _: np.ones(1, np.float32), random_params(tiny_vit()))
    settings = Settings(layer_decay=0.5, head_lr_scale=3.0, grad_norm_clip=0)
    optimizer = scheduled_optimizer(settings, optax.constant_schedule(1.0))
    changes = flatten(optimizer.update(params, optimizer.init(params), params)[0])
    expected = {"head/": 3, "encoder_norm": 1, "block_2": 0.5, "block_1": 0.25, "block_0": 0.125}
    for name, change in changes.items():
        assert -change == next((x for part, x in expected.items() if part in name), 0.0625), name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pvt_tiny", {"stage1_positions": 6, "stage3_positions": 3, "cls": 1, "norm": 0}),
        ("pvt_v2_b0", {"stage1_embedding_norm": 6, "stage3_norm": 2, "stage4_norm": 0}),
    ],
)
def test_pvts_layers_count_through_its_stages(name, expected):
    depths = layers_below_head(param_shapes(tiny_pvt(name, depths=(1, 1, 2, 1))))
    expected |= {"stage1_block0": 5, "stage2_embedding": 4, "stage3_block1": 2, "stage4_block0": 1}
    for part, depth in expected.items():
        assert {x for key, x in depths.items() if key.split("/")[0] == part} == {depth}, part


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora__rank": 4}, "lora.rank would have no effect, because method is not lora"),
        ({"method": "lora", "lora__targets": "qkv"}, "some of query,key,value,out,mlp"),
        ({"method": "linear"}, "can't augment"),
        (
            {"method": "linear", "pp__augment": "none", "layer_decay": 0.5},
            "layer_decay would have no effect",
        ),
    ],
)
def test_keys_that_a_method_would_ignore_are_refused(train, keys, message):
    assert message in train(*flags_of(**keys)).refusal()


@pytest.mark.parametrize(
    ("layer_scale", "keys", "rate"),
    [
        (1.0, {}, 1e-5),
        (1.0, {"base_lr": 2e-4}, 2e-4),
        (1.0, {"backbone_lr_scale": 0.5}, 5e-5),
        (None, {}, 1e-4),
    ],
)
def test_finetune_takes_the_rate_that_the_weights_bear(colours, tmp_path, layer_scale, keys, rate):
    """Adam's first step moves a parameter by its rate."""
    model = model_of(tiny_vit(num_layers=1, layer_scale=layer_scale), labels=(*COLOURS,))
    keys = keys | {"dataset": colours, "batch": 8, "total_steps": 1, "warmup_steps": 0}
    keys |= {"weight_decay": 0, "calibrate": False, "precision": "float32"}
    vit_jax.train("finetune", tmp_path, keys, model)
    before, after = flatten(model.to_weights().params), params_of(tmp_path)
    moved = {x: np.abs(after[x] - before[x]).max() for x in ("embedding/bias", "head/bias")}
    assert moved["embedding/bias"] == pytest.approx(rate, rel=0.02)
    assert moved["head/bias"] == pytest.approx(10 * keys.get("base_lr", 1e-4), rel=0.02)
