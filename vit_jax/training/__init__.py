"""The one training loop, and what it needs: optimizers, devices, evaluation, the workdir."""

from vit_jax.released import former_modules

__path__.append(former_modules(__name__))
