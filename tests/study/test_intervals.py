"""The intervals against SciPy's t interval, and their coverage of a known mean in simulated experiments."""

import numpy as np
import pytest
from scipy import stats

from hyperdn_lib.study.intervals import compute_difference_interval, compute_mean_interval, compute_ratio_interval

PHOTOS = np.repeat(np.arange(30), 3)


def simulate_gaps(rng, photo_effects, mean, seed_count=4):
    """Return log-normal gaps with the given expectation, whose crops share their photograph's difficulty."""
    seed_effects = rng.lognormal(-(0.3**2) / 2, 0.3, (seed_count, 1))
    return mean * seed_effects * photo_effects[PHOTOS] * rng.exponential(1, (seed_count, len(PHOTOS)))


def test_coverage_is_near_95_percent_on_skewed_clustered_gaps():
    rng, covered = np.random.default_rng(0), []
    for _ in range(600):
        photo_effects = rng.lognormal(-(0.8**2) / 2, 0.8, 30)
        first, second = simulate_gaps(rng, photo_effects, 0.5), simulate_gaps(rng, photo_effects, 0.2)
        intervals = {
            0.5: compute_mean_interval(first, PHOTOS),
            0.3: compute_difference_interval(first, second, PHOTOS),
            2.5: compute_ratio_interval(first, second, PHOTOS),
        }
        covered.append([interval.lower < truth < interval.upper for truth, interval in intervals.items()])
    coverage = np.mean(covered, axis=0)
    assert (coverage > 0.925).all() and (coverage < 0.995).all(), coverage


def test_symmetric_values_of_one_seed_give_students_interval():
    values = np.array([[-3.0, -1, 0.5, 2, 4]])
    expected = stats.ttest_1samp(values[0], 0).confidence_interval()
    assert compute_mean_interval(values, range(5))[1:3] == pytest.approx(expected)
    assert compute_difference_interval(values, 0 * values, range(5))[1:3] == pytest.approx(expected)


def test_repeated_crops_of_one_photograph_do_not_narrow_the_interval():
    values = np.random.default_rng(0).exponential(1, (3, 10))
    repeated = compute_mean_interval(np.tile(values, 5), np.tile(np.arange(10), 5))
    assert repeated == pytest.approx(compute_mean_interval(values, range(10)))


def test_the_lower_bound_of_a_gap_is_positive_without_clipping():
    values = np.array([[0.25], [0.33], [0.66]]) * np.ones(10)
    assert 0 < compute_mean_interval(values, range(10)).lower < 0.25
