"""Now `vit_jax.tasks.start`."""

from vit_jax.released import alias

alias(__name__, "vit_jax.tasks.start")
