"""Reads published and saved weights, and adapts them to a new task. Start at `sources.py`."""
