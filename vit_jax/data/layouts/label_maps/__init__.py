"""Reads folders of images and label maps. `label_maps.py` is the place to start."""
