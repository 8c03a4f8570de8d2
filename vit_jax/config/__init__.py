"""The config keys, their defaults and their checks."""
