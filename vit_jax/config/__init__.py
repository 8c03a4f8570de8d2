"""The config keys, their defaults and their checks."""

from vit_jax.released import former_modules

__path__.append(former_modules(__name__))
