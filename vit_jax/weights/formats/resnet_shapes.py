"""What the shapes of a ResNet's arrays, under torchvision's and timm's names, say of it."""

from typing import Any

from vit_jax.weights import strict
from vit_jax.weights.strict import Arrays

# timm's names for those that differ from one another only in their shapes.
PLAIN = r"((wide_)?resnet\d+(_2)?|resnext\d+_\d+x\d+d)(\.\w+)?"


def architecture(arrays: Arrays) -> dict[str, Any]:
    """Fields of `ResNet`, other than its head's."""
    bottleneck = "layer1.0.conv3.weight" in arrays
    inner, inputs, *_ = strict.shape_of(arrays, "layer1.0.conv2.weight", 4)
    return {
        "depths": [strict.highest_index(arrays, rf"layer{n}\.(\d+)") + 1 for n in (1, 2, 3, 4)],
        "bottleneck": bottleneck,
        "groups": max(inner // inputs, 1),
        "width": strict.shape_of(arrays, "conv1.weight", 4)[0],
        "inner_width": inner,
        "in_channels": strict.inputs_of(arrays, "conv1.weight", 1),
    }
