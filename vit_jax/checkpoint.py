"""Upstream's name for reading an `.npz` file."""

from vit_jax.checkpoints.sources import read_npz_tree as load

__all__ = ["load"]
