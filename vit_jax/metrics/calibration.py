"""The expected calibration error (Guo et al., 2017)."""

import numpy as np

CALIBRATION_BINS = 15


def calibration_gaps(probabilities: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Returns, for each bin of probability, the expected events less those that happened."""
    bins = np.ceil(np.nan_to_num(probabilities) * CALIBRATION_BINS).astype(int) - 1
    gaps = probabilities.astype(float) - outcomes
    return np.bincount(bins.clip(0, CALIBRATION_BINS - 1).ravel(), gaps.ravel(), CALIBRATION_BINS)
