"""Positions with known action values, for evaluating a search's moves."""

import hashlib
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jmcts
from jmcts import envs, training
from jmcts.core.env import State
from jmcts.studies.measures import answers

CONNECT_FOUR = "Connect Four"
_GRID_WORLD_TOLERANCE = 0.02
_CONNECT_FOUR_TOLERANCE = 0.25  # The labels are estimates, so only a large loss is a mistake.
_LABELING_SIMULATIONS = 2048  # For the state after each move.
_MAX_OPENING_MOVES = 20


class LabeledPositions(NamedTuple):
    """States with the value of each action.

    Attributes:
        env: The env of the states.
        states: [B, ...] the states.
        q: [B, A] action values for the current player; -inf where illegal.
        tolerance: A move that loses more value than this is a mistake.
    """

    env: jmcts.Env
    states: State
    q: np.ndarray
    tolerance: float = 1e-6

    def compute_value_loss(self, actions: Array | np.ndarray) -> np.ndarray:
        """Computes the simple regret of one action in each state.

        Args:
            actions: Action indices, shape [B].

        Returns:
            The best action's value minus the given action's, shape [B].
        """
        return self.q.max(1) - self.q[np.arange(len(self.q)), actions]

    def find_mistakes(self, actions: Array | np.ndarray) -> np.ndarray:
        """Finds the actions that lose more value than `tolerance`.

        Args:
            actions: Action indices, shape [B].

        Returns:
            A boolean mask, shape [B].
        """
        return self.compute_value_loss(actions) > self.tolerance

    def compute_digest(self) -> str:
        """Returns a hash of the states and labels, to identify them in a study's settings."""
        arrays = map(np.asarray, jax.tree.leaves((self.states, self.q)))
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


PositionFactory: TypeAlias = Callable[[Array, int], LabeledPositions]


class PositionCache:
    """The positions of a study's problems, each generated on first use.

    Labelling is slow, and a resumed study may not need it.

    Args:
        factories: The function that generates each problem's positions, by name.
        key: The random key for every factory.
        position_count: The number of positions to generate for each problem.
        solved_positions: Replaces the generated Connect Four positions.
    """

    def __init__(
        self,
        factories: Mapping[str, PositionFactory],
        key: Array,
        position_count: int,
        solved_positions: LabeledPositions | None,
    ) -> None:
        self._factories = factories
        self._key = key
        self._position_count = position_count
        self._positions = {} if solved_positions is None else {CONNECT_FOUR: solved_positions}

    def get_positions(self, problem: str) -> LabeledPositions:
        """Returns a problem's positions.

        Args:
            problem: A key of `factories`.

        Returns:
            The same positions on every call.
        """
        if problem not in self._positions:
            self._positions[problem] = self._factories[problem](self._key, self._position_count)
        return self._positions[problem]


def make_bandit_positions(key: Array, position_count: int) -> LabeledPositions:
    """Repeats the default bandit's initial state.

    Args:
        key: The random key for `env.init`.
        position_count: The batch size B.

    Returns:
        The states, labelled with the arms' means.
    """
    env = envs.Bandit()
    states = jax.vmap(env.init)(jax.random.split(key, position_count))
    return LabeledPositions(env, states, np.tile(env.means, (position_count, 1)))


def make_grid_world_positions(key: Array, position_count: int) -> LabeledPositions:
    """Cycles through the free cells of the default grid world.

    Args:
        key: The random key for `env.init`.
        position_count: The batch size B.

    Returns:
        The states, labelled with their exact Q.
    """
    env = envs.GridWorld()
    free_cells = np.flatnonzero(np.isin(env.grid, [".", "S"]))
    cells = np.resize(free_cells, position_count).astype(np.int32)
    initial_states = jax.vmap(env.init)(jax.random.split(key, position_count))
    states = initial_states._replace(cell=jnp.asarray(cells))
    return LabeledPositions(env, states, env.compute_exact_q()[cells], _GRID_WORLD_TOLERANCE)


def make_connect_four_positions(key: Array, position_count: int) -> LabeledPositions:
    """Generates random Connect Four positions.

    Args:
        key: The random key for the openings and the labelling searches.
        position_count: The batch size B.

    Returns:
        The states, model-labelled: a long search values the state after each move.
    """
    env = envs.ConnectFour()
    opening_key, search_key = jax.random.split(key)
    make_openings = jax.jit(training.openings, static_argnums=(2, 3))
    states = make_openings(env, opening_key, position_count, _MAX_OPENING_MOVES)
    keys = jax.random.split(search_key, position_count)
    labeling_search = jmcts.MCTS(env, num_simulations=_LABELING_SIMULATIONS)
    step_batch = jax.jit(jax.vmap(env.step, (0, 0, None)))
    indices = np.arange(position_count)
    current_players = jax.vmap(env.player)(states)

    q = np.zeros((position_count, env.num_actions))
    for action in range(env.num_actions):
        step = step_batch(keys, states, action)
        reply = answers(labeling_search, keys, step.state).result
        opponent_value = reply.q[indices, reply.action]
        q[:, action] = step.reward[indices, current_players] - step.discount * opponent_value
    legal_masks = jax.vmap(env.legal_actions)(states)
    return LabeledPositions(env, states, np.where(legal_masks, q, -np.inf), _CONNECT_FOUR_TOLERANCE)
