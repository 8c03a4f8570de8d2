"""Now `vit_jax.recipes.dense`."""

from vit_jax.released import alias

alias(__name__, "vit_jax.recipes.dense")
