"""Less work for each image: frozen blocks, dropped patches, merged tokens and smaller images."""

import dataclasses
import shutil

import flax.linen as nn
import jax
import numpy as np
import pytest

import vit_jax
from tests.samples import (
    flags_of,
    google_arrays,
    params_of,
    random_images,
    random_params,
    read_results,
    save_npz,
    tiny_pvt,
    tiny_resnet,
    tiny_vit,
)
from vit_jax.config.lists import resolutions
from vit_jax.config.preprocessing import GOOGLE_VIT
from vit_jax.config.settings import AugmentSettings, ImageSettings
from vit_jax.data.datasets import open_source
from vit_jax.data.pipeline.loader import Loader
from vit_jax.data.pipeline.resolution_schedule import ResolutionScheduleFeed, Stage
from vit_jax.data.source import Address
from vit_jax.errors import UserError
from vit_jax.models.methods.patch_dropout import random_patches
from vit_jax.models.params.roles import roles_of
from vit_jax.models.params.tree import abstract_params, flatten
from vit_jax.ops.resize import resize
from vit_jax.optim.trained import split_frozen

pytestmark = pytest.mark.slow


def frozen_names(module, share):
    frozen, _ = split_frozen("full", abstract_params(module), lambda x: roles_of(x, module), share)
    return {name.removeprefix("Transformer/").partition("/")[0] for name in flatten(frozen)}


def test_a_share_of_the_blocks_is_frozen_with_all_below_them():
    below = {"cls", "embedding", "posembed_input"}
    assert frozen_names(tiny_vit(), 0) == set()
    assert frozen_names(tiny_vit(), 0.01) == below
    assert frozen_names(tiny_vit(), 0.34) == below | {"encoderblock_0"}
    assert frozen_names(tiny_vit(), 1) == below | {f"encoderblock_{n}" for n in range(3)}
    assert {x[:6] for x in frozen_names(tiny_pvt("pvt_v2_b0"), 0.5)} == {"stage1", "stage2"}
    assert {x[:6] for x in frozen_names(tiny_resnet(), 0.25)} == {"stem_c", "stem_n", "stage1"}


def test_each_image_keeps_other_patches_and_all_are_equally_likely():
    kept = np.asarray(random_patches(jax.random.key(0), 2000, 16, 0.75))
    assert kept.shape == (2000, 4)
    assert (np.diff(kept) > 0).all()
    np.testing.assert_allclose(np.bincount(kept.ravel()) / 2000, 0.25, atol=0.04)
    assert random_patches(jax.random.key(0), 1, 4, 0.99).shape == (1, 1)


@pytest.mark.parametrize("fields", [{}, {"classifier": "gap", "registers": 1, "merge_tokens": 1}])
def test_training_never_sees_a_dropped_patch_and_evaluation_sees_all(fields):
    module = tiny_vit(image_size=32, num_layers=1, patch_drop_rate=0.75, **fields)
    params, images = {"params": random_params(module)}, random_images(2, 32, 32)

    def patches_seen(train):
        def total(x):
            return module.apply(params, x, train=train, rngs={"dropout": jax.random.key(0)}).sum()

        gradient = jax.jit(jax.grad(total))(images)
        return (gradient.reshape(2, 4, 8, 4, 24) != 0).any(axis=(2, 4)).sum(axis=(1, 2)).tolist()

    assert (patches_seen(True), patches_seen(False)) == ([4, 4], [16, 16])


def test_a_cropped_table_keeps_its_middle_and_is_enlarged_smoothly():
    table = random_images(1, 6, 5)
    np.testing.assert_array_equal(resize(table, (2, 3), "crop"), table[:, 2:4, 1:4])
    larger = resize(table, (8, 8), "bicubic_aliased")
    np.testing.assert_array_equal(resize(table, (8, 8), "crop"), larger)


@pytest.mark.parametrize("pp", [ImageSettings(), ImageSettings(resize=20)])
def test_a_stage_changes_only_the_size_of_a_steps_images(colours, pp):
    split = open_source(Address(str(colours)), "classes").split("train")
    small, full = (
        Loader(split, dataclasses.replace(GOOGLE_VIT, size=(n, n)), resize_on_host=True)
        for n in (8, 16)
    )
    growing = ResolutionScheduleFeed([Stage(0, 0.5, small), Stage(2, 0.5, small)], full)
    for steps, sides in ((range(4), [8, 8, 16, 16]), (range(1, 2), [8]), (range(3, 4), [16])):
        ours, plain = (
            [batch.arrays for batch in feed.training(4, pp, 0, steps, AugmentSettings())]
            for feed in (growing, full)
        )
        assert [x["image"].shape[1] for x in ours] == sides
        np.testing.assert_equal([x["label"] for x in ours], [x["label"] for x in plain])


