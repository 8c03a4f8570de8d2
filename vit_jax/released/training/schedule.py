"""Now `vit_jax.optim.schedule`."""

from vit_jax.released import alias

alias(__name__, "vit_jax.optim.schedule")
