"""Compute 95% confidence intervals for the difference between two methods, from pairs of scores."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit


def paired_interval(differences: Sequence[float]) -> tuple[float, float]:
    """Return the mean of independent differences, one for each seed, and the half-width of its 95% t interval.

    A single difference says nothing about the spread, so its half-width is infinite.
    """
    count = len(differences)
    if count == 0:
        raise ValueError("an interval needs at least one difference")
    mean = float(np.mean(differences))
    if count == 1:
        return mean, math.inf
    t_quantile = stdtrit(count - 1, 0.975)
    deviation = np.std(differences, ddof=1)
    return mean, float(t_quantile * deviation / math.sqrt(count))


def jackknife_half_width(differences: Sequence[float]) -> float:
    """Return the half-width of a difference's 95% interval, by the delete-a-group jackknife.

    The images are split into G groups. `differences` holds G values, each computed with one group left out.
    """
    _, half_width = paired_interval(differences)
    # The interval is that of Tukey's pseudo-values, which spread G − 1 times as far as these values.
    return (len(differences) - 1) * half_width
