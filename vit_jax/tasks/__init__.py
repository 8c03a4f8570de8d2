"""What a model is trained for: each task is a loss, metrics and a batch layout."""

from vit_jax.released import former_modules

__path__.append(former_modules(__name__))
