"""A match between a batched JAX agent and an `Opponent`, each of which checks the other's rules."""

import dataclasses
import queue
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

import jmcts
from benchmarks.opponents.othello import PASS_ACTION, Opponent, OpponentError, format_action
from jmcts import training
from jmcts.core.env import State
from jmcts.training.evaluation import summarize_games

# Maps a PRNG key and states [B, ...] to actions [B]. It may give any action in a terminal state.
SelectActions = Callable[[Array, State], np.ndarray]


class MatchResult(NamedTuple):
    """The agent's results, and each side's mean search time for a move other than a pass."""

    match: training.Match
    agent_seconds: float  # the time of the batched searches, divided by their moves
    opponent_seconds: float


@dataclasses.dataclass
class _SearchTime:
    seconds: float = 0.0
    move_count: int = 0

    @property
    def mean_seconds(self) -> float:
        return self.seconds / max(self.move_count, 1)


class _OpponentPool:
    """Calls a function for several games at once, each time with an opponent that is idle."""

    def __init__(self, opponents: Sequence[Opponent]) -> None:
        self._thread_count = len(opponents)
        self._idle_opponents: queue.SimpleQueue[Opponent] = queue.SimpleQueue()
        for opponent in opponents:
            self._idle_opponents.put(opponent)

    def map_games(self, function: Callable, *arguments: Iterable) -> list:
        def call_with_opponent(*game_arguments: object) -> object:
            opponent = self._idle_opponents.get()
            try:
                return function(opponent, *game_arguments)
            finally:
                self._idle_opponents.put(opponent)

        with ThreadPoolExecutor(self._thread_count) as executor:
            return list(executor.map(call_with_opponent, *arguments))


def play_match(
    env: jmcts.Env,
    select_actions: SelectActions,
    opponents: Sequence[Opponent],
    *,
    num_openings: int,
    num_opening_moves: int,
    seed: int = 0,
    on_move: Callable[[int], None] = lambda disc_count: None,
) -> MatchResult:
    """Plays each random opening twice, with the agent as each colour.

    A pass is a move, so the colours alternate, and at each move the agent searches one game of
    every opening in one batch.

    Args:
        env: `from_pgx("othello")`.
        select_actions: The agent. It is called once before the timing, so that it compiles.
        opponents: Instances of one opponent. Each plays in its own thread.
        num_openings: Half the number of games.
        num_opening_moves: The number of random moves in each opening.
        seed: Determines the openings and the random numbers of both sides.
        on_move: Called after each move of all games, with the most discs played in a game.

    Returns:
        The results.

    Raises:
        OpponentError: If an action is illegal, or the opponent and `env` disagree on the legal
            moves of a position or on the outcome of a game.
    """
    rng = np.random.default_rng(seed)
    key = jax.random.key(seed)
    pool = _OpponentPool(opponents)
    game_count = 2 * num_openings
    initial_state = jax.device_get(jax.jit(env.init)(key))
    black_player = int(env.player(initial_state))
    states = jax.tree.map(lambda leaf: np.stack([leaf] * game_count), initial_state)
    legal_masks = np.stack([env.legal_actions(initial_state)] * game_count)
    # As `summarize_games` expects, the agent is player `i` in game `i` of an opening.
    agent_players = np.arange(game_count) % 2
    histories: list[list[int]] = [[] for _ in range(game_count)]
    returns = np.zeros((game_count, 2))
    agent_time = _SearchTime()
    opponent_time = _SearchTime()
    select_actions(key, _select_games(states, agent_players == 0))

    move_count = 0
    while (active_mask := legal_masks.any(axis=1)).any():
        active_games = np.flatnonzero(active_mask)
        active_histories = [histories[game] for game in active_games]
        pool.map_games(_check_legal_squares, active_histories, legal_masks[active_games])
        actions = np.full(game_count, PASS_ACTION, np.int32)
        has_square = legal_masks[:, :PASS_ACTION].any(axis=1)
        if move_count < num_opening_moves:
            priorities = rng.random((num_openings, legal_masks.shape[1])).repeat(2, axis=0)
            actions[:] = np.where(legal_masks, priorities, -1).argmax(axis=1)
        else:
            is_agent_turn = agent_players == (black_player + move_count) % 2
            arguments = (jax.random.fold_in(key, move_count), _select_games(states, is_agent_turn))
            start_time = time.perf_counter()
            actions[is_agent_turn] = select_actions(*arguments)
            agent_time.seconds += time.perf_counter() - start_time
            agent_time.move_count += int((is_agent_turn & has_square).sum())

            opponent_games = np.flatnonzero(~is_agent_turn & has_square)
            timed_actions = pool.map_games(
                lambda opponent, history, seed: opponent.select_action(history, seed),
                [histories[game] for game in opponent_games],
                rng.integers(2**31, size=len(opponent_games)).tolist(),
            )
            actions[opponent_games] = [action for action, _ in timed_actions]
            opponent_time.seconds += sum(seconds for _, seconds in timed_actions)
            opponent_time.move_count += len(timed_actions)

        for game in active_games:
            action = int(actions[game])
            if not legal_masks[game, action]:
                raise OpponentError(
                    f"{format_action(action)} is illegal after [{_format_actions(histories[game])}]"
                )
            histories[game].append(action)
        states, rewards, legal_masks = jax.device_get(_step_games(env, key, states, actions))
        returns += rewards
        move_count += 1
        on_move(max(len(history) - history.count(PASS_ACTION) for history in histories))

    pool.map_games(_check_outcome, histories, np.sign(returns[:, black_player]))
    match = summarize_games(returns.reshape(num_openings, 2, 2), np.ones((num_openings, 2), bool))
    return MatchResult(match, agent_time.mean_seconds, opponent_time.mean_seconds)


@jax.jit
def _step_games(
    env: jmcts.Env, key: Array, states: State, actions: Array
) -> tuple[State, Array, Array]:
    """Returns the next states, the rewards [B, P] and the legal masks [B, A]."""
    step = jax.vmap(env.step, (None, 0, 0))(key, states, actions)
    return step.state, step.reward, jax.vmap(env.legal_actions)(step.state)


def _select_games(states: State, mask: np.ndarray) -> State:
    return jax.tree.map(lambda leaf: leaf[mask], states)


def _check_legal_squares(opponent: Opponent, history: list[int], legal_mask: np.ndarray) -> None:
    expected_squares = np.flatnonzero(legal_mask[:PASS_ACTION]).tolist()
    squares = sorted(opponent.get_legal_squares(history))
    if squares != expected_squares:
        raise OpponentError(
            f"after [{_format_actions(history)}] the legal moves are [{_format_actions(squares)}] "
            f"in {opponent.name}, but [{_format_actions(expected_squares)}] in pgx"
        )


def _check_outcome(opponent: Opponent, history: list[int], expected_outcome: float) -> None:
    outcome = opponent.get_outcome(history)
    if outcome != expected_outcome:
        raise OpponentError(
            f"after [{_format_actions(history)}] Black's outcome is {outcome} in {opponent.name}, "
            f"but {expected_outcome:.0f} in pgx"
        )


def _format_actions(actions: Sequence[int]) -> str:
    return " ".join(map(format_action, actions))
