"""This project's side of the benchmark, with `precision=auto`."""

from collections.abc import Callable

import jax
import numpy as np

import vit_jax
from benchmarks.case import CLASSES, LEARNING_RATE, WEIGHT_DECAY, Case
from vit_jax.config.settings import Settings
from vit_jax.tasks.classification import Classification
from vit_jax.training import parallel
from vit_jax.training.optimizer import make_optimizer, make_schedule
from vit_jax.training.step import State, make_update


def make_step(case: Case) -> Callable[[], object]:
    """The training step is the one that `vit-jax train` takes."""
    images, labels = case.data()
    model = vit_jax.create(case.model, CLASSES, precision="auto", drop_path_rate=0.0)
    if not case.train:
        normalised = jax.device_put(images.astype(np.float32) / 127.5 - 1)
        return lambda: model(normalised).block_until_ready()

    settings = Settings(
        optimizer="adamw", optim_dtype="float32", base_lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY
    )
    optimizer = make_optimizer(settings, make_schedule(settings, total_steps=1000))
    task = Classification(model.module, model.preprocessing, range(CLASSES))
    update = make_update(task, optimizer, accum_steps=1, seed=0)
    params = model.variables["params"]
    state = parallel.replicate(State(np.int32(0), params, optimizer.init(params)))
    mask = np.ones(case.batch, np.bool_)
    batch = parallel.replicate({"image": images, "label": labels, "mask": mask})

    def step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(update(state, batch))

    return step
