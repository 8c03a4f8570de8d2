"""The scores that are computed over a whole split."""
