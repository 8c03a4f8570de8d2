"""Measuring how well weights transfer: sweeps, VTAB-1k and the few-shot probe."""
