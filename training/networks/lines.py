"""Fixed input features for games of n stones in a row."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

_LINE_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))  # (row step, column step)


def compute_open_line_features(boards: Array, line_length: int) -> Array:
    """Computes how close each player is to completing a line through each empty cell.

    Args:
        boards: The two players' stones, shape [B, height, width, 2].
        line_length: The number of stones in a row that wins.

    Returns:
        Shape [B, height, width, 2]. A cell that would complete a line gets 2. Any other empty
        cell gets 0.2 for each open line through it that lacks two stones. An occupied cell gets 0.

    Raises:
        ValueError: If `boards` has another shape, or no line of `line_length` fits on the board.
    """
    if boards.ndim != 4 or boards.shape[-1] != 2:
        raise ValueError(
            f"line_length requires observations of shape [height, width, 2], got {boards.shape[1:]}"
        )
    # Every step is a matrix product on the flattened board, which is fastest on a CPU.
    incidence = _build_line_incidence(boards.shape[1], boards.shape[2], line_length)
    flat_boards = boards.reshape(len(boards), -1)

    # An opponent's stone has weight `line_length`, so a blocked line never counts as open.
    stone_weights = np.array([[1, line_length], [line_length, 1]], np.float32)
    stone_counts = flat_boards @ np.kron(incidence, stone_weights)

    threat_score = 4.0 * line_length + 1  # exceeds the number of lines through one cell
    lacks_one = stone_counts == line_length - 1
    lacks_two = stone_counts == line_length - 2
    line_scores = jnp.where(lacks_one, threat_score, lacks_two.astype(jnp.float32))
    cell_scores = line_scores @ np.kron(incidence.T, np.eye(2, dtype=np.float32))

    cell_identity = np.eye(len(incidence), dtype=np.float32)
    is_occupied = flat_boards @ np.kron(cell_identity, np.ones((2, 2), np.float32)) > 0
    features = jnp.where(cell_scores >= threat_score, 2, cell_scores / 5)
    return jnp.where(is_occupied, 0, features).reshape(boards.shape)


def _build_line_incidence(height: int, width: int, line_length: int) -> np.ndarray:
    """Returns a [cells, lines] matrix with 1 where a cell lies on a row, column or diagonal."""
    one_hot_cells = np.eye(height * width, dtype=np.float32)
    offsets = np.arange(line_length)
    lines = []
    for row, column, direction in itertools.product(range(height), range(width), _LINE_DIRECTIONS):
        rows = row + direction[0] * offsets
        columns = column + direction[1] * offsets
        if rows[-1] < height and 0 <= columns[-1] < width:
            lines.append(one_hot_cells[rows * width + columns].sum(0))
    if not lines:
        raise ValueError(
            f"line_length is {line_length}, which does not fit a {height} by {width} board"
        )
    return np.stack(lines, axis=1)
