"""Draws attention maps, predictions, training curves and the papers' figures."""
