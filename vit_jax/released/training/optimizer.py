"""Now `vit_jax.optim.optimizer`."""

from vit_jax.released import alias

alias(__name__, "vit_jax.optim.optimizer")
