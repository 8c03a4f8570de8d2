"""Speed-ups that only apply on a CPU."""
