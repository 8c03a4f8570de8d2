"""Whole images with boxes, masks or label maps."""
