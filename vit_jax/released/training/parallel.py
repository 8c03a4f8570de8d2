"""Now `vit_jax.devices.parallel`."""

from vit_jax.released import alias

alias(__name__, "vit_jax.devices.parallel")
