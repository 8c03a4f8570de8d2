"""Compiles the shipped recipes for GPUs that are not there, and fails unless each one fits.

python -m benchmarks.gpu_check [--recipe=NAME ...] [--target=h100:8] [--small]

It needs JAX's CUDA plugin, which `make gpu-check` installs. Made-up images of ten classes and fresh
weights stand in for a recipe's data and for its published weights.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags
from PIL import Image

import vit_jax
from vit_jax.recipes.files import shipped

_NAMES = [name for name in shipped() if name != "repeat"]  # That one has no settings of its own.
_RECIPES = flags.DEFINE_multi_enum("recipe", _NAMES, _NAMES, "The recipes to compile.")
_TARGET = flags.DEFINE_string("target", "h100:8", "The kind and the number of GPUs.")
_SMALL = flags.DEFINE_bool("small", False, "Compile one small model for each task instead.")

_CLASSES, _OBJECTS = 10, 93  # COCO's fullest training image has so many objects.
# The flags that a recipe needs. Names in braces are the stand-ins.
_FROM_WEIGHTS = "--config.pretrained={vit}"
_DETECTOR = "--config.pretrained= --config.dataset={objects}"
_SEGMENTER = f"--config.pretrained= --config.dataset={{maps}} --config.head.num_classes={_CLASSES}"
_NEEDS = {
    "augreg": f"--config=augreg:B_16 {_FROM_WEIGHTS} --config.pp.train=train --config.pp.test=test",
    "vit": f"--config=vit:b16,cifar10 {_FROM_WEIGHTS} --config.pp.train=train",
    "vtab": f"--config=vtab {_FROM_WEIGHTS} --config.tasks= --config.sweep=",
    "mixer_base16_cifar10": "--config=mixer_base16_cifar10 --config.pretrained_dir= "
    "--config.pp.train=train",
    "distil": "--config=distil --config.teacher={teacher}",
    **{name: f"--config={name} {_FROM_WEIGHTS}" for name in ("finetune", "mae_finetune")},
    **{name: f"--config={name} {_DETECTOR}" for name in ("retinanet", "mask_rcnn", "detr")},
    "semantic_fpn": f"--config=semantic_fpn {_SEGMENTER}",
}
_TINY = "--config.model.num_layers=1 --config.batch=8"
_DENSE = f"--config.pp.crop=64 --config.head.width=32 {_TINY}"
_SMALL_RUNS = {
    "classification": f"--config=demo --config.sharding=fsdp {_TINY} --target=b200:4",
    "distillation": f"{_NEEDS['distil']} --config.aug.randaugment=none {_TINY} --target=a100:2",
    "mae": f"--config=mae:ViT-Ti_16 --config.mae.decoder_layers=1 {_TINY} --target=h200:2",
    "segmentation": "--config=semantic_fpn:ViT-Ti_16 --config.head.name=light_segmenter "
    f"{_SEGMENTER} {_DENSE}",
    "detection": f"--config=detr:ViT-Ti_16 {_DETECTOR} {_DENSE} "
    "--config.head.encoder_layers=1 --config.head.decoder_layers=1",
}


def main(_: list[str]) -> None:
    """Prints a row of the compiler's figures for each recipe."""
    runs = {name: _NEEDS.get(name, f"--config={name}") for name in _RECIPES.value}
    runs, failed = _SMALL_RUNS if _SMALL.value else runs, []
    print("| Recipe | Images on a GPU | Memory, GB | Kernels | Written, GB | Fits with |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        stand_ins = _write_stand_ins(Path(scratch), with_vit="{vit}" in "".join(runs.values()))
        for name, text in runs.items():
            text += "" if "--config.dataset" in text else " --config.dataset={classes}"
            arguments = [flag.format(**stand_ins) for flag in text.split()]
            command = [sys.executable, "-m", "vit_jax.main", f"--target={_TARGET.value}"]
            done = subprocess.run(
                [*command, *arguments, "--dry_run", "--json"], capture_output=True, text=True
            )
            figures = {} if done.returncode else json.loads(done.stdout)
            print(_row(name, figures) if figures else f"{name}: {done.stderr}", flush=True)
            if not figures.get("fits"):
                failed.append(name)
    if failed:
        sys.exit(f"These did not compile, or do not fit: {', '.join(failed)}.")


def _row(name: str, figures: dict[str, Any]) -> str:
    changes = ["`remat`"] * figures["remat"]
    changes += [f"`accum_steps={figures['accum_steps']}`"] * (figures["accum_steps"] > 1)
    return (
        f"| `{name}` | {figures['batch'] // figures['devices']} "
        f"| {figures['bytes_per_device'] / 1e9:.1f} | {figures['kernels']:,} "
        f"| {figures['bytes_written'] / 1e9:.1f} | {', '.join(changes)} |"
    )


def _write_stand_ins(folder: Path, *, with_vit: bool) -> dict[str, Path]:
    """Writes data sets and weights, and returns their paths under the names that `_NEEDS` uses."""
    rng = np.random.default_rng(0)

    def save(path: str, size: tuple[int, int], levels: int = 256) -> None:
        shape = (8, 8, 3) if levels == 256 else (8, 8)
        image = Image.fromarray(rng.integers(levels, size=shape, dtype=np.uint8))
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        image.resize(size, Image.Resampling.NEAREST).save(folder / path)

    for split, coco in (("train", "train2017"), ("test", "val2017")):
        for index in range(4 * _CLASSES):
            save(f"classes/{split}/{index % _CLASSES}/{index}.png", (32, 32))
        save(f"maps/images/{split}/{split}.png", (512, 512))
        save(f"maps/annotations/{split}/{split}.png", (512, 512), _CLASSES)
        save(f"objects/{coco}/0.png", (667, 400))
        (folder / "objects/annotations").mkdir(exist_ok=True)
        (folder / f"objects/annotations/instances_{coco}.json").write_text(json.dumps(_coco()))

    names = [str(index) for index in range(_CLASSES)]
    for name, variant in [("teacher", "ViT-Mini_4"), *[("vit", "ViT-B_16")] * with_vit]:
        model = vit_jax.create(variant, _CLASSES, image_size=32 if name == "teacher" else 224)
        model.variables["params"]["head"]["kernel"] += 0.01  # A teacher's head can't be zero.
        model.labels = tuple(names) if name == "teacher" else None
        model.export(folder / f"{name}.npz", "npz")
    paths = {name: folder / name for name in ("classes", "maps", "objects")}
    return paths | {name: folder / f"{name}.npz" for name in ("teacher", "vit")}


def _coco() -> dict[str, Any]:
    """Returns the annotations of one image, which has a row of triangles of COCO's 80 classes."""
    objects = [
        {
            **{"id": x + 1, "image_id": 0, "category_id": x % 80 + 1, "iscrowd": 0, "area": 450},
            **{"bbox": [6 * x, 0, 30, 30], "segmentation": [[6 * x, 0, 6 * x + 30, 0, 6 * x, 30]]},
        }
        for x in range(_OBJECTS)
    ]
    return {
        "images": [{"id": 0, "file_name": "0.png", "width": 667, "height": 400}],
        "annotations": objects,
        "categories": [{"id": index, "name": f"class {index}"} for index in range(1, 81)],
    }


if __name__ == "__main__":
    app.run(main)
