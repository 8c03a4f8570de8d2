"""Split weights give the results of replicated ones, in a fraction of the memory.

Each check needs several devices, and so runs in a process of its own.
"""

import dataclasses
import functools
import re
import shutil
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.sharding import footprint
from tests.accelerators import standing_in_for
from tests.devices.test_accelerators import lowered
from tests.samples import finish, launch, random_params, read_results, tiny_pvt, tiny_vit
from tests.scenes import TINY_HEADS
from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import LoraSettings, Settings
from vit_jax.devices import parallel
from vit_jax.devices.sharding import LAYOUTS
from vit_jax.models.params import tree as trees
from vit_jax.ops import devices
from vit_jax.tasks.classification.losses import Classification
from vit_jax.tasks.dense.task import DensePrediction
from vit_jax.training.compiled_steps import CompiledSteps
from vit_jax.training.learner import Learner


class Meddling(nn.Module):
    """Maps over a ViT, reads a weight of its block, and keeps a matrix of running statistics."""

    num_classes: int = 3
    image_size: tuple[int, int] = (16, 16)

    @nn.compact
    def __call__(self, images, *, train):
        vit = tiny_vit(num_layers=1, num_classes=0).clone(parent=self, name="vit")
        x = vit(images, train=train)
        inner = vit.variables["params"]
        flipped = functools.partial(vit.clone(parent=None).apply, {"params": inner}, train=False)
        x += jax.vmap(flipped)(images[None, :, ::-1])[0]
        kernel = inner["Transformer"]["encoderblock_0"]["MlpBlock_0"]["Dense_0"]["kernel"]
        self.sow("losses", "size", jnp.linalg.norm(kernel))
        moments = self.variable("batch_stats", "moments", jnp.zeros, (16, 16))
        if train:
            moments.value = 0.9 * moments.value + 0.1 * devices.total(x.T @ x) / 16
        return nn.Dense(self.num_classes)(x + x @ moments.value / 16)


def classifier(module):
    return Classification(module, Preprocessing(module.image_size), range(module.num_classes))


def after_two_steps(task, batch, **keys):
    """The losses, the parameters and the scores."""
    settings = Settings(precision="float32", optim_dtype="float32", warmup_steps=0, **keys)
    programs = CompiledSteps(task, settings)
    learner = Learner(settings, programs, random_params(task.module), 2)
    batch = {name: x.reshape(4, -1, *x.shape[1:]) for name, x in batch.items()}
    losses = [np.ravel(learner.update(step, batch))[0] for step in range(2)]
    scores = programs.scores(learner.evaluation_params(), programs.layout.fed(batch))
    return (
        losses,
        programs.layout.fetch(learner.evaluation_params()),
        jax.tree.map(parallel.local_rows, scores),
    )


def as_on_two_hosts():
    LAYOUTS["hsdp"] = dataclasses.replace(LAYOUTS["hsdp"], group_size=lambda: 2)
    weights_stay_within_a_host()
    same_results()


def weights_stay_within_a_host():
    task = classifier(tiny_vit(num_layers=1, precision="bfloat16"))
    batch = {"image": np.zeros((1, 16, 16, 3), np.uint8), "label": np.zeros(1, np.int32)}
    with standing_in_for("cuda"):
        program = lowered(task, batch | {"mask": np.ones(1, bool)}, "cuda", "hsdp")
    groups = re.findall(r"(?:all_gather|reduce_scatter).*replica_groups = dense<(.*?)>", program)
    assert {*groups} == {"[[0, 1], [2, 3]]"} and "__cudnn" in program


def same_results():
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(8, 32, 32, 3), dtype=np.uint8)
    labelled = {"image": images[:, :16, :16], "label": np.arange(8) % 3, "mask": np.arange(8) != 2}
    mapped = {"image": images, "size": np.full((8, 2), 32), "mask": np.ones(8, bool)}
    mapped["labels"] = rng.integers(3, size=(8, 32, 32))

    noisy = tiny_vit(dropout_rate=0.1, drop_path_rate=0.3, scan_layers=True)
    pvt = tiny_pvt("pvt_v2_b0", depths=(1, 0, 0, 0), remat=True)
    pvt = models.with_fields(models.with_head(pvt, "semantic_fpn"), **TINY_HEADS["semantic_fpn"])
    adapted = {"method": "lora", "lora": LoraSettings(rank=4), "accum_steps": 2}
    for task, batch, sharding, keys in [
        (classifier(noisy), labelled, "hsdp", adapted),
        (DensePrediction(pvt, Preprocessing()), mapped, "fsdp", {}),
        (classifier(Meddling()), labelled, "hsdp", {"grad_norm_clip": 0.0}),
    ]:
        whole, split = (
            after_two_steps(task, batch, sharding=x, **keys) for x in ("pmap", sharding)
        )
        assert whole[0][0] != whole[0][1]
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-5), split, whole
        )


def little_memory():
    module = tiny_vit(hidden_size=256, mlp_dim=1024, num_layers=8, num_classes=8)
    needs = footprint(module, Settings(optimizer="adamw", sharding="fsdp", precision="float32"))
    weights = 4 * trees.parameter_count(trees.param_shapes(module))
    assert needs["ratio"] < 1 / 4 and needs["temporaries"] < weights / 2, needs


def little_memory_with_frozen_weights():
    module = tiny_vit(hidden_size=256, mlp_dim=1024, num_layers=8, num_classes=8, scan_layers=True)
    keys = {"method": "lora", "accum_steps": 2, "precision": "float32"}
    needs = footprint(module, Settings(sharding="fsdp", **keys), images=2)
    assert needs["on_each_device"] < needs["replicated"] * 2 / 3, needs


@pytest.mark.parametrize(
    ("check", "count"),
    [
        (little_memory, 8),
        pytest.param(little_memory_with_frozen_weights, 8, marks=pytest.mark.slow),
        pytest.param(as_on_two_hosts, 4, marks=pytest.mark.slow),
    ],
)
def test_on_several_devices(check, count):
    finish(launch(check.__name__, devices=count, python=("-m", __name__)))


def test_fresh_weights_are_drawn_in_lots_and_left_on_the_host(monkeypatch):
    module = nn.Sequential([lambda x, train: x, nn.Dense(5), nn.Dense(5)])
    expected = trees.flatten(module.init(jax.random.key(3), np.ones(3), train=True)["params"])
    fetched, device_get = [], jax.device_get
    monkeypatch.setattr(trees, "_VALUES_IN_A_LOT", 20)
    monkeypatch.setattr(jax, "device_get", lambda x: fetched.append(len(x)) or device_get(x))
    drawn = trees.flatten(trees.init_params(module, 3, (4, 4)))
    assert fetched == [2, 2] and {type(x) for x in drawn.values()} == {np.ndarray}
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6), drawn, expected)


def test_eval_splits_the_weights_of_a_run_that_did(
    command, trained, colours, tmp_path, monkeypatch
):
    shutil.copytree(trained, tmp_path / "run")
    config = tmp_path / "run/config.json"
    config.write_text(config.read_text().replace('"pmap"', '"fsdp"'))
    monkeypatch.delattr(parallel, "replicate")
    flags = [f"--model={tmp_path}/run", f"--dataset={colours}", "--precision=float32", "--json"]
    assert command("eval", *flags).json()["loss"] == pytest.approx(
        read_results(trained)["loss"], 1e-5
    )


if __name__ == "__main__":
    globals()[sys.argv[1]]()
