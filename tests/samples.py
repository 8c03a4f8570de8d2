"""Small inputs that the tests make for themselves."""

import dataclasses
import json
import os
import subprocess
import sys
import time

import jax
import numpy as np
import optax
from PIL import Image

from tests import compiler
from vit_jax import Model, models
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.cli.train import parse_config
from vit_jax.config.preprocessing import PVT_AUTHORS
from vit_jax.config.schema import read_config
from vit_jax.models.params.roles import roles_of
from vit_jax.models.params.tree import flatten, nest, param_shapes
from vit_jax.optim.optimizer import Hyperparameters, make_optimizer
from vit_jax.weights.weights import Weights

COLOURS = {"blue": (20, 20, 220), "green": (20, 220, 20), "red": (220, 20, 20)}

LABELS = ("ant", "=bee, é", "cat")

TINY_RUN = [
    "--config=small_data_plain:testing",
    "--config.pp.crop=16",
    "--config.batch=8",
    "--config.base_lr=0.03",
    "--config.total_steps=12",
    "--config.progress_every=2",
    "--config.checkpoint_every=4",
    "--config.precision=float32",
]
AUGMENTED = [
    f"--config.aug.{key}"
    for key in ("randaugment=big_vision", "erase=0.25", "mixup=0.8", "cutmix=1", "repeats=2")
]


def colour_folders(root, per_class, seed=0, size=8, colours=COLOURS):
    rng = np.random.default_rng(seed)
    for name, colour in colours.items():
        (root / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = colour + rng.integers(-20, 20, (size, size, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")
    return root


def list_folder(folder, sizes=(24, 9, 12), name="images/{split} set/{index}.png"):
    """A VTAB task's list files. The classes are the colours."""
    rng, lines = np.random.default_rng(0), {}
    for split, size in zip(("train800", "val200", "test"), sizes, strict=True):
        lines[split] = []
        for index in range(size):
            path, colour = name.format(split=split, index=index), [*COLOURS.values()][index % 3]
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            pixels = colour + rng.integers(-20, 20, (8, 8, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / path)
            lines[split].append(f"{path} {index % 3}\n")
    for split, text in (lines | {"train800val200": lines["train800"] + lines["val200"]}).items():
        (folder / f"{split}.txt").write_text("".join(text))
    return folder


def flags_of(**keys):
    return [f"--config.{key.replace('__', '.')}={value}" for key, value in keys.items()]


def tiny_vit(**fields):
    sizes = {"patch_size": 8, "hidden_size": 16, "num_layers": 3, "mlp_dim": 24, "num_heads": 2}
    return models.get_model("ViT-B_16", **(sizes | {"num_classes": 3, "image_size": 16} | fields))


def tiny_pvt(name, **fields):
    sizes = {"widths": (8, 16, 40, 64), "depths": (1, 1, 1, 1), "num_classes": 3, "image_size": 32}
    return models.get_model(name, **(sizes | fields))


def tiny_resnet(**fields):
    sizes = {"depths": (1, 1, 1, 1), "width": 4, "inner_width": 4, "num_classes": 3}
    return models.get_model("resnet18", **(sizes | {"image_size": 32} | fields))


def random_params(module, seed=0):
    rng = np.random.default_rng(seed)
    shapes = param_shapes(module).items()
    flat = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes}
    return nest({name: abs(x) + 0.5 if name.endswith("/var") else x for name, x in flat.items()})


def model_of(module, preprocessing=PVT_AUTHORS, labels=LABELS):
    preprocessing = dataclasses.replace(preprocessing, size=module.image_size)
    return Model(Weights(module, random_params(module), preprocessing, labels))


def random_images(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, 3)).astype(np.float32)


def first_changes(optimizer, gradients, params):
    """What an optimizer's first step adds to each parameter, by name."""
    step = jax.jit(lambda gradients, x: optimizer.update(gradients, optimizer.init(x), x)[0])
    return flatten(step(gradients, params))


def google_arrays(module):
    """Random parameters under the names of Google's published files."""

    def old_name(name):
        name = name.replace("Attention_0", "Attention_1").replace("LayerNorm_1", "LayerNorm_2")
        return name.replace("MlpBlock_0", "MlpBlock_3")

    return {old_name(name): array for name, array in flatten(random_params(module)).items()}


def save_npz(path, arrays):
    np.savez(path, **arrays)
    return path


def read_metrics(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def read_results(workdir):
    return json.loads((workdir / "results.json").read_text())


def params_of(workdir):
    return flatten(SavedRun(workdir).weights({}).params)


def flip(path, bit):
    contents = bytearray(path.read_bytes())
    contents[bit // 8] ^= 1 << bit % 8
    path.write_bytes(contents)


def scheduled_optimizer(settings, schedule, roles=roles_of):
    """The run's optimizer, with its learning rate taken from a schedule."""
    optimizer, peak = make_optimizer(settings, roles), Hyperparameters.of(settings)

    def update(gradient, state, params=None):
        rates = peak._replace(lr=schedule(state["rate"].count))
        return optimizer.update(gradient, state, params, rates=rates)

    return optax.GradientTransformation(optimizer.init, update)


def settings_of(*arguments):
    return read_config(parse_config([*arguments, "--workdir=unused"])[0])


def launch(*arguments, devices=1, python=("-m", "vit_jax.main")):
    """Starts the command line in a process of its own."""
    settings = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(
        [sys.executable, *python, *map(str, arguments)],
        env=os.environ | compiler.cache_environment() | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        pipesize=2**20,  # A host must not block on its output while the test waits for another.
    )


def finish(process, status=0):
    """What a process printed."""
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            process.kill()
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.001)
