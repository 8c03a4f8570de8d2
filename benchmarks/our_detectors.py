"""This project's side of `benchmarks.detectors`."""

from collections.abc import Callable

import jax
import numpy as np

import vit_jax
from benchmarks.case import FAVOUR, OBJECT_CLASSES, DetectorCase
from vit_jax.config.settings import Settings
from vit_jax.devices import parallel
from vit_jax.models.params.tree import from_variables
from vit_jax.tasks.dense.task import DensePrediction
from vit_jax.training.compiled_steps import CompiledSteps
from vit_jax.training.learner import Learner


def make_step(case: DetectorCase) -> Callable[[], object]:
    """The training step is the one that `vit-jax train` takes."""
    images, boxes, labels, masks = case.data()
    model = vit_jax.create("resnet50", OBJECT_CLASSES, head=case.head, frozen_statistics=True)
    if not case.train:
        if box_head := model.variables["params"].get("box_head"):
            box_head["classes"]["bias"] = box_head["classes"]["bias"].at[1].add(FAVOUR)
        normalised = jax.device_put(images.astype(np.float32) / 127.5 - 1)
        return lambda: model.detect(normalised)

    settings = Settings(
        precision="float32",
        optimizer="adamw",
        optim_dtype="float32",
        base_lr=1e-7,
        grad_norm_clip=0,
    )
    programs = CompiledSteps(DensePrediction(model.module, model.preprocessing), settings)
    learner = Learner(settings, programs, from_variables(model.variables), 1000)
    arrays = {"image": images, "boxes": boxes, "labels": labels, "masks": np.packbits(masks, -1)}
    arrays |= {"size": np.int32([case.size] * case.batch), "mask": np.ones(case.batch, np.bool_)}  # type: ignore[arg-type]
    batch = parallel.replicate(arrays)
    return lambda: learner.update(500, batch).block_until_ready()
