"""The backbone seam: what other code may ask of a module, whatever its class.

Any linen module with the field `num_classes` and the call `module(images, train=...)` is a model.
Each of these members is optional, and buys more:

  features(images, train=...), strides    Maps from fine to coarse: the dense heads.
  precision                               A field, "float32" or "bfloat16": the key of that name.
  in_channels                             A field: 1 for a model that reads grey images.
  remat, scan_layers                      Fields: the keys of those names.
  layer_depths(names)                     Each parameter's depth below the head: `layer_decay`.
  position_grids(size)                    With the fields `image_size` and `position_resize`, the
                                          tables that are resized for another image size.
  merging_fields(share, size, depths)     The fields that merge away so many tokens: `merged_share`.
  default_preprocessing                   That of fresh weights.
  fine_tuning_lr                          The highest rate that `finetune` may give its body.
  head_sizes                              The attention heads' widths, for the log.
  idle_fields                             The fields that have no effect, each with the reason.
"""

from typing import Any

import flax.linen as nn

from vit_jax.config.preprocessing import GOOGLE_VIT, Preprocessing
from vit_jax.errors import UserError
from vit_jax.ops import attention

Size = tuple[int, int]
USUAL_SIZE = (224, 224)


def predicts(module: Any) -> str:
    """`classes` for an image, a class for each of its `pixels`, or its `objects`."""
    return getattr(module, "dense_output", "classes")


def is_dense(module: Any) -> bool:
    """Whether the module, or its class, is a dense head on a backbone."""
    return predicts(module) != "classes"


def body_of(module: Any) -> Any:
    """A dense model's backbone, or else the module itself."""
    return module.backbone if is_dense(module) else module


def is_ours(module: nn.Module) -> bool:
    """Whether its class is one of this package's, whose insides are known without a trace."""
    return type(body_of(module)).__module__.startswith("vit_jax.models.")


def has_precision(module: nn.Module) -> bool:
    """A field of that name may also be flax's own, which holds a `jax.lax.Precision`."""
    return getattr(body_of(module), "precision", None) in ("float32", "bfloat16")


def precision_of(module: nn.Module) -> str:
    """The type of its matmul operands."""
    return body_of(module).precision if has_precision(module) else "float32"


def is_resizable(module: nn.Module) -> bool:
    """Whether it says how its weights follow its field `image_size`."""
    return hasattr(body_of(module), "position_grids")


def size_of(module: nn.Module, images: Size | None = None) -> Size:
    """The image size that its parameters are made for. That of its `images` may have to tell."""
    own = getattr(body_of(module), "image_size", None)
    own = (own, own) if isinstance(own, int) else own
    if is_resizable(module) or is_dense(module):
        return own or USUAL_SIZE
    return images or own or USUAL_SIZE


def channels_of(module: nn.Module) -> int:
    """Those of its images."""
    return getattr(body_of(module), "in_channels", None) or 3


def default_preprocessing(module: nn.Module) -> Preprocessing:
    """Its authors', or else the whole image with pixels in [-1, 1]."""
    return getattr(body_of(module), "default_preprocessing", GOOGLE_VIT)


def require_maps(module: nn.Module) -> None:
    """Refuses a module that gives no feature maps."""
    if not (callable(getattr(module, "features", None)) and getattr(module, "strides", None)):
        raise UserError(
            f"{type(module).__name__} gives no feature maps; for them and for a dense head, it "
            "needs a method features(images, *, train) that returns a list, and their `strides`."
        )


def attention_kernels(module: nn.Module, *, train: bool) -> list[str]:
    """The names of the kernels that its attention is known to run on."""
    body = body_of(module)
    drops = train and getattr(body, "attention_dropout_rate", 0) > 0
    kernels = {
        attention.kernel_name(size, precision_of(module), drops_weights=drops)
        for size in getattr(body, "head_sizes", ())
    }
    return sorted(kernels.union(getattr(module, "head_kernels", ())))
