"""Now `vit_jax.models.lora`."""

from vit_jax.released import alias

alias(__name__, "vit_jax.models.lora")
