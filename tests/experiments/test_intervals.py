import math

import numpy as np
import pytest
from scipy import stats

from icfg.experiments.report.intervals import jackknife_half_width, paired_interval


@pytest.mark.parametrize("count", [2, 3, 12])
def test_the_interval_is_that_of_the_paired_t_test(count):
    a, b = np.random.default_rng(count).normal(size=(2, count))
    mean, half_width = paired_interval(a - b)
    assert (mean - half_width, mean + half_width) == pytest.approx(tuple(stats.ttest_rel(a, b).confidence_interval()))


def test_one_seed_bounds_nothing_and_none_is_refused():
    assert paired_interval([0.5]) == (0.5, math.inf)
    with pytest.raises(ValueError, match="at least one"):
        paired_interval([])


def test_the_jackknife_of_a_mean_is_the_t_interval_of_its_groups():
    values = np.random.default_rng(0).normal(size=200)
    group = np.arange(200) % 10
    low, high = stats.ttest_1samp([values[group == g].mean() for g in range(10)], 0).confidence_interval()
    assert jackknife_half_width([values[group != g].mean() for g in range(10)]) == pytest.approx((high - low) / 2)
