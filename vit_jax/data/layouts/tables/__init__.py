"""Reads labels from tables, lists and tar shards. `layout.py` is the place to start."""
