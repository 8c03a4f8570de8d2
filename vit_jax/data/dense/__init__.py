"""Whole images with boxes, masks or label maps."""

from vit_jax.released import former_modules

__path__.append(former_modules(__name__))
