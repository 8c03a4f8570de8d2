"""Computes a teacher's outputs once for a whole split, and keeps them in the cache."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.config.settings import AugmentSettings, ImageSettings, Settings
from vit_jax.data.pipeline.loader import Batches, Loader
from vit_jax.data.source import Split
from vit_jax.devices import hosts
from vit_jax.errors import NotFiniteOutputError
from vit_jax.io.files import cache_folder, replacing
from vit_jax.models.backbone import precision_of
from vit_jax.models.params.tree import Params
from vit_jax.splits.hashing import hash_images
from vit_jax.tasks.classification.features import Extractor
from vit_jax.tasks.forward import Forward
from vit_jax.weights.weights import Weights, digest_of

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class WithOutputs:
    """A loader whose training batches also have each image's row of `outputs`."""

    loader: Loader
    outputs: Callable[[], np.ndarray]

    @property
    def split(self) -> Split:
        """The split that the loader reads."""
        return self.loader.split

    def training(
        self, size: int, pp: ImageSettings, seed: int, steps: range, aug: AugmentSettings
    ) -> Batches:
        """Yields training batches. The outputs are computed when the first one is wanted."""
        if not steps:
            return
        outputs, drawn = self.outputs(), iter(self.loader.drawn(size, seed, steps, aug))
        with contextlib.closing(self.loader.training(size, pp, seed, steps, aug)) as batches:
            for batch in batches:
                shares = np.split(np.array([*itertools.islice(drawn, size)]), jax.process_count())
                batch.arrays["outputs"] = np.asarray(outputs[shares[jax.process_index()]])
                yield batch

    def evaluation(self, size: int) -> Batches:
        """Returns the loader's evaluation batches, which need no outputs."""
        return self.loader.evaluation(size)

    def largest_batch(self, size: int, pp: ImageSettings) -> Self:
        """Returns this feed, since all of its batches have one shape."""
        return self


def outputs_of(
    weights: Weights, split: Split, settings: Settings, is_dry: bool
) -> Callable[[], np.ndarray]:
    """Returns a function that gives a model's logits for a split. In a dry run they are zero."""
    shape = split.size, weights.module.num_classes
    if is_dry:
        return lambda: np.broadcast_to(np.float32(0), shape)

    @functools.cache
    def outputs() -> np.ndarray:
        model = f"{digest_of(weights)} {precision_of(weights.module)} {settings.pp.resize_on_host}"
        images = hash_images(split)["digest"]
        name = hashlib.sha256(model.encode() + images.tobytes()).hexdigest()[:32]
        path, stored = cache_folder() / "outputs" / f"{name}.npy", None
        with contextlib.suppress(OSError, ValueError, EOFError):
            stored = np.load(path, mmap_mode="r")
        if all(hosts.gather(stored is not None)):
            _LOG.info("Reading the teacher's outputs from %s.", path)
            return np.asarray(stored)
        _LOG.info("Computing the teacher's outputs for %d images, into %s.", split.size, path)
        extract = Extractor(weights.module, weights.preprocessing, settings, _logits)
        values = extract(extract.layout.place(weights.params), split).values
        if not np.isfinite(values).all():
            raise NotFiniteOutputError
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            np.save(scratch, values)
        return values

    return outputs


def _logits(module: Any, params: Params, images: jax.Array) -> jax.Array:
    return jnp.asarray(Forward(module, params)(images), jnp.float32)
