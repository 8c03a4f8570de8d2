"""The PVT paper's comparison of backbones at 224 px, as a Markdown table.

python -m benchmarks.comparison [--nospeed] [--rounds=3] [--models=resnet18,pvt_tiny]
"""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from absl import app, flags

from benchmarks.case import SIZE
from benchmarks.ours import machine
from vit_jax import models
from vit_jax.models.cost import multiply_accumulates
from vit_jax.models.fields import with_execution
from vit_jax.models.inference import infer
from vit_jax.models.params.tree import abstract_params, as_variables, param_shapes, parameter_count


class Row(NamedTuple):
    """A variant, and the top-1 accuracy on ImageNet-1k that its authors give."""

    title: str
    variant: str
    published: str = "-"


ROWS = (
    Row("ResNet-18", "resnet18"),
    Row("DeiT-Ti/16", "ViT-Ti_16"),
    Row("T2T-ViT-12", "t2t_vit_12", "76.5"),
    Row("PVT-Tiny", "pvt_tiny", "75.1"),
    Row("ResNet-50", "resnet50"),
    Row("DeiT-S/16", "ViT-S_16"),
    Row("T2T-ViT-14", "t2t_vit_14", "81.5"),
    Row("T2T-ViTt-14", "t2t_vit_t_14", "81.7"),
    Row("TNT-S", "tnt_s", "81.5"),
    Row("PVT-Small", "pvt_small", "79.8"),
    Row("ResNet-101", "resnet101"),
    Row("ResNeXt-101 32x4d", "resnext101_32x4d"),
    Row("T2T-ViTt-19", "t2t_vit_t_19", "82.4"),
    Row("PVT-Medium", "pvt_medium", "81.2"),
    Row("ResNeXt-101 64x4d", "resnext101_64x4d"),
    Row("ViT-B/16, DeiT-B/16", "ViT-B_16", "77.9 (ViT, at 384 px)"),
    Row("T2T-ViTt-24", "t2t_vit_t_24", "82.6"),
    Row("TNT-B", "tnt_b", "82.9"),
    Row("PVT-Large", "pvt_large", "81.7"),
)
_REFERENCE = "resnet50"
_VARIANTS = [row.variant for row in ROWS]

_SPEED = flags.DEFINE_bool("speed", True, "Time inference.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Turns of each model.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch", 2, "Images in a turn.", lower_bound=1)
_PRECISION = flags.DEFINE_enum("precision", "auto", ["auto", "float32", "bfloat16"], "Of matmuls.")
_MODELS = flags.DEFINE_list("models", _VARIANTS, "The rows to print.")
flags.register_validator(
    "models", set(_VARIANTS).issuperset, f"The models are {', '.join(_VARIANTS)}."
)


def sizes(variant: str) -> list[str]:
    """Millions of parameters, and billions of multiply-accumulates."""
    module = models.get_model(variant, image_size=SIZE)
    products = multiply_accumulates(module, abstract_params(module))
    return [f"{parameter_count(param_shapes(module)) / 1e6:.1f}", f"{products / 1e9:.1f}"]


def timer(variant: str, batch: int, precision: str) -> Callable[[], float]:
    """Compiles inference, and returns what times one batch."""
    module = with_execution(models.get_model(variant, image_size=SIZE), precision)
    # Drawing a model's own first weights would take longer than timing it.
    rng = np.random.default_rng(0)
    noise = rng.uniform(-0.02, 0.02, 4099).astype(np.float32)
    params = jax.tree.map_with_path(
        lambda path, x: np.resize(noise, x.shape) + (path[-1].key in ("scale", "var")),
        abstract_params(module),
    )
    variables = jax.device_put(as_variables(params))
    images = jax.device_put(rng.normal(size=(batch, SIZE, SIZE, 3)).astype(np.float32))

    def seconds() -> float:
        started = time.perf_counter()
        infer(module, "__call__", variables, images).block_until_ready()
        return time.perf_counter() - started

    seconds()
    return seconds


def main(_: list[str]) -> None:
    """A model's turns alternate with ResNet-50's, which a noisy machine affects alike."""
    header = ["Model", "Name", "Parameters, M", "Multiply-accumulates, G", "Authors' top-1, %"]
    if _SPEED.value:
        device, reference = (
            machine(_PRECISION.value),
            timer(_REFERENCE, _BATCH.value, _PRECISION.value),
        )
        print(
            f"{device.name}, {device.precision}, batch {_BATCH.value}, the median of "
            f"{_ROUNDS.value} rounds. ResNet-50 takes {_BATCH.value / reference():.1f} images a "
            "second.\n"
        )
        header.append("Speed, to ResNet-50's")
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for title, variant, published in (row for row in ROWS if row.variant in _MODELS.value):
        cells = [title, f"`{variant}`", *sizes(variant), published]
        if _SPEED.value and variant == _REFERENCE:
            cells.append("1")
        elif _SPEED.value:
            own = timer(variant, _BATCH.value, _PRECISION.value)
            cells.append(
                f"{statistics.median(reference() / own() for _ in range(_ROUNDS.value)):.2f}"
            )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    app.run(main)
