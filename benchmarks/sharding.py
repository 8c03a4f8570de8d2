"""What a step needs on each device, beside the replicated weights, gradients and optimizer state.

The figures are XLA's analysis of the compiled step, which is never run.

    JAX_NUM_CPU_DEVICES=8 python -m benchmarks.sharding --model=ViT-L_16
"""

import argparse
import json
from typing import Any

import jax
import numpy as np

from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import Settings
from vit_jax.devices import parallel
from vit_jax.models.params.tree import abstract_params
from vit_jax.ops import hardware
from vit_jax.tasks.classification.losses import Classification
from vit_jax.training.compiled_steps import CompiledSteps
from vit_jax.training.learner import first_state


def footprint(module: Any, settings: Settings, images: int = 1) -> dict[str, float]:
    """In bytes, for a classifier with so many images on each device."""
    task = Classification(module, Preprocessing(module.image_size), range(module.num_classes))
    programs = CompiledSteps(task, settings)
    state, constants = first_state(settings, programs, abstract_params(module))
    batch = {
        "image": np.zeros((images, *module.image_size, 3), np.uint8),
        "label": np.zeros(images, np.int32),
        "mask": np.ones(images, np.bool_),
    }
    layout = programs.layout
    lowered = programs.traceable_update.lower(
        layout.abstract(state), layout.fed(parallel.replicate(batch)), layout.abstract(constants)
    )
    memory = lowered.compile(hardware.compiler_options(settings.precision)).memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes + results
    everything = jax.tree.leaves(
        (state, constants.frozen, state.params)
    )  # The last for the gradient.
    replicated = sum(x.size * x.dtype.itemsize for x in everything)
    return {
        "replicated": replicated,
        "on_each_device": needed,
        "temporaries": memory.temp_size_in_bytes,
        "ratio": needed / replicated,
    }


def main() -> None:
    """Prints them as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ViT-L_16")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--images", type=int, default=1, help="on each device")
    parser.add_argument("--sharding", default="fsdp")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--remat", action="store_true")
    parser.add_argument("--scan_layers", action="store_true")
    flags = parser.parse_args()
    fields = {name: getattr(flags, name) for name in ("precision", "remat", "scan_layers")}
    module = models.get_model(flags.model, image_size=flags.size, **fields)
    settings = Settings(optimizer="adamw", sharding=flags.sharding, precision=flags.precision)
    print(json.dumps(footprint(module, settings, flags.images)))


if __name__ == "__main__":
    main()
