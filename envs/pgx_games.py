"""An adapter for pgx's games."""

from __future__ import annotations

import copy
import functools
from collections.abc import Hashable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmcts import Step, part, static
from jmcts.core.env import State
from jmcts.envs.symmetries import apply_random_symmetry, list_square_symmetries
from jmcts.envs.transitions import is_in_range
from jmcts.utils.optional_imports import import_optional
from jmcts.utils.promotion import use_standard_promotion
from jmcts.utils.validation import require_attributes, validate_float

_HIDDEN_INFORMATION_GAMES = {
    "bridge_bidding",
    "kuhn_poker",
    "leduc_holdem",
    "mahjong",
    "sparrow_mahjong",
}
# The first two planes of their observations are the current player's stones and the opponent's.
_STONE_GAMES = {"connect_four", "go_9x9", "go_19x19", "hex", "othello", "tic_tac_toe"}
# Their only rewards are 1, 0 or -1 at the end.
_WIN_LOSS_GAMES = _STONE_GAMES | {"animal_shogi", "chess", "gardner_chess", "shogi"}


class PgxGame(Hashable, Protocol):
    """The members of `pgx.Env` that the adapter uses. Its states are `pgx.State` pytrees."""

    @property
    def id(self) -> str:
        """See `pgx.Env`."""

    @property
    def num_players(self) -> int:
        """See `pgx.Env`."""

    def init(self, key: Array, /) -> State:
        """See `pgx.Env`."""

    def step(self, state: State, action: Array, key: Array, /) -> State:
        """See `pgx.Env`."""

    def observe(self, state: State, /) -> Array:
        """See `pgx.Env`."""


def from_pgx(game: str | PgxGame, *, discount: float = 1.0) -> PgxEnv:
    """Adapts a pgx game to the `Env` protocol.

    Args:
        game: A `pgx.Env`, or its name, such as `"othello"` or `"minatar-breakout"`.
        discount: The discount of each step, in (0, 1].

    Returns:
        An env whose states are pgx's, with `observation` set to None so that trees do not store it.
        Its `adopt` method converts a state from pgx. For pgx's own Connect Four, Go, Hex, Othello
        and tic-tac-toe, it also has `symmetric`.

    Raises:
        ModuleNotFoundError: If `game` is a name and pgx is not installed.
        TypeError: If `game` is neither a name nor a pgx game.
        ValueError: If the name is unknown, the game has hidden information, or `discount` is out
            of bounds.
    """
    name = game if isinstance(game, str) else getattr(game, "id", None)
    if name in _HIDDEN_INFORMATION_GAMES:
        raise ValueError(
            f"{name} has hidden information: a search would see what the players cannot"
        )
    if isinstance(game, str):
        game = _make_game(game)
    require_attributes("game", game, ["init", "step", "observe", "num_players", "id"])
    # A subclass or a wrapper may change the rules or the observation.
    is_symmetric = name in _STONE_GAMES and type(game).__module__.startswith("pgx.")
    env_class = SymmetricPgxEnv if is_symmetric else PgxEnv
    return env_class(game, f"pgx:{name}", validate_float("discount", discount, above=0, maximum=1))


@functools.cache  # Equal envs share their compilations, and pgx games compare by identity.
def _make_game(name: str) -> PgxGame:
    pgx = import_optional("pgx", "pgx")
    if name not in pgx.available_envs():
        choices = ", ".join(sorted(set(pgx.available_envs()) - _HIDDEN_INFORMATION_GAMES))
        raise ValueError(f"pgx has no game called {name!r}; choose from {choices}")
    with jax.enable_x64(False), use_standard_promotion():
        return pgx.make(name)


@functools.cache
def _get_state_shapes(game: PgxGame) -> State:
    with jax.enable_x64(False), use_standard_promotion():
        return jax.eval_shape(lambda: game.init(jax.random.key(0)))


def _disable_observations(game: PgxGame) -> PgxGame:
    """Returns a copy whose `step` computes no observation, which can cost more than the move."""
    game_copy = copy.copy(game)
    vars(game_copy)["observe"] = lambda state, *_: state.observation
    return game_copy


