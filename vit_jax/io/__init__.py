"""Paths, buckets, locks, safe writes and the console."""
