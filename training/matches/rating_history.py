"""The ratings of a run's networks, and the weights of those that later ones play against.

Each network plays one earlier network, so the matches form a tree. The Bradley-Terry fit of a tree
is the sum of the fits of its matches: a new rating changes no earlier one, and variances add.
"""

import logging
import math
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import serialization

from jmcts.training.adapters.network import Weights
from jmcts.training.checkpointing import store
from jmcts.training.matches.ratings import Rating, compute_expected_score, fit_ratings
from jmcts.training.run_directory import RATINGS_DIRECTORY, write_atomically

_MAX_RECENT_NETWORKS = 4
# Above this, the next network might win every game, which shows only a lower bound on its rating.
_MAX_EXPECTED_SCORE = 0.75
# The standard error of a match between equal networks, in Elo, until a match has measured it.
_DEFAULT_MATCH_ERROR = 60.0

_logger = logging.getLogger("jmcts")


class RatedNetwork(NamedTuple):
    """The network after an iteration, with its rating relative to the run's first network."""

    iteration: int
    rating: Rating
    weights: Weights


class RatingHistory:
    """The candidates for a run's next rating match, which `ratings/N.msgpack` stores.

    Args:
        run_directory: The locked run directory.
        iteration: The iteration that the run starts or resumes from. Later files are removed, as
            those iterations will be rerun.
        weights: The weights after `iteration`. Their rating is 0 if no earlier network has one.
    """

    def __init__(self, run_directory: Path, iteration: int, weights: Weights) -> None:
        self._run_directory = run_directory
        self._directory = run_directory / RATINGS_DIRECTORY
        self._match_error = _DEFAULT_MATCH_ERROR
        self._networks: list[RatedNetwork] = []
        for stored_iteration in self._list_iterations():
            if stored_iteration > iteration:
                self._get_path(stored_iteration).unlink()
            elif network := self._read_network(stored_iteration, weights):
                self._networks.append(network)
        self._networks = self._networks or [RatedNetwork(iteration, Rating(0.0, 0.0), weights)]

    def select_opponent(self) -> RatedNetwork:
        """Returns the network against which a new one is expected to get the narrowest interval.

        An older network's rating is more certain, but a one-sided match says less.
        """
        latest_elo = self._networks[-1].rating.elo

        def predict_variance(network: RatedNetwork) -> float:
            score = compute_expected_score(abs(latest_elo - network.rating.elo))
            if score > _MAX_EXPECTED_SCORE:
                return math.inf
            match_variance = self._match_error**2 / (4 * score * (1 - score))
            return network.rating.standard_error**2 + match_variance

        return min(self._networks, key=predict_variance)

    def add_network(
        self, iteration: int, weights: Weights, opponent: RatedNetwork, opening_scores: np.ndarray
    ) -> Rating:
        """Rates a network by its match against an earlier one, and stores it.

        Args:
            iteration: The number of completed iterations.
            weights: The weights after them.
            opponent: The result of `select_opponent`.
            opening_scores: The new network's mean score in each opening, shape [openings].

        Returns:
            The new network's rating.

        Raises:
            OSError: If writing fails.
        """
        difference = fit_ratings({(0, 1): opening_scores}, reference_index=1)[0]
        score = compute_expected_score(difference.elo)
        self._match_error = difference.standard_error * math.sqrt(4 * score * (1 - score))
        rating = Rating(
            opponent.rating.elo + difference.elo,
            math.hypot(opponent.rating.standard_error, difference.standard_error),
        )
        networks = [*self._networks, RatedNetwork(iteration, rating, weights)]
        self._networks = [
            network
            for index, network in enumerate(networks)
            if network is opponent or len(networks) - index <= _MAX_RECENT_NETWORKS
        ]
        self._write_files()
        return rating

    def _write_files(self) -> None:
        self._directory.mkdir(exist_ok=True)
        stored_iterations = self._list_iterations()
        for iteration, rating, weights in self._networks:
            if iteration not in stored_iterations:
                leaves = jax.device_get(jax.tree.leaves(weights))
                content = serialization.msgpack_serialize({**rating._asdict(), "leaves": leaves})
                write_atomically(self._get_path(iteration), content)
        # A crash resumes from a checkpoint, and then needs the networks from before it.
        checkpoint = max(store.list_iterations(self._run_directory), default=0)
        earlier_iterations = [index for index in stored_iterations if index <= checkpoint]
        kept_iterations = {network.iteration for network in self._networks}
        for iteration in set(earlier_iterations[:-_MAX_RECENT_NETWORKS]) - kept_iterations:
            self._get_path(iteration).unlink()

    def _read_network(self, iteration: int, template: Weights) -> RatedNetwork | None:
        """Returns None for a damaged file, and removes it."""
        path = self._get_path(iteration)
        expected_leaves, structure = jax.tree.flatten(template)
        try:
            content = serialization.msgpack_restore(path.read_bytes())
            rating = Rating(*(float(content[name]) for name in Rating._fields))
            leaves = [
                np.asarray(leaf, expected.dtype).reshape(expected.shape)
                for leaf, expected in zip(content["leaves"], expected_leaves, strict=True)
            ]
        except Exception as error:  # msgpack and NumPy raise many types for a damaged file
            _logger.warning("%s is damaged, so its network is no opponent: %r", path, error)
            path.unlink()
            return None
        return RatedNetwork(iteration, rating, jax.tree.unflatten(structure, leaves))

    def _list_iterations(self) -> list[int]:
        paths = self._directory.glob("*.msgpack")
        return sorted(int(path.stem) for path in paths if path.stem.isdecimal())

    def _get_path(self, iteration: int) -> Path:
        return self._directory / f"{iteration}.msgpack"
