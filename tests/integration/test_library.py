"""`train`, `register` and `--import`, with a researcher's own task, optimizer, data and format."""

import os
import runpy
import shutil
import subprocess
import sys
import types

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from PIL import Image

import vit_jax
from tests.registry import IMPORT, KEYS, OWN
from tests.samples import (
    params_of,
    random_params,
    read_metrics,
    read_results,
    scheduled_optimizer,
    tiny_vit,
)
from vit_jax import models
from vit_jax.code_digest import changed_code, code_of
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import Settings
from vit_jax.data.datasets import open_dataset
from vit_jax.data.layouts.sequences import SequenceDataset
from vit_jax.errors import UserError
from vit_jax.weights.weights import Weights

pytestmark = pytest.mark.slow

TINY = KEYS | {"base_lr": 0.03, "total_steps": 12, "progress_every": 2, "precision": "float32"}
PIXELS = np.random.default_rng(0).integers(256, size=(6, 5, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def arrays(colours):
    dataset = open_dataset(str(colours))
    splits = {name: dataset.split(name) for name in ("train", "test")}
    return {
        name: [(x, dataset.classes[n]) for x, n in map(split.read, range(split.size))]
        for name, split in splits.items()
    }


def test_lists_of_arrays_train_as_folders_do(arrays, trained, tmp_path):
    results = vit_jax.train("small_data_plain:testing", tmp_path, TINY, data=arrays)
    np.testing.assert_equal(params_of(tmp_path), params_of(trained))
    assert (results["loss"], results["top1"]) == (read_results(trained)["loss"], 1)
    assert vit_jax.load(tmp_path).labels == vit_jax.load(trained).labels

    changed = arrays | {"train": [*arrays["train"][:-1], (PIXELS, arrays["train"][-1][1])]}
    with pytest.raises(UserError, match="have changed"):
        vit_jax.train("small_data_plain:testing", tmp_path, TINY, data=changed)
    with pytest.raises(UserError, match="scored on other images"):
        fewer = arrays | {"test": arrays["test"][1:]}
        vit_jax.train("small_data_plain:testing", tmp_path, TINY, data=fewer)


def test_each_form_of_an_image_gives_the_same_pixels(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "image.png")
    forms = [PIXELS, PIXELS / 255, PIXELS.astype(int), PIXELS.astype(np.uint16)]
    forms += [
        PIXELS.transpose(2, 0, 1),
        np.dstack([PIXELS, PIXELS[..., 0]]),
        jax.device_put(PIXELS),
    ]
    forms += [Image.open(path), path, str(path), path.read_bytes()]
    split = SequenceDataset({"train": [(x, 0) for x in forms], "test": [(PIXELS[..., 0], 1)]}).split
    for index in range(len(forms)):
        np.testing.assert_array_equal(split("train").read(index)[0], PIXELS)
    np.testing.assert_array_equal(split("test").read(0)[0], PIXELS[..., [0, 0, 0]])


def test_sorted_data_is_spread_and_held_out_by_class():
    class Named(list):
        classes = ("cat", "ant")

    dataset = SequenceDataset({"Training": Named((PIXELS + n, n // 20) for n in range(40))})
    assert dataset.classes == ("cat", "ant")
    assert dataset.split("test").class_sizes == dataset.split("train[-4:]").class_sizes == (2, 2)
    assert dataset.overlap("train", "test") == 0


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ((PIXELS / 127.5 - 1, 0), r"train\[1\] has float64 values from -.* not normalised"),
        ((PIXELS[None], 0), r"must be a path, bytes"),
        (("absent.png", 0), "no file absent.png"),
        ((PIXELS, 0.5), "whole number"),
        ((PIXELS, -1), "whole number"),
        ((PIXELS, "cat"), "Some labels are names"),
        ({"image": PIXELS, "label": 0}, r"must be \(image, label\)"),
    ],
)
def test_bad_examples_are_named(example, message):
    with pytest.raises(UserError, match=message):
        SequenceDataset({"train": [(PIXELS, 1), example]})


def test_a_model_is_started_from_and_left_as_it_is(trained, arrays, tmp_path):
    model, keys = vit_jax.load(trained), TINY | {"total_steps": 1}
    before = model.to_weights().params
    vit_jax.train("small_data_plain", tmp_path, keys, model=model, data=arrays)
    assert read_metrics(tmp_path)[0]["train_loss"] < 0.5
    np.testing.assert_equal(model.to_weights().params, before)
    model.variables = jax.tree.map(lambda x: 2 * x, model.variables)
    with pytest.raises(UserError, match="the start was weights"):
        vit_jax.train("small_data_plain", tmp_path, keys, model=model, data=arrays)


def test_a_model_that_could_not_be_opened_again_is_refused_at_once(own, arrays, tmp_path):
    module = tiny_vit(attention_layer=type("Mine", (models.Attention,), {}))
    model = vit_jax.Model(Weights(module, random_params(module), Preprocessing((16, 16))))
    with pytest.raises(UserError, match=r"attention_layer=Mine .* vit_jax.register"):
        vit_jax.train("small_data_plain", tmp_path / "run", KEYS, model=model, data=arrays)
    assert not (tmp_path / "run").exists()


def test_a_task_an_optimizer_and_data_by_name(own, arrays, train, command):
    vit_jax.register("mine", arrays)
    flags = [IMPORT, "--config.task=focal", "--config.optimizer=lion", "--config.dataset=mine"]
    flags.append("--config.model.model_name=net")
    assert train(*flags).status == 0
    rows, unbroken = read_metrics(train.workdir), params_of(train.workdir)
    assert rows[0]["train_loss"] == rows[0]["train_loss/focal"]
    assert rows[-1]["accuracy_test"] == 1
    assert (
        command("eval", f"--model={train.workdir}", "--dataset=mine", "--json").json()["top1"] == 1
    )

    shutil.rmtree(train.workdir / "checkpoints" / "12")
    assert "Resuming after step 8" in train(*flags).err
    np.testing.assert_equal(params_of(train.workdir), unbroken)
    vit_jax.register("focal", own.Focal(gamma=1.0))
    vit_jax.register("lion", lambda lr: optax.lion(lr, 0.5))
    refusal = train(*flags[1:]).refusal()
    assert "task was Focal(gamma=2.0) and is now Focal(gamma=1.0)" in refusal
    assert "optimizer was lion and is now lambda" in refusal


def test_a_registered_optimizer_gets_the_schedule_the_decay_and_the_scales():
    vit_jax.register("mine", optax.adam)
    params = {name: {"kernel": np.float32([2]), "bias": np.float32([3])} for name in ("a", "head")}

    def changes(name):
        settings = Settings(
            optimizer=name, optim_dtype="float32", weight_decay=0.5, head_lr_scale=3.0
        )
        optimizer = scheduled_optimizer(settings, lambda step: 0.1 * (step + 1))
        state = optimizer.update(params, optimizer.init(params), params)[1]
        return jax.tree.leaves(optimizer.update(params, state, params)[0])

    np.testing.assert_allclose(changes("mine"), changes("adamw"), rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda lr: optax.adam(1e-3), "ignores the learning rate"),
        (lambda lr: optax.inject_hyperparams(optax.adam)(lr), "ignores the learning rate"),
        (lambda lr: optax.noisy_sgd(lr, key=0), "random key"),
        (optax.lbfgs, "more than a gradient"),
        (optax.contrib.schedule_free_adamw, "scored on other weights"),
    ],
)
def test_an_optimizer_that_would_run_wrongly_is_refused(own, arrays, tmp_path, make, message):
    vit_jax.register("mine", make)
    with pytest.raises(UserError, match=message):
        vit_jax.train("small_data_plain:net", tmp_path, KEYS | {"optimizer": "mine"}, data=arrays)


@pytest.mark.parametrize(
    ("old", "new", "is_change"),
    [
        ("relu(x)", "tanh(x)", True),
        ("x**2", "x*2", True),
        ("SCALE = 2", "SCALE = 3", True),
        ("weight = 1", "weight = 0", True),
        ("'c': 1", "'c': 2", True),
        ("b1=0.5", "b2=0.5", True),
        ("# A remark.", "\n\n# Another.", False),
        ("'Its docstring.'", "'Other words.'", False),
        ("unused = 1", "unused = 2", False),
        ("unused = 1", "def experiment(): pass", False),
    ],
)
def test_edits_to_code_are_noticed(tmp_path, old, new, is_change):
    source = """
import flax.linen as nn, optax, vit_jax
SCALE = 2
unused = 1
def helper(x):  # A remark.
    'Its docstring.'
    return [SCALE * x**2 for _ in range(1)][0]
class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return helper(nn.relu(x))
class Mine(vit_jax.Objective):
    weight = 1
    def __init__(self):
        self.terms = {'c': 1}
things = dict(model=Net, task=Mine(), optimizer=lambda lr: optax.adam(lr, b1=0.5))
"""

    def digests(source):
        (tmp_path / "mine.py").write_text(source)
        os.utime(tmp_path / "mine.py", (0, len(made)))  # Two writes may fall in one tick.
        made.append(runpy.run_path(str(tmp_path / "mine.py"), run_name="mine")["things"])
        return code_of(**made[-1])

    made = []
    assert old in source
    before, after = digests(source), digests(source.replace(old, new))
    assert len(changed_code(before, after)) == is_change
    assert code_of(**made[0]) == before  # An edit of the file doesn't change what is running.


def test_a_digest_of_bytecode_from_a_release_is_no_edit(own):
    released = {"model": "0123456789abcdef", "python": sys.implementation.cache_tag}
    assert not changed_code(released, code_of(model=own.Net))


def test_code_with_no_source_trains(arrays, tmp_path):
    exec(OWN.read_text(), {"__name__": "__main__"})
    keys = KEYS | {"task": "focal", "total_steps": 1}
    results = vit_jax.train("small_data_plain:net", tmp_path, keys, data=arrays)
    assert vit_jax.train("small_data_plain:net", tmp_path, keys, data=arrays) == results


@pytest.mark.parametrize(
    ("losses", "keys", "message"),
    [
        (lambda batch: {"x": batch.labels * 1.0}, {"aug.mixup": 1.0}, "read batch.targets"),
        (lambda batch: {"x": batch.targets}, {}, "a value for each of 8 examples"),
        (lambda batch: batch.labels, {}, "must be a dict"),
        (lambda batch: {}, {"method": "linear", "pp.augment": "none"}, "a loss of its own"),
    ],
)
def test_mistakes_in_an_objective(own, arrays, tmp_path, losses, keys, message):
    task = type("Mine", (vit_jax.Objective,), {"losses": lambda _, model, x, key: losses(x)})()
    with pytest.raises(UserError, match=message):
        vit_jax.train("small_data_plain:net", tmp_path, KEYS | keys, task=task, data=arrays)


def test_a_reader_of_weights(tmp_path):
    def read(opened, overrides):
        module = tiny_vit(num_layers=int(opened.path.read_text()), **overrides)
        return Weights(module, random_params(module), Preprocessing((16, 16)))

    vit_jax.register(
        "mine", types.SimpleNamespace(knows=lambda x: x.path.suffix == ".n", read=read)
    )
    (tmp_path / "weights.n").write_text("2")
    assert vit_jax.load(tmp_path / "weights.n").module.num_layers == 2


class NoMode(nn.Module):
    num_classes: int

    def __call__(self, images):
        return images


@pytest.mark.parametrize(
    ("name", "thing", "message"),
    [
        ("a:b", tiny_vit(), "letters, digits"),
        ("pvt_tiny", tiny_vit(), "one of vit_jax's own names"),
        ("x", NoMode, "Register an instance"),
        ("x", NoMode(3), r"module\(images, train=...\)"),
        ("x", nn.Dense(3), "needs a field num_classes"),
        ("x", optax.adam(1e-3), "has its learning rate already"),
        ("x", optax.scale_by_adam, "can't be registered"),
        ("adamw", optax.adam, "one of vit_jax's own names"),
    ],
)
def test_mistakes_in_registering(name, thing, message):
    with pytest.raises(UserError, match=message):
        vit_jax.register(name, thing)


def test_importing_a_file_or_a_module(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a_lab_module.py").write_text(
        "import vit_jax, optax\nvit_jax.register('x', optax.sgd)"
    )
    (tmp_path / "broken.py").write_text("x = 1\ny = x / 0\n")
    search_path = [*sys.path]
    assert command("models", "--import", "a_lab_module").status == 0
    assert scheduled_optimizer(Settings(optimizer="x"), lambda _: 1.0) and sys.path == search_path
    assert "line 2, failed: ZeroDivisionError" in command("models", "--import=broken.py").err
    assert "no file 'absent.py'" in command("models", "--import=absent.py").refusal()
    assert "No module named 'absent'" in command("models", "--import=absent").err


def test_the_library_leaves_its_host_program_as_it_was(tmp_path):
    program = f"""
import os, signal, sys, jax
def facts():
    hooks = sys.excepthook, sys.unraisablehook, signal.getsignal(signal.SIGTERM), [*sys.argv]
    blocked = [x for x in sys.modules if sys.modules[x] is None]
    return hooks, dict(jax.config.values), os.getpid(), blocked
before = facts()
import vit_jax, vit_jax.main
vit_jax.train("demo", {str(tmp_path)!r}, {{"total_steps": 2, "model.num_layers": 1}})
assert facts()[0] == before[0] and facts()[2:] == before[2:]
assert facts()[1].items() >= before[1].items()
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0 and "Step 2/2" in run.stderr, run.stderr
