"""This project's side of `benchmarks.detectors` and `benchmarks.hub_models`."""

from collections.abc import Callable

import jax
import numpy as np

import vit_jax
from benchmarks.case import FAVOUR, OBJECT_CLASSES, DetectorCase
from vit_jax.config.settings import Settings
from vit_jax.devices import parallel
from vit_jax.models.backbone import predicts
from vit_jax.models.params.tree import from_variables
from vit_jax.tasks.dense.task import DensePrediction
from vit_jax.training.compiled_steps import CompiledSteps
from vit_jax.training.learner import Learner


def make_step(case: DetectorCase) -> Callable[[], object]:
    """The training step is the one that `vit-jax train` takes."""
    images = case.data()[0]
    model = vit_jax.create("resnet50", OBJECT_CLASSES, head=case.head, frozen_statistics=True)
    if not case.train:
        if box_head := model.variables["params"].get("box_head"):
            box_head["classes"]["bias"] = box_head["classes"]["bias"].at[1].add(FAVOUR)
        normalised = jax.device_put(images.astype(np.float32) / 127.5 - 1)
        return lambda: model.detect(normalised)
    return _training_step(model, case)


def make_loaded_step(case: DetectorCase, folder: str) -> Callable[[], object]:
    """Returns the training step of the model that the peer has saved in a folder."""
    return _training_step(vit_jax.load(folder), case)


def _training_step(model: vit_jax.Model, case: DetectorCase) -> Callable[[], object]:
    images, boxes, labels, masks = case.data()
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
    if predicts(model.module) == "pixels":  # A pixel's class is the number of masks on it.
        arrays = {"image": images, "labels": masks.sum(axis=1, dtype=np.int32)}
    arrays |= {"size": np.int32([case.size] * case.batch), "mask": np.ones(case.batch, np.bool_)}  # type: ignore[arg-type]
    batch = parallel.replicate(arrays)
    return lambda: learner.update(500, batch).block_until_ready()
