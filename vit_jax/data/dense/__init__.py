"""Data for detection and segmentation. `source.py` is the place to start."""
