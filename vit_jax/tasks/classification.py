"""One label for each image."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from vit_jax import models
from vit_jax.checkpoints.weights import Params
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.data.device import to_model_input
from vit_jax.tasks.task import Arrays


@dataclasses.dataclass(frozen=True)
class Classification:
    """Softmax cross-entropy, and top-1 and top-5 accuracy.

    Attributes:
      outputs: for each of the data's classes, the model's output that stands for it.
    """

    module: models.Classifier
    preprocessing: Preprocessing
    outputs: Sequence[int]

    def losses(self, params: Params, batch: Arrays, key: Array) -> Float[Array, " batch"]:
        """Each example's training loss."""
        return optax.softmax_cross_entropy_with_integer_labels(*self._run(params, batch, key))

    def scores(self, params: Params, batch: Arrays) -> dict[str, Float[Array, " batch"]]:
        """Among equal logits the lowest class wins, so a constant output scores chance."""
        logits, labels = self._run(params, batch, None)
        hits = jax.lax.top_k(logits, min(5, logits.shape[-1]))[1] == labels[:, None]
        return {
            "top1": hits[:, 0].astype(jnp.float32),
            "top5": hits.any(axis=-1).astype(jnp.float32),
            "loss": optax.softmax_cross_entropy_with_integer_labels(logits, labels),
        }

    def scalars(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """`accuracy_test` is upstream's name for top-1."""
        names = {"top1": "accuracy_test", "top5": "top5_test", "loss": "test_loss"}
        return {scalar: metrics[metric] for metric, scalar in names.items()}

    def _run(self, params: Params, batch: Arrays, key: Array | None) -> tuple[Array, Array]:
        """Returns the logits and the right outputs. With a `key`, the model is in training mode."""
        images = to_model_input(batch["image"], batch.get("box"), self.preprocessing)
        rngs = None if key is None else {"dropout": key}
        logits = self.module.apply({"params": params}, images, train=key is not None, rngs=rngs)
        return jnp.asarray(logits), jnp.asarray(self.outputs)[batch["label"]]
