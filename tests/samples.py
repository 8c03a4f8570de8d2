"""Small inputs that the tests make for themselves."""

import json

import numpy as np
from PIL import Image

from vit_jax import models
from vit_jax.checkpoints.weights import flatten, nest, param_shapes

COLOURS = {"blue": (20, 20, 220), "green": (20, 220, 20), "red": (220, 20, 20)}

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


def colour_folders(root, per_class, seed=0, size=8, colours=COLOURS):
    rng = np.random.default_rng(seed)
    for name, colour in colours.items():
        (root / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = colour + rng.integers(-20, 20, (size, size, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")
    return root


def tiny_vit(**fields):
    sizes = {"patch_size": 8, "hidden_size": 16, "num_layers": 3, "mlp_dim": 24, "num_heads": 2}
    return models.get_model("ViT-B_16", **(sizes | {"num_classes": 3, "image_size": 16} | fields))


def tiny_pvt(name, **fields):
    sizes = {"widths": (8, 16, 40, 64), "depths": (1, 1, 1, 1), "num_classes": 3, "image_size": 32}
    return models.get_model(name, **(sizes | fields))


def random_params(module, seed=0):
    rng = np.random.default_rng(seed)
    shapes = param_shapes(module).items()
    return nest({name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes})


def random_images(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, 3)).astype(np.float32)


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
