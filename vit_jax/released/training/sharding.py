"""Now `vit_jax.devices.sharding`."""

from vit_jax.released import alias

alias(__name__, "vit_jax.devices.sharding")
