"""`method=linear` for dense models: only the head trains, on the maps of a frozen backbone.

Where training sees an image in only one or two ways, its maps are computed once and kept. They are
filed under the image's pixels, so a result never depends on what happens to be in the cache.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings, ImageSettings
from vit_jax.data.augment.on_device import on_canvas
from vit_jax.data.dense.loader import DenseLoader
from vit_jax.data.dense.source import Scenes
from vit_jax.data.pipeline.batching import Batches
from vit_jax.models.backbone import precision_of
from vit_jax.models.params.tree import Params, as_variables
from vit_jax.ops import hardware
from vit_jax.weights.weights import Weights

Maps = dict[str, Any]  # Entries of a batch: `map0` is the backbone's finest, and so on.


@contextlib.contextmanager
def frozen_backbone(batch: Mapping[str, Array]) -> Iterator[None]:
    """Makes a dense model read the batch's maps, or else run its backbone as in evaluation."""

    def features(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if not _asks_backbone(context):
            return call(*args, **kwargs)
        # The compiler drops whichever of these maps are replaced or not read.
        maps = call(*args, **kwargs | {"train": False})
        return [batch.get(f"map{level}", x).astype(x.dtype) for level, x in enumerate(maps)]

    with nn.intercept_methods(features):
        yield


class BackboneMaps:
    """Computes the maps of one frozen backbone, and keeps them until `cache_mb` is full."""

    def __init__(self, weights: Weights, cache_mb: int) -> None:
        self._params, self._room = jax.device_put(weights.params), cache_mb * 10**6
        self._compute = jax.jit(
            functools.partial(_maps_of, weights.module, weights.preprocessing),
            compiler_options=hardware.compiler_options(precision_of(weights.module)) or None,
        )
        self._kept: dict[Any, Maps] = {}

    def of(self, image: np.ndarray, size: np.ndarray, dtype: Any) -> Maps:
        """Returns the maps of an image that has `size` on its canvas."""
        key = (hashlib.sha256(image.tobytes()).digest(), image.shape, *size.tolist(), dtype)
        if key in self._kept:
            return self._kept[key]
        hardware.expect_program()
        found = self._compute(self._params, image[None], size[None])
        maps = {name: np.asarray(x)[0].astype(dtype) for name, x in found.items()}
        if (needed := sum(x.nbytes for x in maps.values())) <= self._room:
            self._kept[key], self._room = maps, self._room - needed
        return maps


@dataclasses.dataclass(frozen=True)
class MapFeed:
    """A `Feed` that adds the backbone's maps to a loader's batches."""

    loader: DenseLoader
    maps: BackboneMaps

    @property
    def split(self) -> Scenes:
        """The images that the loader reads."""
        return self.loader.split

    def training(
        self, size: int, pp: ImageSettings, seed: int, steps: range, aug: AugmentSettings
    ) -> Batches:
        """Yields training batches. Their maps are in bfloat16, which halves the cache."""
        return self._with_maps(self.loader.training(size, pp, seed, steps, aug), jnp.bfloat16)

    def evaluation(self, size: int) -> Batches:
        """Yields every image once. The maps are not rounded, so the score is the saved model's."""
        return self._with_maps(self.loader.evaluation(size), np.float32)

    def largest_batch(self, size: int, pp: ImageSettings) -> Self:
        """Returns a feed of only the images on the largest canvas."""
        return dataclasses.replace(self, loader=self.loader.largest_batch(size, pp))

    def _with_maps(self, batches: Batches, dtype: Any) -> Batches:
        with contextlib.closing(batches):
            for batch in batches:
                images = zip(batch.arrays["image"], batch.arrays["size"], strict=True)
                rows = [self.maps.of(image, size, dtype) for image, size in images]
                maps = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
                yield batch._replace(arrays={**batch.arrays, **maps})


def _maps_of(
    module: Any, preprocessing: Preprocessing, params: Params, pixels: Array, sizes: Array
) -> Maps:
    """Returns those of the backbone's maps that the head reads. The head itself is only traced."""
    found: Maps = {}

    def record(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        maps = call(*args, **kwargs)
        if _asks_backbone(context):
            finest = min(module.finest_stride, module.strides[-1])
            levels = [level for level, stride in enumerate(module.strides) if stride >= finest]
            found.update({f"map{level}": maps[level] for level in levels})
        return maps

    with nn.intercept_methods(record):
        images = on_canvas(pixels, sizes, preprocessing)
        module.apply(as_variables(params), images, sizes, method="predict")
    return found


def _asks_backbone(context: Any) -> bool:
    """Returns whether an intercepted call is the one in which a head asks for the maps."""
    return bool(context.method_name == "features" and context.module.path == ("backbone",))
