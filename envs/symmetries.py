"""The symmetries of boards whose actions are their cells, for an env's `symmetric`."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jmcts import Stream


def list_square_symmetries(size: int) -> np.ndarray:
    """Lists the rotations and reflections of a square board.

    Args:
        size: The number of rows and of columns.

    Returns:
        The original index of each cell under each symmetry, shape [8, size * size].
    """
    cells = np.arange(size * size).reshape(size, size)
    boards = [np.rot90(board, num_turns) for board in (cells, cells.T) for num_turns in range(4)]
    return np.stack(boards).reshape(8, -1)


def apply_random_symmetry(
    key: Array, observation: Array, cell_orders: np.ndarray, action_orders: np.ndarray
) -> tuple[Array, Array]:
    """Transforms a board by one of S symmetries, each with equal probability.

    Args:
        key: The PRNG key that selects the symmetry.
        observation: Shape [height, width, channels].
        cell_orders: The original index of each cell, shape [S, height * width].
        action_orders: The original index of each action, shape [S, A].

    Returns:
        The transformed observation, and the symmetry's row of `action_orders`.
    """
    index = Stream.of(key).bits() % len(cell_orders)
    cells = observation.reshape(-1, observation.shape[-1])[jnp.asarray(cell_orders)[index]]
    return cells.reshape(observation.shape), jnp.asarray(action_orders)[index]
