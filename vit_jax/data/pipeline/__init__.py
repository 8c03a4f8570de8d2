"""Turns a split into batches. `loader.py` is the place to start."""
