"""Elo ratings from the results of matches, under the Bradley-Terry model."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jmcts.training.evaluation import MAX_SCORE_VARIANCE, Z_SCORE

_ELO_PER_LOGIT = 400 / math.log(10)
_MAX_NEWTON_STEPS = 200
_TOLERANCE = 1e-9  # in logits


class Rating(NamedTuple):
    """An Elo rating with its standard error."""

    elo: float
    standard_error: float

    @property
    def interval(self) -> tuple[float, float]:
        """The lower and upper bound of `elo`, with 95% confidence."""
        half_width = Z_SCORE * self.standard_error
        return self.elo - half_width, self.elo + half_width


def compute_expected_score(elo_difference: float) -> float:
    """Computes `1 / (1 + 10 ** (-elo_difference / 400))`.

    Args:
        elo_difference: An agent's rating minus its opponent's.

    Returns:
        The agent's expected score.
    """
    return (1 + math.tanh(elo_difference / _ELO_PER_LOGIT / 2)) / 2


def fit_ratings(
    opening_scores: Mapping[tuple[int, int], np.ndarray], *, reference_index: int | None = None
) -> list[Rating]:
    """Fits one rating to each agent by maximum likelihood.

    The prior is one drawn opening for each free rating, divided among the matches, so that a
    perfect score has a finite rating. The standard errors are sandwich estimates with an opening
    as the unit, because the games of one opening are not independent. They are wider if the results
    do not fit one scale, as in a cycle of wins.

    Args:
        opening_scores: For each pair of agent indices, the first agent's mean score in the games
            of each opening, shape [openings]. The matches must be independent of each other.
        reference_index: The agent whose rating is 0. By default the mean rating is.

    Returns:
        The ratings, by agent index.

    Raises:
        ValueError: If the matches do not connect all agents.
    """
    pairs = np.array(list(opening_scores))
    agent_count = pairs.max() + 1
    identity = np.eye(agent_count)
    design = identity[pairs[:, 0]] - identity[pairs[:, 1]]  # [matches, agents]
    if np.linalg.matrix_rank(design) < agent_count - 1:
        raise ValueError(f"the matches must connect all agents, got pairs {pairs.tolist()}")
    prior_count = (agent_count - 1) / len(pairs)
    counts = np.array([len(scores) for scores in opening_scores.values()]) + prior_count
    totals = np.array([scores.sum() for scores in opening_scores.values()]) + prior_count / 2

    logits = np.zeros(agent_count)
    for _ in range(_MAX_NEWTON_STEPS):
        expected_scores = 1 / (1 + np.exp(-design @ logits))
        information = (design.T * counts * expected_scores * (1 - expected_scores)) @ design
        # Only differences are determined. This is the inverse for ratings with a mean of 0.
        inverse = np.linalg.inv(information + 1 / agent_count) - 1 / agent_count
        step = inverse @ design.T @ (totals - counts * expected_scores)
        step_size = np.abs(step).max()
        logits += step / max(step_size, 1)  # A full Newton step can overshoot.
        if step_size < _TOLERANCE:
            break

    squared_residuals = prior_count * MAX_SCORE_VARIANCE + np.array(
        [
            np.square(scores - expected_score).sum()
            for scores, expected_score in zip(opening_scores.values(), expected_scores, strict=True)
        ]
    )
    influence = inverse @ design.T  # [agents, matches]
    if reference_index is not None:
        logits = logits - logits[reference_index]
        influence = influence - influence[reference_index]
    standard_errors = np.sqrt(np.square(influence) @ squared_residuals)
    return [
        Rating(float(_ELO_PER_LOGIT * logit), float(_ELO_PER_LOGIT * error))
        for logit, error in zip(logits, standard_errors, strict=True)
    ]
