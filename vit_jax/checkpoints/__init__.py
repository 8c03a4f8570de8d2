"""Weights in and out: one reader for each format, the catalogue, and adapting to a new task."""
