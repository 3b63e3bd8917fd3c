"""Parsing and replaying moves, which users write as numbers from 1 or as names."""

import functools
import re
import unicodedata
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmcts import Env
from jmcts.core.env import CheckedEnv, State
from jmcts.utils.pytrees import select_pytree

MAX_MOVES = 10_000
_MAX_UNSEPARATED_ACTIONS = 9  # Up to this many, each digit is one move.
_SEPARATORS = r"\s,;"
_PADDING_ACTION = -1
# Move sequences are padded to a multiple of this, so that most batches share one compilation.
_PADDING_MULTIPLE = 64


class IllegalMoveError(ValueError):
    """A move that cannot be played.

    Attributes:
        game_index: The index of the move sequence that contains it.
    """

    def __init__(self, game_index: int, message: str) -> None:
        super().__init__(message)
        self.game_index = game_index


def get_action_names(env: Env) -> Sequence[str]:
    """Returns the display name of each action.

    Args:
        env: An env, which may have `action_names`.

    Returns:
        A names: `env.action_names`, or the numbers from 1.
    """
    names = getattr(env, "action_names", None)
    if names is None or not len(names):
        return _make_numeric_names(env.num_actions)
    return tuple(map(str, names))


def get_seat(env: Env, player: int, first_player: int) -> int:
    """Numbers the players from the one who moves first, whose index some envs draw at random.

    Args:
        env: The env.
        player: The env's index of a player.
        first_player: The env's index of the player to move in the initial state.

    Returns:
        The player number that users see, from 1.
    """
    return (player - first_player) % env.num_players + 1


def parse_moves(env: Env, text: str) -> list[int]:
    """Parses a move sequence such as `4453`, `4 4 5 3` or `up,right`.

    Args:
        env: The env whose actions the moves name.
        text: The moves. Numbers need no separator if `env` has fewer than 10 actions.

    Returns:
        The action indices, from 0. Their legality is not checked.

    Raises:
        ValueError: If a move names no action or several, or there are more than `MAX_MOVES`.
    """
    parser = _make_parser(tuple(get_action_names(env)))
    tokens = parser.split_moves(text)
    if len(tokens) > MAX_MOVES:
        raise ValueError(f"{len(tokens):,} moves exceed the limit of {MAX_MOVES:,}")
    return [parser.parse_token(token, f"move {number}") for number, token in enumerate(tokens, 1)]


def parse_move(env: Env, text: str) -> int:
    """Parses one move.

    Args:
        env: The env whose action the move names.
        text: The action's name, or its number from 1.

    Returns:
        The action index, from 0. Its legality is not checked.

    Raises:
        ValueError: If `text` is not exactly one move.
    """
    parser = _make_parser(tuple(get_action_names(env)))
    tokens = parser.split_moves(text)
    if len(tokens) != 1:
        raise ValueError(f"expected one move, got {text[:50]!r}")
    return parser.parse_token(tokens[0], "the move", is_in_sequence=False)


def replay_moves(env: Env, key: Array, games: Sequence[Sequence[int]]) -> State:
    """Plays move sequences from the initial state.

    Args:
        env: The env to play in.
        key: The random key for the initial state and for chance, shared by all sequences.
        games: B sequences of action indices, of any lengths.

    Returns:
        The state after each sequence, with leaves of shape [B, ...].

    Raises:
        IllegalMoveError: For the first move that is illegal or follows the end of its game.
    """
    padded_length = _PADDING_MULTIPLE * (max(map(len, games)) // _PADDING_MULTIPLE + 1)
    actions = np.full((len(games), padded_length), _PADDING_ACTION, np.int32)
    for row, game in zip(actions, games, strict=True):
        row[: len(game)] = game
    states, error_masks = _replay_padded_moves(CheckedEnv(env), key, actions)
    is_illegal, is_after_end = jax.device_get(error_masks)

    errors = np.argwhere(is_illegal | is_after_end)
    if len(errors):
        game_index, move_index = errors[0].tolist()
        name = get_action_names(env)[games[game_index][move_index]]
        is_game_over = is_after_end[game_index, move_index]
        reason = "comes after the end of the game" if is_game_over else "is not legal"
        raise IllegalMoveError(game_index, f"move {move_index + 1} ({name}) {reason}")
    return states


class _MoveParser:
    """Resolves a move by its exact name, else by its name in any letter case, else by number."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = names
        self._action_by_name = {name: action for action, name in enumerate(names)}
        self._actions_by_key: dict[str, list[int]] = {}
        for action, name in enumerate(names):
            self._actions_by_key.setdefault(_make_name_key(name), []).append(action)
        for action, number in enumerate(_make_numeric_names(len(names))):
            self._actions_by_key.setdefault(number, [action])
        # A name that contains a separator is one token. The longest such name is tried first.
        compound_names = [name for name in names if re.search(rf"\S[{_SEPARATORS}]+\S", name)]
        patterns = [
            r"\s+".join(map(re.escape, name.split())) + f"(?![^{_SEPARATORS}])"
            for name in sorted(compound_names, key=len, reverse=True)
        ]
        self._token_pattern = re.compile("|".join([*patterns, f"[^{_SEPARATORS}]+"]), re.IGNORECASE)

    def split_moves(self, text: str) -> list[str]:
        allows_digit_runs = len(self._names) <= _MAX_UNSEPARATED_ACTIONS
        tokens: list[str] = []
        for token in self._token_pattern.findall(text):
            if allows_digit_runs and token.isdigit() and token not in self._action_by_name:
                tokens.extend(token)
            else:
                tokens.append(token)
        return tokens

    def parse_token(self, token: str, label: str, *, is_in_sequence: bool = True) -> int:
        if token in self._action_by_name:
            return self._action_by_name[token]
        actions = self._actions_by_key.get(_make_name_key(token), [])
        if len(actions) == 1:
            return actions[0]
        message = f"{label} is {token[:50]!r}"
        if actions:
            matches = " or ".join(self._names[action] for action in actions)
            raise ValueError(f"{message}, which is ambiguous; write {matches} in its exact case")
        action_count = len(self._names)
        is_numeric = self._names == _make_numeric_names(action_count)
        choices = f"1 to {action_count}" if is_numeric else ", ".join(self._names)
        message += f", expected one of {choices}"
        if is_in_sequence and len(token) > 1 and token.isdigit():
            message += f"; with {action_count:,} actions, separate the moves by commas or spaces"
        raise ValueError(message)


_make_parser = functools.cache(_MoveParser)


def _make_name_key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


@functools.cache
def _make_numeric_names(num_actions: int) -> tuple[str, ...]:
    return tuple(str(action + 1) for action in range(num_actions))


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, None, 0))
def _replay_padded_moves(env: Env, key: Array, actions: Array) -> tuple[State, tuple[Array, Array]]:
    """Returns the last state, and masks [T] of the illegal moves and of those after the end."""

    def play_move(state: State, inputs: tuple[Array, Array]) -> tuple[State, tuple[Array, Array]]:
        step_key, padded_action = inputs
        is_move = padded_action != _PADDING_ACTION
        action = jnp.maximum(padded_action, 0)
        is_illegal = is_move & ~env.legal_actions(state)[action]
        is_after_end = is_move & env.is_terminal(state)
        next_state = env.step(step_key, state, action).state
        return select_pytree(is_move, next_state, state), (is_illegal, is_after_end)

    initial_state = jax.tree.map(jnp.asarray, env.init(key))
    return lax.scan(play_move, initial_state, (jax.random.split(key, len(actions)), actions))
