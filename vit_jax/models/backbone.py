"""What other code may ask of a model, whatever its class.

Any linen module with the field `num_classes` and the call `module(images, train=...)` is a model.
Each of these optional members enables more:

  features(images, train=...), strides    Feature maps from fine to coarse, for the dense heads.
  precision, remat, scan_layers           Fields that the config keys of those names set.
  in_channels                             A field, which is 1 if the model reads grey images.
  layer_depths(names)                     Each parameter's depth below the head, for `layer_decay`.
  position_grids(size)                    The position tables to resize for another image size. It
                                          needs the fields `image_size` and `position_resize`.
  default_preprocessing                   The preprocessing for freshly initialised weights.
  head_sizes                              The widths of the attention heads, for the log.
  cpu_chunk_pixels                        The fewest pixels of a batch that a CPU infers at a time.

A dense model is a backbone with a head for segmentation or detection. The functions here accept one
too, and answer for its backbone.
"""

from typing import Any

import flax.linen as nn

from vit_jax.config.preprocessing import FROM_SCRATCH, Preprocessing
from vit_jax.errors import UserError

Size = tuple[int, int]
DEFAULT_IMAGE_SIZE = (224, 224)


def predicts(module: Any) -> str:
    """Returns what a model predicts: "classes" for an image, classes of "pixels", or "objects"."""
    return getattr(module, "dense_output", "classes")


def is_dense(module: Any) -> bool:
    """Returns whether a module, or a module's class, is a dense head on a backbone."""
    return predicts(module) != "classes"


def backbone_of(module: Any) -> Any:
    """Returns a dense model's backbone, or else the module itself."""
    return module.backbone if is_dense(module) else module


def has_built_in_class(module: nn.Module) -> bool:
    """Returns whether the backbone's class is one of this package's, and not a user's subclass."""
    return type(backbone_of(module)).__module__.startswith("vit_jax.models.")


def has_precision(module: nn.Module) -> bool:
    """Returns whether `precision` is "float32" or "bfloat16", and not flax's `lax.Precision`."""
    return getattr(backbone_of(module), "precision", None) in ("float32", "bfloat16")


def precision_of(module: nn.Module) -> str:
    """Returns the type of the model's matmul operands: "float32" or "bfloat16"."""
    return backbone_of(module).precision if has_precision(module) else "float32"


def is_resizable(module: nn.Module) -> bool:
    """Returns whether the model says how to adapt its weights to another `image_size`."""
    return hasattr(backbone_of(module), "position_grids")


def size_of(module: nn.Module, input_size: Size | None = None) -> Size:
    """Returns the image size that a model's parameters are made for.

    A classifier that can't be resized is taken to fit `input_size`, the size of its actual images.
    """
    declared = getattr(backbone_of(module), "image_size", None)
    if isinstance(declared, int):
        declared = (declared, declared)
    if is_resizable(module) or is_dense(module):
        return declared or DEFAULT_IMAGE_SIZE
    return input_size or declared or DEFAULT_IMAGE_SIZE


def channels_of(module: nn.Module) -> int:
    """Returns the number of channels in the model's input images."""
    return getattr(backbone_of(module), "in_channels", None) or 3


def default_preprocessing(module: nn.Module) -> Preprocessing:
    """Returns the model's own preprocessing, or else the whole image with pixels in [-1, 1]."""
    return getattr(backbone_of(module), "default_preprocessing", FROM_SCRATCH)


def require_maps(module: nn.Module) -> None:
    """Raises an error unless the module can return feature maps."""
    if not (callable(getattr(module, "features", None)) and getattr(module, "strides", None)):
        raise UserError(
            f"{type(module).__name__} gives no feature maps; for them and for a dense head, it "
            "needs a method features(images, *, train) that returns a list, and their `strides`."
        )
