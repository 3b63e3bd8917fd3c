"""A grid with stochastic moves, goals and traps."""

from dataclasses import KW_ONLY
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jmcts import Step, Stream, part, static
from jmcts.envs.grid_maps import normalize_layout
from jmcts.envs.transitions import finalize_step, is_in_range
from jmcts.utils.validation import validate_field, validate_float

CLASSIC_MAP = """
. . . G
. # . X
S . . .
"""
TERMINATE = 4
_MAX_VALUE_ITERATIONS = 100_000
_EXIT_REWARDS = {"G": 1, "X": -1}
# The (row, column) offsets of actions 0 to 3. Bit 1 of an action is its axis.
_DIRECTIONS = ((-1, 0), (1, 0), (0, -1), (0, 1))


class GridState(NamedTuple):
    """The state of a `GridWorld`.

    Attributes:
        cell: The agent's position as `row * width + column` from the top left, shape [].
        over: Whether the episode has ended, shape [].
    """

    cell: Array
    over: Array


@part
class GridWorld:
    """Move from the start `S` to a goal `G` (+1), avoiding traps `X` (-1).

    The actions are up, down, left, right and terminate. A move into a wall `#` or the border keeps
    the position. On a goal or a trap the only legal action is terminate, which collects its reward.

    Attributes:
        layout: The map: a line for each row, and one of `S G X # .` for each cell, `.` being free.
            Letter case, a title, blank lines and separators between cells are ignored. A blank
            cell between commas, semicolons or tabs is free.
        slip: The probability in [0, 0.5] that a move goes in each perpendicular direction instead.
        discount: The discount of each move, in [0, 1].
        move_reward: The reward of each move.
        slippery: Whether `step` uses its key. It is derived from `slip`.

    Raises:
        TypeError: If `layout` is not a string, or another option is not a number.
        ValueError: If an option is out of bounds, or the map has an unknown character, rows of
            different lengths, ambiguous blanks, over a million cells, or not exactly one start.
    """

    layout: str = static(default=CLASSIC_MAP)
    _: KW_ONLY
    slip: float = 0.1
    discount: float = 0.9
    move_reward: float = 0.0
    slippery: bool = static(default=True, init=False, repr=False)

    num_actions = 5
    num_players = 1
    action_names = ("up", "down", "left", "right", "terminate")

    def __post_init__(self) -> None:
        object.__setattr__(self, "layout", normalize_layout(self.layout))
        validate_field(self, validate_float, "slip", minimum=0, maximum=0.5)
        validate_field(self, validate_float, "discount", minimum=0, maximum=1)
        validate_field(self, validate_float, "move_reward")
        # With slip=0, `step` ignores its key, so a search treats the env as deterministic.
        object.__setattr__(self, "slippery", not isinstance(self.slip, float) or self.slip > 0)

    @property
    def grid(self) -> np.ndarray:
        """The map's characters, shape [height, width]."""
        return np.array([list(row) for row in self.layout.split()])

    def init(self, key: Array) -> GridState:
        """Creates the initial state.

        Args:
            key: Unused.

        Returns:
            The state at the start cell.
        """
        start_cell = np.flatnonzero(self.grid == "S")[0]
        return GridState(jnp.int32(start_cell), over=jnp.bool_(False))

    def step(self, key: Array, state: GridState, action: Array) -> Step:
        """Moves by one cell, or terminates.

        Args:
            key: The PRNG key that decides whether the move slips.
            state: The current state.
            action: An index into `action_names`, shape [].

        Returns:
            The next state, the reward [1] and the discount [].
        """
        direction = jnp.asarray(action, jnp.int32) & 3
        if self.slippery:
            uniform = Stream.of(key).uniform()
            perpendicular = ((direction & 2) ^ 2) + jnp.int32(uniform < self.slip)
            direction = jnp.where(uniform < 2 * self.slip, perpendicular, direction)
        exit_reward = self._get_exit_reward(state)
        is_terminating = action == TERMINATE
        successors = jnp.asarray(self._build_successor_table())
        cell = jnp.where(is_terminating, state.cell, successors[state.cell, direction])
        is_legal = is_in_range(action, self.num_actions) & (is_terminating == (exit_reward != 0))
        reward = jnp.where(is_terminating, exit_reward, self.move_reward)[None]
        next_state = GridState(cell, over=jnp.asarray(is_terminating))
        return finalize_step(state, is_legal, next_state, reward, self.discount)

    def legal_actions(self, state: GridState) -> Array:
        """Computes which actions are legal.

        Args:
            state: The current state.

        Returns:
            A bool mask, shape [5]: terminate on a goal or a trap, and the four moves elsewhere.
        """
        is_terminate_action = np.arange(self.num_actions) == TERMINATE
        return (is_terminate_action == (self._get_exit_reward(state) != 0)) & ~state.over

    def player(self, state: GridState) -> Array:
        """Returns the current player.

        Args:
            state: The current state.

        Returns:
            0, shape [].
        """
        return jnp.int32(0)

    def is_terminal(self, state: GridState) -> Array:
        """Tests whether the episode has ended.

        Args:
            state: The current state.

        Returns:
            A bool, shape [].
        """
        return state.over

    def observe(self, state: GridState) -> Array:
        """Computes a network's input.

        Args:
            state: The current state.

        Returns:
            The agent's position as a one-hot plane, shape [height, width, 1].
        """
        cells = jnp.arange(self.grid.size, dtype=np.int32).reshape(*self.grid.shape, 1)
        return (cells == state.cell).astype(jnp.float32)

    def render(self, state: GridState) -> str:
        """Formats a state as text.

        Args:
            state: A concrete state.

        Returns:
            The map, with `@` at the agent's position.
        """
        grid = self.grid
        grid.flat[int(state.cell)] = "@"
        return "\n".join(" ".join(row) for row in grid)

    def compute_exact_q(self) -> np.ndarray:
        """Computes the optimal action values by value iteration.

        Returns:
            Q, shape [cells, 5]. It is -inf for illegal actions.

        Raises:
            ValueError: If the values diverge.
        """
        exit_rewards = self._build_exit_reward_table()
        successors = self._build_successor_table()
        slip = float(self.slip)
        # [4, 4]: the probability of each actual direction, given the intended one.
        perpendicular_probabilities = np.kron(1 - np.eye(2), np.full((2, 2), slip))
        direction_probabilities = perpendicular_probabilities + (1 - 2 * slip) * np.eye(4)
        legal = (np.arange(self.num_actions) == TERMINATE) == (exit_rewards[:, None] != 0)
        values = np.zeros(len(exit_rewards))
        for _ in range(_MAX_VALUE_ITERATIONS):
            move_q = self.move_reward + self.discount * values[successors] @ direction_probabilities
            q = np.where(legal, np.column_stack([move_q, exit_rewards]), -np.inf)
            if np.allclose(q.max(1), values, rtol=0, atol=1e-12):
                return q
            values = q.max(1)
        raise ValueError(
            f"value iteration does not converge with discount={self.discount} and "
            f"move_reward={self.move_reward}"
        )

    def _get_exit_reward(self, state: GridState) -> Array:
        return jnp.asarray(self._build_exit_reward_table(), jnp.float32)[state.cell]

    def _build_exit_reward_table(self) -> np.ndarray:
        """Returns the reward of terminating in each cell, or 0 if that is illegal: [cells]."""
        grid = self.grid
        return np.ravel(sum(reward * (grid == symbol) for symbol, reward in _EXIT_REWARDS.items()))

    def _build_successor_table(self) -> np.ndarray:
        """Returns the cell that each direction leads to from each cell: [cells, 4]."""
        grid = self.grid
        cells = np.arange(grid.size, dtype=np.int32).reshape(grid.shape)
        padded_cells = np.pad(np.where(grid == "#", -1, cells), 1, constant_values=-1)
        successors = []
        for row_offset, column_offset in _DIRECTIONS:
            neighbors = np.roll(padded_cells, (-row_offset, -column_offset), (0, 1))[1:-1, 1:-1]
            successors.append(np.where(neighbors < 0, cells, neighbors).ravel())
        return np.stack(successors, axis=-1)
