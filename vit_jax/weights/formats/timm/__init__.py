"""Reads timm's model folders. `timm_folder.py` is the place to start."""
