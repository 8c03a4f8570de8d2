"""The seam for users' own augmentations, which `aug.custom` names."""

import abc

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from vit_jax.config import lists
from vit_jax.errors import UserError

Image = Float[Array, "height width 3"]


class Augmentation(abc.ABC):
    """A random change to one training image of a classifier.

    It runs on the device, after the crop, RandAugment and colour jitter, and before random erasing,
    mixup and CutMix.

    Example:
      class Noise(vit_jax.Augmentation):
          def __call__(self, key, image):
              return image + 0.05 * jax.random.normal(key, image.shape)

      vit_jax.register("noise", Noise())  # --config.aug.custom=noise
    """

    @abc.abstractmethod
    def __call__(self, key: Array, image: Image) -> Image:
        """Returns the changed image, in the same shape.

        Args:
          key: a random key, which is new for each image at each step.
          image: an RGB image, with values from 0 to 1.
        """


REGISTERED: dict[str, Augmentation] = {}


def named(names: str | None) -> dict[str, Augmentation]:
    """Returns the registered augmentations that `aug.custom` names, in its order."""
    return lists.registered(names, REGISTERED, "augmentation")


def apply(
    names: str, images: Float[Array, "batch height width 3"], seeds: UInt32[Array, " batch"]
) -> Array:
    """Applies the named augmentations, in turn, to images whose values run from 0 to 255."""

    def augment(image: Image, seed: Array) -> Image:
        for number, (name, augmentation) in enumerate(named(names).items()):
            changed = augmentation(jax.random.fold_in(jax.random.key(seed), number), image)
            if jnp.shape(changed) != image.shape:
                raise UserError(
                    f"The augmentation {name} must return an image of the shape {image.shape}, "
                    f"and it returned {jnp.shape(changed)}."
                )
            image = changed.astype(jnp.float32)
        return image

    return 255 * jax.vmap(augment)(images / 255, seeds)
