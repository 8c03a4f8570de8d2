"""Now `vit_jax.tasks.features`."""

from vit_jax.released import alias

alias(__name__, "vit_jax.tasks.features")
