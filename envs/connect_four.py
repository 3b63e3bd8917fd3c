"""Connect Four on bitboards of two 32-bit words, so that it needs no `jax_enable_x64`.

A column is one byte, filled from its lowest bit. Its top two bits stay empty, which stops a line
from wrapping into the next column.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmcts import Step, Stream, part
from jmcts.envs.transitions import compute_win_rewards, finalize_step, is_in_range

_NUM_COLUMNS = 7
_TOP_ROW = 5
_COLUMNS = np.arange(_NUM_COLUMNS, dtype=np.uint32)
_COLUMNS_PER_WORD = 4
_BITS_PER_COLUMN = 8
_FULL_LEFT_WORD = 0x3F3F3F3F
_FULL_RIGHT_WORD = 0x3F3F3F
# The bit offsets of the adjacent cells: up, down-right, right and up-right.
_DIRECTION_SHIFTS = (1, 7, 8, 9)


class Bitboard(NamedTuple):
    """A set of cells.

    Attributes:
        left: The uint32 word of columns 0 to 3, shape [].
        right: The uint32 word of columns 4 to 6, shape [].
    """

    left: Array
    right: Array


class ConnectFourState(NamedTuple):
    """The state of a `ConnectFour` game.

    Attributes:
        waiting: The stones of the current player's opponent.
        stones: The stones of both players.
        over: Whether the game has ended, shape [].
    """

    waiting: Bitboard
    stones: Bitboard
    over: Array


@part
class ConnectFour:
    """Connect Four on six rows and seven columns. A win has a reward of 1, and a loss of -1."""

    num_actions = _NUM_COLUMNS
    num_players = 2
    max_return = 1.0

    def init(self, key: Array) -> ConnectFourState:
        """Creates the initial state.

        Args:
            key: Unused.

        Returns:
            The empty board, with player 0 to move.
        """
        empty_board = Bitboard(jnp.uint32(0), jnp.uint32(0))
        return ConnectFourState(waiting=empty_board, stones=empty_board, over=jnp.bool_(False))

    def step(self, key: Array, state: ConnectFourState, action: Array) -> Step:
        """Drops a stone.

        Args:
            key: Unused.
            state: The current state.
            action: The column, from 0 to 6, shape [].

        Returns:
            The next state, the rewards [2] and the discount [].
        """
        column = jnp.asarray(action).astype(jnp.uint32)
        is_legal = is_in_range(action, _NUM_COLUMNS) & ~_has_stone(state.stones, column, _TOP_ROW)
        stones = _drop_stone(state.stones, column)
        player_stones = _xor_boards(stones, state.waiting)
        has_won = _has_four_in_a_row(player_stones)
        is_full = (stones.left == _FULL_LEFT_WORD) & (stones.right == _FULL_RIGHT_WORD)
        next_state = ConnectFourState(waiting=player_stones, stones=stones, over=has_won | is_full)
        rewards = compute_win_rewards(self.player(state), has_won, self.num_players)
        return finalize_step(state, is_legal, next_state, rewards)

    def legal_actions(self, state: ConnectFourState) -> Array:
        """Computes which actions are legal.

        Args:
            state: The current state.

        Returns:
            A bool mask, shape [7]: the columns that are not full, until the game ends.
        """
        return ~_has_stone(state.stones, _COLUMNS, _TOP_ROW) & ~state.over

    def player(self, state: ConnectFourState) -> Array:
        """Returns the current player.

        Args:
            state: The current state.

        Returns:
            The parity of the number of stones, shape [].
        """
        return lax.population_count(state.stones.left ^ state.stones.right).astype(jnp.int32) & 1

    def is_terminal(self, state: ConnectFourState) -> Array:
        """Tests whether the episode has ended.

        Args:
            state: The current state.

        Returns:
            A bool, shape [].
        """
        return state.over

    def observe(self, state: ConnectFourState) -> Array:
        """Computes a network's input.

        Args:
            state: The current state.

        Returns:
            Planes, shape [6, 7, 2], top row first: the current player's stones and the other's.
        """
        rows = np.arange(_TOP_ROW, -1, -1).astype(np.uint32)[:, None]
        boards = (_xor_boards(state.stones, state.waiting), state.waiting)
        planes = [_has_stone(board, _COLUMNS[None], rows) for board in boards]
        return jnp.stack(planes, -1).astype(jnp.float32)

    def symmetric(self, key: Array, observation: Array) -> tuple[Array, Array]:
        """Mirrors an observation with probability 1/2, for data augmentation.

        Args:
            key: A PRNG key.
            observation: The result of `observe`, shape [6, 7, 2].

        Returns:
            The transformed observation, and the original action of each of its columns, shape [7].
        """
        is_mirrored = Stream.of(key).bits() & 1 == 1
        columns = jnp.arange(_NUM_COLUMNS)
        return (
            jnp.where(is_mirrored, observation[:, ::-1], observation),
            jnp.where(is_mirrored, _NUM_COLUMNS - 1 - columns, columns),
        )

    def render(self, state: ConnectFourState) -> str:
        """Formats a state as text.

        Args:
            state: A concrete state.

        Returns:
            The board with X for player 0 and O for player 1, above column numbers from 1.
        """
        player, planes = self._get_player_and_planes(state)
        symbols = ".OX" if player else ".XO"
        symbol_indices = np.asarray(planes, int) @ [1, 2]
        lines = [" ".join(symbols[index] for index in row) for row in symbol_indices]
        return "\n".join([*lines, "1 2 3 4 5 6 7"])

    @jax.jit  # one compilation, instead of one for each operation
    def _get_player_and_planes(self, state: ConnectFourState) -> tuple[Array, Array]:
        return self.player(state), self.observe(state)


def _has_stone(board: Bitboard, column: Array | np.ndarray, row: int | np.ndarray) -> Array:
    word = jnp.where(column < _COLUMNS_PER_WORD, board.left, board.right)
    return (word >> (column % _COLUMNS_PER_WORD * _BITS_PER_COLUMN + row)) & 1 == 1


def _drop_stone(stones: Bitboard, column: Array) -> Bitboard:
    # Adding a column's lowest bit carries into its first empty cell.
    lowest_bit = jnp.uint32(1) << (column % _COLUMNS_PER_WORD * _BITS_PER_COLUMN)
    return Bitboard(
        stones.left | (stones.left + jnp.where(column < _COLUMNS_PER_WORD, lowest_bit, 0)),
        stones.right | (stones.right + jnp.where(column < _COLUMNS_PER_WORD, 0, lowest_bit)),
    )


def _xor_boards(first: Bitboard, second: Bitboard) -> Bitboard:
    return Bitboard(first.left ^ second.left, first.right ^ second.right)


def _intersect_shifted(board: Bitboard, shift: int) -> Bitboard:
    """Returns `board & (board >> shift)` on 64 bits: the stones with another `shift` bits above."""
    shifted_left_word = (board.left >> shift) | (board.right << (32 - shift))
    return Bitboard(board.left & shifted_left_word, board.right & (board.right >> shift))


def _has_four_in_a_row(board: Bitboard) -> Array:
    line_starts = jnp.uint32(0)
    for shift in _DIRECTION_SHIFTS:
        pairs = _intersect_shifted(board, shift)
        fours = _intersect_shifted(pairs, 2 * shift)
        line_starts |= fours.left | fours.right
    return line_starts != 0
