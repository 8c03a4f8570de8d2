"""Now `vit_jax.devices.hosts`."""

from vit_jax.released import alias

alias(__name__, "vit_jax.devices.hosts")