@pytest.mark.parametrize("text", ["96", "96:1", "96:0", "0:0.5", "a:b", "64:0.5,96:0.5", "9:nan"])
def test_a_bad_schedule_is_refused(text):
    assert resolutions(" 64:0.25, 96:.5,") == [(64, 0.25), (96, 0.5)]
    with pytest.raises(UserError, match="SIZE:END"):
        resolutions(text)


@pytest.mark.slow
def test_fast_fine_tuning_with_every_saving_resumes_exactly(train, command, colours, tmp_path):
    arrays = google_arrays(tiny_vit(num_layers=2, patch_size=4))
    source = save_npz(tmp_path / "tiny.npz", arrays)
    recipe = ["--config=finetune:fast", *flags_of(pretrained=source, batch=8, total_steps=8)]
    recipe += flags_of(frozen_share=0.5, resolution_schedule="12:0.7", model__patch_drop_rate=0.25)
    recipe += flags_of(checkpoint_every=4, precision="float32")
    log = train(recipe=recipe).err
    assert "merge_tokens=8, merge_blocks=(0,)" in log
    assert "The head starts as a ridge probe" in log
    assert "12x12 until step 5" in log
    before, after = flatten(vit_jax.load(source).variables["params"]), params_of(train.workdir)
    changed = {x for x in before if not np.array_equal(before[x], after[x]) and "head" not in x}
    assert {x.split("/")[1] for x in changed} == {"encoderblock_1"}

    flags = [f"--model={train.workdir}", f"--dataset={colours}", "--precision=float32", "--json"]
    loss = command("eval", *flags).json()["loss"]
    assert loss == pytest.approx(read_results(train.workdir)["loss"], abs=1e-5)
    shutil.rmtree(train.workdir / "checkpoints" / "8")
    assert "Resuming after step 4" in train(recipe=recipe).err
    np.testing.assert_equal(params_of(train.workdir), after)
    export = ["export", f"--model={train.workdir}", "--format=npz", f"--out={tmp_path}/a.npz"]
    assert "merge_tokens" in command(*export).refusal()
    assert command(*export, "--merge_tokens=0").status == 0
    again = ["--config=finetune", *flags_of(pretrained=train.workdir, dataset=colours, batch=8)]
    refused = command(*again, "--config.remat", f"--workdir={tmp_path}/again")
    assert "model.merge_tokens=0 turns that off" in refused.err


def test_a_sweep_compiles_a_step_for_each_set_of_trained_parameters(train, backbone):
    recipe = ["--config=finetune", *flags_of(pretrained=backbone, batch=8, total_steps=1)]
    outcome = train(*flags_of(sweep="frozen_share=0,1", calibrate=False), recipe=recipe)
    assert outcome.status == 0, outcome.err


def test_a_smaller_step_merges_the_same_share():
    def outputs(image_size, count):
        module = tiny_vit(image_size=image_size, merge_tokens=count, position_embedding="none")
        apply = jax.jit(lambda x: module.apply({"params": random_params(module)}, x, train=True))
        return apply(random_images(1, 32, 32))

    np.testing.assert_array_equal(outputs(64, 8), outputs(32, 2))


class Flat(nn.Module):
    num_classes: int = 3

    @nn.compact
    def __call__(self, x, *, train):
        return nn.Dense(self.num_classes)(nn.Dense(4)(x.reshape(len(x), -1)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"resolution_schedule": "16:0.5"}, "under the run's 16 px"),
        ({"resolution_schedule": "2:0.5"}, "smaller than one of this model's patches"),
        ({"resolution_schedule": "8:0.5", "model__model_name": "flat"}, "can't take"),
        ({"frozen_share": 0.5, "model__model_name": "flat"}, "layer_depths"),
        ({"merged_share": 0.5, "remat": True}, "merged_share=0"),
        ({"merged_share": 0.5, "merged_at": "0.7,0.5"}, "rise between 0 and 1"),
        ({"model__merge_tokens": 1, "model__merge_blocks": "(1,)"}, "from 0"),
        ({"model__patch_drop_rate": 1.0}, "less than 1"),
        ({"model__patch_drop_rate": 0.5, "model__classifier": "unpooled"}, "unpooled"),
        ({"frozen_share": 0.5, "method": "linear"}, "frozen_share would have no effect"),
    ],
)
def test_a_saving_that_can_not_work_is_refused(train, own, keys, message):
    vit_jax.register("flat", Flat())
    recipe = ["--config=finetune", *flags_of(pp__crop=16, batch=8, model__model_name="testing")]
    assert message in train(*flags_of(**keys), recipe=recipe).refusal()
    assert not train.workdir.exists()
