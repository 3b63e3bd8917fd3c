"""Tic-tac-toe on bitboards, in which bit `3 * row + column` is a cell."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmcts import Step, part
from jmcts.envs.symmetries import apply_random_symmetry, list_square_symmetries
from jmcts.envs.transitions import compute_win_rewards, finalize_step, is_in_range

# Each octal digit is a row.
_LINE_MASKS = np.array([0o007, 0o070, 0o700, 0o111, 0o222, 0o444, 0o421, 0o124], np.int32)
_FULL_BOARD = 0o777
_CELL_MASKS = 1 << np.arange(9, dtype=np.int32)


class TicTacToeState(NamedTuple):
    """The state of a `TicTacToe` game.

    Attributes:
        mine: The bitboard of the current player's marks, shape [].
        theirs: The bitboard of the opponent's marks, shape [].
        over: Whether the game has ended, shape [].
    """

    mine: Array
    theirs: Array
    over: Array


@part
class TicTacToe:
    """Tic-tac-toe. A win has a reward of 1, and a loss of -1."""

    num_actions = 9
    num_players = 2
    max_return = 1.0

    def init(self, key: Array) -> TicTacToeState:
        """Creates the initial state.

        Args:
            key: Unused.

        Returns:
            The empty board, with player 0 to move.
        """
        return TicTacToeState(mine=jnp.int32(0), theirs=jnp.int32(0), over=jnp.bool_(False))

    def step(self, key: Array, state: TicTacToeState, action: Array) -> Step:
        """Marks a cell.

        Args:
            key: Unused.
            state: The current state.
            action: The cell, from 0 to 8 in row-major order, shape [].

        Returns:
            The next state, the rewards [2] and the discount [].
        """
        cell_mask = 1 << jnp.asarray(action, jnp.int32)
        is_cell = is_in_range(action, self.num_actions)
        is_legal = is_cell & ((state.mine | state.theirs) & cell_mask == 0)
        marks = state.mine | cell_mask
        has_won = (marks & _LINE_MASKS == _LINE_MASKS).any()
        is_full = marks | state.theirs == _FULL_BOARD
        next_state = TicTacToeState(mine=state.theirs, theirs=marks, over=has_won | is_full)
        rewards = compute_win_rewards(self.player(state), has_won, self.num_players)
        return finalize_step(state, is_legal, next_state, rewards)

    def legal_actions(self, state: TicTacToeState) -> Array:
        """Computes which actions are legal.

        Args:
            state: The current state.

        Returns:
            A bool mask, shape [9]: the empty cells, until the game ends.
        """
        return ((state.mine | state.theirs) & _CELL_MASKS == 0) & ~state.over

    def player(self, state: TicTacToeState) -> Array:
        """Returns the current player.

        Args:
            state: The current state.

        Returns:
            The parity of the number of marks, shape [].
        """
        return lax.population_count(state.mine | state.theirs) & 1

    def is_terminal(self, state: TicTacToeState) -> Array:
        """Tests whether the episode has ended.

        Args:
            state: The current state.

        Returns:
            A bool, shape [].
        """
        return state.over

    def observe(self, state: TicTacToeState) -> Array:
        """Computes a network's input.

        Args:
            state: The current state.

        Returns:
            Planes, shape [3, 3, 2]: the current player's marks, then the opponent's.
        """
        planes = jnp.stack([state.mine, state.theirs])[None] & _CELL_MASKS[:, None] != 0
        return planes.reshape(3, 3, 2).astype(jnp.float32)

    def symmetric(self, key: Array, observation: Array) -> tuple[Array, Array]:
        """Applies one of the board's eight rotations and reflections, for data augmentation.

        Args:
            key: The PRNG key that selects the symmetry.
            observation: The result of `observe`, shape [3, 3, 2].

        Returns:
            The transformed observation, and the original action of each of its cells, shape [9].
        """
        orders = list_square_symmetries(3)
        return apply_random_symmetry(key, observation, orders, orders)

    def render(self, state: TicTacToeState) -> str:
        """Formats a state as text.

        Args:
            state: A concrete state.

        Returns:
            The board, with X for player 0 and O for player 1.
        """
        symbols = ".OX" if self.player(state) else ".XO"
        symbol_indices = np.asarray(self.observe(state), int) @ [1, 2]
        return "\n".join(" ".join(symbols[index] for index in row) for row in symbol_indices)
