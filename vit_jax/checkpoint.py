"""Offers `load`, which reads an `.npz` file as in Google's vision_transformer repository."""

from vit_jax.weights.sources import read_npz_tree as load

__all__ = ["load"]
