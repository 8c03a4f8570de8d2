"""Now `vit_jax.recipes.pretraining`."""

from vit_jax.released import alias

alias(__name__, "vit_jax.recipes.pretraining")
