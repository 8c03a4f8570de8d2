"""From settings to a finished run."""

import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

from vit_jax import models
from vit_jax.config.settings import Settings
from vit_jax.data.datasets import open_dataset
from vit_jax.data.loader import Loader
from vit_jax.errors import UserError, abridged
from vit_jax.model import in_precision, summary
from vit_jax.tasks.classification import Classification
from vit_jax.training import parallel, start
from vit_jax.training.evaluation import describe
from vit_jax.training.loop import Job, Trainer
from vit_jax.training.workdir import Workdir

_LOG = logging.getLogger(__name__)


def train(settings: Settings, folder: str | Path) -> dict[str, Any]:
    """Runs or resumes training in a folder, and returns the contents of its results.json.

    The quick checks come first, then the data, and only then any download or compilation.
    """
    workdir = Workdir(folder, settings)
    parallel.check_batch(settings.batch, settings.accum_steps)
    start.check_model(settings)
    with workdir.logging():
        _make_trainer(settings, workdir).run()
        results = workdir.results()
        _LOG.info("The run has ended, with %s.", describe(results))
        _LOG.info("Use it with --model=%s", workdir.path)
    return results


def _make_trainer(settings: Settings, workdir: Workdir) -> Trainer:
    name = settings.dataset or ""
    dataset = open_dataset(name, settings.tfds_data_dir, settings.tfds_manual_dir)
    train_split, test_split = start.choose_splits(dataset, settings)
    _LOG.info(
        "Data: %s, with %d classes (%s); %d images in %s and %d in %s.",
        *(name, len(dataset.classes), abridged(dataset.classes, 4)),
        *(train_split.size, train_split.name, test_split.size, test_split.name),
    )
    total_steps = settings.total_steps or math.ceil(
        (settings.epochs or 0) * train_split.size / settings.batch
    )
    if (settings.warmup_steps or 0) > total_steps:
        _LOG.warning("warmup_steps exceeds the run's %d, so base_lr is never reached.", total_steps)

    if steps := workdir.saved.steps():
        weights = workdir.saved.weights({})
        same_images = workdir.saved.run()["fingerprint"] == train_split.fingerprint
        if not same_images or weights.labels != dataset.classes:
            raise UserError(
                f"{workdir.path} holds a different run: the training images or classes of {name} "
                "have changed since it began; restore them, or choose another --workdir."
            )
        _LOG.info("Resuming after step %d of %d.", steps[-1], total_steps)
    else:
        weights = start.first_weights(settings, dataset.classes)
    module = models.with_fields(
        weights.module, remat=settings.remat, scan_layers=settings.scan_layers
    )
    weights = in_precision(dataclasses.replace(weights, module=module), settings.precision)
    _LOG.info("%s", summary(weights.module, train=True, params=weights.params))

    preprocessing = weights.preprocessing
    job = Job(
        Classification(weights.module, preprocessing, range(len(dataset.classes))),
        Loader(train_split, preprocessing, settings.cache_mb),
        Loader(test_split, preprocessing),
        total_steps,
    )
    return Trainer(settings, job, weights, workdir)
