"""Now `vit_jax.tasks.review`."""

from vit_jax.released import alias

alias(__name__, "vit_jax.tasks.review")
