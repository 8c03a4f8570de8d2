"""Describes a module's parameters: their names, shapes, roles and depths."""
