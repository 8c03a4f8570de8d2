"""Reads transformers' model folders. `transformers_folder.py` is the place to start."""
