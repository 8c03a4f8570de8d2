"""Now `vit_jax.optim.averaging`."""

from vit_jax.released import alias

alias(__name__, "vit_jax.optim.averaging")
