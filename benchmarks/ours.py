"""This project's side of the benchmark."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import numpy as np

import vit_jax
from benchmarks.case import CLASSES, LEARNING_RATE, SIZE, WEIGHT_DECAY, Case, Machine
from benchmarks.sides import cpu_name, peak_resident_bytes
from vit_jax import models
from vit_jax.config.settings import Settings
from vit_jax.devices import parallel
from vit_jax.models.params.tree import from_variables, nest, param_shapes
from vit_jax.ops import hardware
from vit_jax.ops.matmul import matmul
from vit_jax.tasks.classification.losses import Classification
from vit_jax.training.compiled_steps import CompiledSteps
from vit_jax.training.learner import Learner


def machine(precision: str) -> Machine:
    """Describes the device."""
    platform = hardware.platform()
    name = cpu_name() if platform == "cpu" else jax.devices()[0].device_kind
    return Machine(platform, name, jax.local_device_count(), hardware.resolve_precision(precision))


def make_step(case: Case) -> Callable[[], object]:
    """The training step is the one that `vit-jax train` takes."""
    images, labels = case.data()
    model = vit_jax.create(case.model, CLASSES, precision=case.precision, drop_path_rate=0.0)
    if not case.train:
        normalised = jax.device_put(case.normalised())
        return lambda: model(normalised).block_until_ready()

    settings = Settings(
        method=case.method,
        precision=model.module.precision,
        optimizer="adamw",
        optim_dtype="float32",
        base_lr=LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
    )
    task = Classification(model.module, model.preprocessing, range(CLASSES))
    programs = CompiledSteps(task, settings)
    learner = Learner(settings, programs, from_variables(model.variables), 1000)
    mask = np.ones(case.batch, np.bool_)
    batch = parallel.replicate({"image": images, "label": labels, "mask": mask})
    return lambda: learner.update(500, batch).block_until_ready()


def make_matmul(size: int, precision: str) -> Callable[[], object]:
    """One product of square matrices, which sets the rate that a model could reach at best."""
    matrix = jax.random.normal(jax.random.key(0), (size, size)).astype(precision)
    product = jax.jit(
        lambda a, b: matmul(a, b, precision), compiler_options=hardware.compiler_options(precision)
    )
    return lambda: product(matrix, matrix).block_until_ready()


def matmul_flops(case: Case) -> float:
    """Operations in a step's dense products. A gradient counts as two more forward passes."""
    module = models.get_model(case.model, image_size=SIZE)
    shapes = param_shapes(module).items()
    params = nest({name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes})
    image = jax.ShapeDtypeStruct((1, SIZE, SIZE, 3), np.float32)
    program = jax.make_jaxpr(lambda p, x: module.apply({"params": p}, x, train=False))
    return 2 * _multiplies(program(params, image).jaxpr) * case.batch * (3 if case.train else 1)


def _multiplies(program: Any) -> int:
    total = 0
    for step in program.eqns:
        outputs = step.outvars[0].aval.size if step.outvars else 0
        if step.primitive.name == "dot_general":
            (axes, _), _ = step.params["dimension_numbers"]
            total += outputs * math.prod(step.invars[0].aval.shape[axis] for axis in axes)
        elif step.primitive.name == "conv_general_dilated":
            total += outputs * math.prod(step.invars[1].aval.shape[:-1])
        inner = jax.extend.core.jaxprs_in_params(step.params)
        total += step.params.get("length", 1) * sum(map(_multiplies, inner))
    return total


def peak_bytes() -> int:
    """The device's peak memory, or on CPU the process's."""
    stats = jax.devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] if stats else peak_resident_bytes()
