"""Reads OpenMMLab's checkpoints. `checkpoint.py` is the place to start."""
