"""Reads a folder that has a subfolder for each class. `folders.py` is the place to start."""
