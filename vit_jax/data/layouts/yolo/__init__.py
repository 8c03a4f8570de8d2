"""Reads YOLO's annotations. `yolo.py` is the place to start."""