@part
class PgxEnv:
    """The env that `from_pgx` returns.

    pgx fails under `jax_enable_x64`, so that option is disabled while its code runs.

    Attributes:
        game: The `pgx.Env`.
        name: `"pgx:"` followed by the game's id.
        discount: The discount of each step.
    """

    game: PgxGame = static()
    name: str = static()
    discount: float = 1.0

    @property
    def num_actions(self) -> int:
        """A, the size of the action space."""
        return int(_get_state_shapes(self.game).legal_action_mask.size)

    @property
    def num_players(self) -> int:
        """P, the number of players."""
        return int(self.game.num_players)

    @property
    def max_return(self) -> float | None:
        """1 for the board games, which enables the solver, and None for the others."""
        return 1.0 if self.game.id in _WIN_LOSS_GAMES else None

    def adopt(self, state: State) -> State:
        """Converts a state from pgx to a state of this env.

        Args:
            state: A `pgx.State`, or a batch of them.

        Returns:
            `state` without its observation.
        """
        return state.replace(observation=None)

    def init(self, key: Array) -> State:
        """Samples an initial state.

        Args:
            key: A PRNG key. In many games it decides which player id moves first.

        Returns:
            pgx's initial state, without its observation.
        """
        with jax.enable_x64(False), use_standard_promotion():
            return self.adopt(jax.tree.map(jnp.asarray, self.game.init(key)))

    def step(self, key: Array, state: State, action: Array) -> Step:
        """Applies an action.

        Args:
            key: A PRNG key, for games with chance.
            state: The current state.
            action: pgx's index of the action, shape [].

        Returns:
            The next state, the rewards [P] and the discount [].
        """
        action = jnp.asarray(action, jnp.int32)
        was_terminal = self.is_terminal(state)
        is_legal = is_in_range(action, self.num_actions) & state.legal_action_mask[action]
        with jax.enable_x64(False), use_standard_promotion():
            game = _disable_observations(self.game)
            next_state = self.adopt(game.step(self._add_zero_observation(state), action, key))
        next_state = next_state.replace(terminated=next_state.terminated | ~is_legal)
        reward = jnp.where(was_terminal, 0, jnp.where(is_legal, next_state.rewards, jnp.nan))
        return Step(next_state, reward, jnp.where(self.is_terminal(next_state), 0, self.discount))

    def legal_actions(self, state: State) -> Array:
        """Computes which actions are legal.

        Args:
            state: The current state.

        Returns:
            pgx's bool mask, shape [A], but all False in a terminal state.
        """
        return state.legal_action_mask & ~self.is_terminal(state)

    def player(self, state: State) -> Array:
        """Returns the current player.

        Args:
            state: The current state.

        Returns:
            The player's id, shape [].
        """
        return state.current_player

    def is_terminal(self, state: State) -> Array:
        """Tests whether the episode has ended.

        Args:
            state: The current state.

        Returns:
            A bool, shape [].
        """
        return state.terminated | state.truncated

    def observe(self, state: State) -> Array:
        """Computes a network's input.

        Args:
            state: The current state.

        Returns:
            pgx's observation for the current player.
        """
        with jax.enable_x64(False), use_standard_promotion():
            return self.game.observe(self._add_zero_observation(state))

    def render(self, state: State) -> str:
        """Formats a state as text.

        Args:
            state: A concrete state.

        Returns:
            For games with stones, the board with X for player 0. For others, the move count.
        """
        if self.game.id not in _STONE_GAMES:
            return f"{self.name} after {int(state._step_count)} moves"
        planes = np.asarray(jax.jit(self.observe)(state), bool)
        player = int(state.current_player)
        symbols = np.select([planes[..., player], planes[..., 1 - player]], ["X", "O"], ".")
        return "\n".join(map(" ".join, symbols))

    def _add_zero_observation(self, state: State) -> State:
        """Restores the pytree structure that pgx expects."""
        observation = _get_state_shapes(self.game).observation
        return state.replace(observation=jnp.zeros(observation.shape, observation.dtype))


@part
class SymmetricPgxEnv(PgxEnv):
    """The env that `from_pgx` returns for a game whose board has symmetries."""

    def symmetric(self, key: Array, observation: Array) -> tuple[Array, Array]:
        """Applies a random symmetry of the board, for data augmentation.

        Args:
            key: The PRNG key that selects the symmetry.
            observation: The result of `observe`, shape [height, width, channels].

        Returns:
            The transformed observation, and the original index of each of its actions, shape [A].
        """
        height, width, _ = observation.shape
        cells = np.arange(height * width).reshape(height, width)
        if self.game.id == "connect_four":
            cell_orders = np.stack([cells, cells[:, ::-1]]).reshape(2, -1)
            return apply_random_symmetry(key, observation, cell_orders, cell_orders[:, :width])
        if self.game.id == "hex":
            cell_orders = np.stack([cells, cells[::-1, ::-1]]).reshape(2, -1)
        else:
            cell_orders = list_square_symmetries(height)
        # A pass or a swap follows the cells, and is the same under every symmetry.
        action_orders = np.tile(np.arange(self.num_actions), (len(cell_orders), 1))
        action_orders[:, : cells.size] = cell_orders
        return apply_random_symmetry(key, observation, cell_orders, action_orders)
