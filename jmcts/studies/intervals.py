"""Estimates with 95% confidence intervals."""

import math
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

_UPPER_QUANTILE = 0.975


class Interval(TypedDict):
    """An estimate and its 95% confidence interval.

    Attributes:
        mean: The point estimate.
        low: The lower bound.
        high: The upper bound.
    """

    mean: float
    low: float
    high: float


def estimate_mean(samples: ArrayLike) -> Interval:
    """Estimates a mean, with Student's t interval.

    Args:
        samples: At least two independent samples, of any shape.

    Returns:
        The sample mean and its interval.
    """
    values = np.asarray(samples, float).ravel()
    mean = float(values.mean())
    quantile = stats.t.ppf(_UPPER_QUANTILE, len(values) - 1)
    half_width = float(quantile * values.std(ddof=1) / math.sqrt(len(values)))
    return Interval(mean=mean, low=mean - half_width, high=mean + half_width)


def estimate_proportion(events: ArrayLike) -> Interval:
    """Estimates a probability, with Wilson's score interval.

    Args:
        events: Whether the event occurred in each independent trial, of any shape.

    Returns:
        The proportion of events and its interval.
    """
    event_mask = np.asarray(events, bool)
    binomial_test = stats.binomtest(int(event_mask.sum()), event_mask.size)
    low, high = binomial_test.proportion_ci(method="wilson")
    return Interval(mean=float(event_mask.mean()), low=float(low), high=float(high))


def estimate_auc(scores: ArrayLike, events: ArrayLike) -> Interval:
    """Estimates the area under the ROC curve, with DeLong's interval.

    Args:
        scores: The predictor, shape [B].
        events: Whether the event occurred, shape [B]. Each class needs at least two samples.

    Returns:
        The probability that an event has a higher score than a non-event, with ties as half.
    """
    values = np.asarray(scores, float)
    event_mask = np.asarray(events, bool)
    ranks = stats.rankdata(values)

    def compute_placements(class_mask: np.ndarray) -> np.ndarray:
        """Returns the fraction of the other class that each sample of this class outranks."""
        return (ranks[class_mask] - stats.rankdata(values[class_mask])) / (~class_mask).sum()

    positives = compute_placements(event_mask)
    negatives = compute_placements(~event_mask)
    mean = float(positives.mean())
    variance = positives.var(ddof=1) / len(positives) + negatives.var(ddof=1) / len(negatives)
    half_width = float(stats.norm.ppf(_UPPER_QUANTILE)) * math.sqrt(variance)
    return Interval(mean=mean, low=max(mean - half_width, 0), high=min(mean + half_width, 1))
