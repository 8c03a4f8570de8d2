"""Deciding which images train, choose, calibrate and score. `owner.py` is the place to start."""
