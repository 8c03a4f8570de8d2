"""Reads COCO's annotations. `coco.py` is the place to start."""
