"""Compares finished runs: groups them by setting, and makes a table with paired intervals."""
