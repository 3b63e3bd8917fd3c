"""Confidence intervals, against known values."""

import numpy as np
import pytest

from jmcts.studies import intervals


def test_mean_has_students_interval():
    expected = {"mean": 2, "low": -0.484, "high": 4.484}
    assert intervals.estimate_mean([1, 2, 3]) == pytest.approx(expected, abs=1e-3)


def test_proportion_has_wilsons_interval():
    expected = {"mean": 0.8, "low": 0.490, "high": 0.943}
    assert intervals.estimate_proportion([1] * 8 + [0] * 2) == pytest.approx(expected, abs=1e-3)


def test_auc_is_the_fraction_of_correctly_ordered_pairs():
    rng = np.random.default_rng(0)
    events = np.arange(50) < 20
    scores = rng.integers(4, size=50) + events  # Integers, so that there are ties.
    pair_scores = np.sign(scores[events, None] - scores[~events]) / 2 + 0.5
    variance = pair_scores.mean(1).var(ddof=1) / 20 + pair_scores.mean(0).var(ddof=1) / 30
    mean = pair_scores.mean()
    half_width = 1.96 * np.sqrt(variance)
    expected = {"mean": mean, "low": mean - half_width, "high": mean + half_width}
    assert intervals.estimate_auc(scores, events) == pytest.approx(expected, abs=1e-4)
