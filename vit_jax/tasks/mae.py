"""Masked autoencoding (He et al., 2022): from a few of an image's patches, predict the rest."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import Settings
from vit_jax.data.augment.on_device import to_model_input
from vit_jax.data.pipeline.loader import Feed, Loader
from vit_jax.data.source import Address, checked_splits
from vit_jax.data.unlabelled import open_images, without_labels
from vit_jax.devices import hosts
from vit_jax.errors import UserError
from vit_jax.metrics.scorer import MeanScorer, Rows, Scorer
from vit_jax.models.backbone import size_of
from vit_jax.models.methods.mae import images_of, patches_of
from vit_jax.models.params.tree import Params
from vit_jax.models.shapes import Images
from vit_jax.tasks import start
from vit_jax.tasks.base import Context, Evaluation, Task
from vit_jax.tasks.classification.features import loader_for
from vit_jax.tasks.forward import Forward
from vit_jax.tasks.job import Arrays, Job, Losses
from vit_jax.visualize import reconstructions
from vit_jax.weights import adapt, mae_decoder
from vit_jax.weights.sources import read_weights
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Reconstruction:
    """MAE's bound task, whose loss is the squared error of the hidden patches' pixels."""

    module: Any
    preprocessing: Preprocessing

    def losses(self, params: Params, batch: Arrays, key: Array) -> Losses:
        """Returns each image's loss, under a new random mask."""
        for_mask, for_model = jax.random.split(key)
        images = to_model_input(batch["image"], batch.get("box"), self.preprocessing)
        model = Forward(self.module, self.module.with_fixed_positions(params), for_model)
        noise = jax.random.uniform(for_mask, (len(images), self.patches))
        return model.with_sown({"pixels": self.predict(model, images, noise)[0]}, len(images))

    def scores(self, params: Params, batch: Arrays) -> dict[str, Array]:
        """Returns each image's loss and pictures. Its mask depends only on its pixels."""
        images = to_model_input(batch["image"], batch.get("box"), self.preprocessing)
        keys = jax.vmap(jax.random.key)(batch["image"].sum((1, 2, 3), dtype=jnp.uint32))
        noise = jax.vmap(partial(jax.random.uniform, shape=(self.patches,)))(keys)
        loss, *filled = self.predict(Forward(self.module, params), images, noise)
        return {"loss": loss, "pictures": self._pictures(images, *filled)}

    def predict(
        self, model: Forward, images: Images, noise: Float[Array, "batch patches"]
    ) -> tuple[Array, Array, Array]:
        """Returns each image's loss, its hidden patches' indices, and their predicted pixels.

        The patches with the highest `noise` are hidden.

        Normalised predictions take each patch's true mean and variance, to be pixels again.
        """
        visible, hidden = jnp.split(noise.argsort(), [self.visible], axis=1)
        predicted = model(images, visible, hidden, method="reconstruct")
        patches = patches_of(images, self.module.patch_size)
        targets = jnp.take_along_axis(patches, hidden[..., None], axis=1)
        mean, deviation = jnp.zeros(()), jnp.ones(())
        if self.module.normalised_targets:
            mean = targets.mean(-1, keepdims=True)
            deviation = jnp.sqrt(targets.var(-1, ddof=1, keepdims=True) + 1e-6)
        loss = jnp.square(predicted - (targets - mean) / deviation).mean((1, 2))
        return loss, hidden, predicted * deviation + mean

    def scalars(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Returns the held-out loss, for the run's curves."""
        return {"test_loss": metrics["loss"]}

    @property
    def patches(self) -> int:
        """The number of patches in an image."""
        return math.prod(self.module.grid(self.preprocessing.size))

    @property
    def visible(self) -> int:
        """The number of patches that the encoder sees, rounded down as in the authors' code."""
        return int(self.patches * (1 - self.module.mask_ratio))

    def _pictures(self, images: Images, hidden: Array, predicted: Array) -> Array:
        """Returns each image as it is, as the encoder saw it, and as the decoder filled it in."""
        pp, size, rows = self.preprocessing, self.module.patch_size, np.arange(len(images))[:, None]
        patches = patches_of(images, size)
        forms = (patches, patches.at[rows, hidden].set(0), patches.at[rows, hidden].set(predicted))
        views = jnp.stack([images_of(x, size, self.module.grid(pp.size)) for x in forms], axis=1)
        levels = 255 * (views * np.array(pp.std) + np.array(pp.mean)).clip(0, 1)
        return levels.round().astype(jnp.uint8)


class ReconstructionScorer(MeanScorer):
    """MAE's `Scorer`, which averages the loss and draws a few reconstructions in any `folder`."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder, self._pictures = folder, list[np.ndarray]()

    def add(self, batch: Rows, scores: Rows, rows: Sequence[int]) -> None:
        """Adds the losses of some rows of a batch, and keeps the first few pictures."""
        super().add(batch, {"loss": scores["loss"]}, rows)
        self._pictures += [*scores["pictures"][rows[: reconstructions.SHOWN - len(self._pictures)]]]

    def metrics(self, totals: Sequence[Any], examples: int) -> dict[str, float]:
        """Draws the pictures, and returns the mean `loss`."""
        if self._folder and self._pictures and hosts.is_first():
            reconstructions.draw(self._pictures, self._folder)
        return super().metrics(totals, examples)


class Mae(Task):
    """Pretrains a ViT on any images."""

    config_keys = start.CROP_KEYS | {"mae."}

    def data(self, settings: Settings, given: Any = None) -> start.Data:
        """Opens a folder of images, or a classifier's data set."""
        address = start.address_of(settings)
        dataset = open_images(address, given)
        start.require_data_keys_used(address, dataset)
        splits = checked_splits(dataset, settings.pp.train, settings.pp.test)
        return start.Data.of(dataset, (), *splits)

    def has_classes(self, weights: Weights, data: start.Data) -> bool:
        """Returns True, since MAE needs no classes."""
        return True

    def compared(self, data: start.Data) -> tuple[str, ...]:
        """Returns the name of the held-out loss, by which a sweep chooses."""
        return ("loss",)

    def first_weights(
        self, settings: Settings, data: start.Data, read: start.ReadWeights
    ) -> Weights:
        """Returns a ViT with no head, and the decoder that it came with or a fresh one."""
        origin, crop = start.Origin.of(settings, 0), settings.pp.crop
        if origin.seed is None:
            _LOG.info("Starting from %s.", origin.name)
            weights = read(origin._replace(with_decoder=True))
            weights.require_classifier()
            if crop and (crop, crop) != size_of(weights.module, weights.preprocessing.size):
                weights = adapt.with_image_size(weights, crop)
            weights = adapt.with_new_head(weights, 0)
        else:
            _LOG.info("Starting %s from scratch.", origin.name)
            if settings.model.position_embedding not in (None, "sincos2d"):
                raise UserError("MAE's positions are sincos2d; leave position_embedding unset.")
            weights = read(origin.with_fields(position_embedding="sincos2d"))
        weights = mae_decoder.with_decoder(weights, settings.mae.overrides(), settings.seed)
        preprocessing = start.fitted_preprocessing(weights.preprocessing, settings.pp)
        return Weights(weights.module, weights.params, preprocessing)

    def job(self, settings: Settings, data: start.Data, weights: Weights, context: Context) -> Job:
        """Returns a job on crops that have no other augmentation."""
        task = Reconstruction(weights.module, weights.preprocessing)
        if not 0 < task.visible < task.patches:
            raise UserError(
                f"mae.mask_ratio={task.module.mask_ratio:g} leaves {task.visible} of an image's "
                f"{task.patches} patches visible, and there must be some of each kind."
            )
        _LOG.info("The encoder sees %d of %d patches.", task.visible, task.patches)
        train, test = (
            loader_for(without_labels(split), weights.preprocessing, settings, cache_mb)
            for split, cache_mb in ((data.train, settings.cache_mb), (data.test, 0))
        )
        scorer: Callable[[], Scorer] = partial(ReconstructionScorer, context.folder)
        return Job(task, train, test, context.total_steps, scorer=scorer, score_names=("loss",))

    def weights_to_score(self, source: str) -> Weights:
        """Reads weights together with their decoder."""
        return read_weights(source, {}, with_decoder=True)

    def open_for(self, weights: Weights, address: Address) -> Any:
        """Opens any images, with or without labels."""
        return open_images(address)

    def evaluation(
        self, weights: Weights, dataset: Any, split: str, out: Path | None
    ) -> Evaluation:
        """Returns an evaluation that draws some reconstructions in `out`."""
        feed: Feed = Loader(without_labels(dataset.split(split)), weights.preprocessing)
        task = Reconstruction(weights.module, weights.preprocessing)
        return Evaluation(task, feed, 64, ReconstructionScorer(out))
