"""The checks of `vit-jax doctor`, which tries a machine before a run is trusted to it."""
