"""Upstream's name for reading an `.npz` file."""

from vit_jax.weights.sources import read_npz_tree as load

__all__ = ["load"]
