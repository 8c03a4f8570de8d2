"""Rescales a PVT's parameters so that all its norms can have one epsilon, with the same outputs.

A norm gives the same result if its input is multiplied by c and its epsilon by c squared.
"""

import math
import re

import numpy as np

from vit_jax.models import PyramidVisionTransformer
from vit_jax.models.params.tree import Params, flatten, nest

# The layers whose outputs add up to what a stage's blocks and its last norm read.
_RESIDUAL = r"stage\d_(embedding_norm|positions|block\d+/.*/(out|Dense_1))/|cls$"


def with_one_epsilon(module: PyramidVisionTransformer, params: Params, epsilon: float) -> Params:
    """Returns the parameters for a PVT that is `module` but for having `epsilon` in every norm."""
    own_epsilons = {
        r"stage\d_embedding/": module.patch_norm_eps,
        r".*/reduction/conv/": module.reduction_norm_eps,
        _RESIDUAL: module.norm_eps,
    }
    if module.version == 1 and epsilon != module.norm_eps:
        raise ValueError("PVT v1 has no norm between its stages, so norm_eps must stay.")

    def factor(name: str) -> float:
        found = (own for pattern, own in own_epsilons.items() if re.match(pattern, name))
        return math.sqrt(epsilon / next(found, epsilon))

    return nest({x: np.asarray(y) * np.float32(factor(x)) for x, y in flatten(params).items()})
