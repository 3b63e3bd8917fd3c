"""Matches that the host drives move by move, so that they can stop at a timeout.

Each agent has its own program, which searches only in games where it is that agent's turn. Weights
and simulation budgets are its arguments, so one compilation serves every network of a run, on
either side and against every opponent.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jmcts
from jmcts.backend import prefers_large_batches
from jmcts.core.env import CheckedEnv, State
from jmcts.planning import agents, episodes
from jmcts.planning.code_versions import CodeVersion
from jmcts.planning.user_code import get_episode_code_version
from jmcts.training.adapters.network import Weights
from jmcts.training.programs import Program
from jmcts.training.self_play import openings
from jmcts.utils.pytrees import PyTree, remove_weak_types, select_pytree

_NUM_GAMES = 32
_NUM_ACCELERATOR_GAMES = 256
_MAX_OPENING_MOVES = 4


class GameResults(NamedTuple):
    """A batch of games, as for `summarize_games`."""

    returns: np.ndarray  # [openings, games, P]
    is_finished: np.ndarray  # [openings, games]
    round_count: int  # in a round, each agent searches once


@dataclasses.dataclass(frozen=True)
class MatchAgent:
    """An agent with its programs. `TimedMatch.add_agent` creates it."""

    agent: "_VersionedAgent"
    programs: dict[str, Program]
    compilations: list[Future]

    def replace_weights(self, weights: Weights) -> Self:
        """Returns the same search with another network of the same architecture.

        Args:
            weights: The weights of that network.
        """

        def is_weights(node: PyTree) -> bool:
            return isinstance(node, Weights)

        agent = jax.tree.map(
            lambda node: jax.device_put(weights) if is_weights(node) else node,
            self.agent,
            is_leaf=is_weights,
        )
        return dataclasses.replace(self, agent=agent)

    def limit_simulations(self, simulation_budget: int) -> Self:
        """Returns the agent with a lower budget, or unchanged if it is not a `BudgetedSearch`.

        Args:
            simulation_budget: The number of simulations for each move.
        """
        if not isinstance(self.agent.agent, BudgetedSearch):
            return self
        budget = jax.device_put(np.int32(simulation_budget))
        search = dataclasses.replace(self.agent.agent, simulation_budget=budget)
        return dataclasses.replace(self, agent=dataclasses.replace(self.agent, agent=search))


@jmcts.part
class BudgetedSearch:
    """A `StatefulAgent` whose simulation budget changes without recompilation."""

    search: jmcts.MCTS
    simulation_budget: Array | np.int32  # at most `search.num_simulations`

    def init_state(self, states: State) -> None:
        """See `StatefulAgent`."""

    def select_actions(
        self, keys: Array, env: jmcts.Env, states: State, agent_state: None, active_mask: Array
    ) -> agents.AgentOutput:
        """See `StatefulAgent`."""
        budgets = jnp.where(active_mask, self.simulation_budget, 0)
        result = self.search.search_batch(keys, states, num_simulations=budgets)
        return agents.AgentOutput(result.action, result.status, None)

    def update_state(self, agent_state: None, actions: Array, states: State) -> None:
        """See `StatefulAgent`."""


class TimedMatch:
    """Plays batches of games between any two of its agents, with sides swapped in each opening.

    The constructor and `add_agent` trace their programs, which then compile in the background.

    Args:
        env: The env.
        max_steps: The number of moves after which a game is truncated.

    Attributes:
        compilations: Those of the env's programs.
    """

    def __init__(self, env: jmcts.Env, max_steps: int) -> None:
        checked_env = CheckedEnv(env)
        games_per_opening = max(env.num_players, 2)
        num_games = _NUM_ACCELERATOR_GAMES if prefers_large_batches() else _NUM_GAMES
        spec = _MatchSpec(
            env=checked_env,
            num_openings=math.ceil(num_games / games_per_opening),
            games_per_opening=games_per_opening,
            max_steps=max_steps,
            code_version=get_episode_code_version(checked_env, []),
        )
        self._spec = jax.device_put(spec)
        self._start_program = Program(_start_games, is_auxiliary=True)
        self._move_program = Program(_apply_moves, is_auxiliary=True)
        seed = np.int32(0)
        self._game_shapes = jax.eval_shape(_start_games, self._spec, seed)
        self.compilations = [
            self._start_program.start_compilation(self._spec, seed),
            self._move_program.start_compilation(self._spec, self._game_shapes),
        ]

    def add_agent(self, agent: agents.StatefulAgent) -> MatchAgent:
        """Traces an agent's programs, and starts to compile them.

        Args:
            agent: The agent.

        Returns:
            An argument for `play`.
        """
        code_version = get_episode_code_version(self._spec.env, [agent])
        versioned = jax.device_put(_VersionedAgent(agent, code_version))
        games = self._game_shapes
        agent_state = jax.eval_shape(_init_agent_state, versioned, games)
        programs = {"select": Program(_select_actions, is_auxiliary=True)}
        arguments: dict[str, tuple] = {
            "select": (self._spec, versioned, agent_state, games, np.True_)
        }
        if agent_state is not None:
            programs |= {
                "init": Program(_init_agent_state, is_auxiliary=True),
                "update": Program(_update_agent_state, is_auxiliary=True),
            }
            arguments |= {
                "init": (versioned, games),
                "update": (versioned, agent_state, games, games),
            }
        compilations = [programs[name].start_compilation(*arguments[name]) for name in programs]
        return MatchAgent(versioned, programs, compilations)

    def measure_round(self, first: MatchAgent, second: MatchAgent) -> float:
        """Times the first round of a batch.

        Args:
            first: The first agent.
            second: The second agent.

        Returns:
            The duration in seconds.
        """
        games, agent_states = jax.block_until_ready(self._start_batch((first, second), 0))
        start_time = time.monotonic()
        jax.block_until_ready(self._play_round((first, second), games, agent_states, (True, True)))
        return time.monotonic() - start_time

    def play(
        self,
        first: MatchAgent,
        second: MatchAgent,
        *,
        seed: int,
        timeout: float,
        is_cancelled: Callable[[], bool],
    ) -> GameResults | None:
        """Plays one batch of games.

        Args:
            first: The agent whose results are reported.
            second: Its opponent.
            seed: Determines the openings and all other random numbers.
            timeout: No round is started that is expected to end after this many seconds.
            is_cancelled: Called before each round.

        Returns:
            The games, or None after a timeout or a cancellation. A return is NaN if an agent chose
            an illegal action.
        """
        round_start_time = time.monotonic()
        deadline = round_start_time + timeout
        pair = (first, second)
        games, agent_states = self._start_batch(pair, seed)
        round_count = 0
        while True:
            active_mask, first_turn_mask, returns = jax.device_get(
                (games.active_mask, games.first_turn_mask, games.returns)
            )
            if not active_mask.any() or np.isnan(returns).any():
                break
            current_time = time.monotonic()
            round_seconds = current_time - round_start_time
            if is_cancelled() or current_time + round_seconds > deadline:
                return None
            round_start_time = current_time
            has_turn = (first_turn_mask[active_mask].any(), not first_turn_mask[active_mask].all())
            games, agent_states = self._play_round(pair, games, agent_states, has_turn)
            round_count += 1
        shape = (self._spec.num_openings, self._spec.games_per_opening)
        is_finished = jax.device_get(games.finished_mask).reshape(shape)
        return GameResults(returns.astype(float).reshape(*shape, -1), is_finished, round_count)

    def _start_batch(self, pair: tuple[MatchAgent, ...], seed: int) -> tuple["_Games", list]:
        games = self._start_program(self._spec, jax.device_put(np.int32(seed % 2**31)))
        agent_states = [
            agent.programs["init"](agent.agent, games) if "init" in agent.programs else None
            for agent in pair
        ]
        return games, agent_states

    def _play_round(
        self,
        pair: tuple[MatchAgent, ...],
        games: "_Games",
        agent_states: list,
        has_turn: tuple[bool, bool],
    ) -> tuple["_Games", list]:
        agent_states = list(agent_states)
        for index, agent in enumerate(pair):
            if has_turn[index]:
                is_first = jax.device_put(np.bool_(index == 0))
                actions, chosen_mask, agent_states[index] = agent.programs["select"](
                    self._spec, agent.agent, agent_states[index], games, is_first
                )
                games = games._replace(actions=actions, chosen_mask=chosen_mask)
        next_games = self._move_program(self._spec, games)
        for index, agent in enumerate(pair):
            if update := agent.programs.get("update"):
                agent_states[index] = update(agent.agent, agent_states[index], games, next_games)
        return next_games, agent_states


@jmcts.part
class _MatchSpec:
    env: CheckedEnv
    num_openings: int = jmcts.static()
    games_per_opening: int = jmcts.static()
    max_steps: int = jmcts.static()
    code_version: CodeVersion | None = jmcts.static()  # only a part of JAX's cache keys

    @property
    def opening_indices(self) -> Array:
        return jnp.arange(self.num_openings * self.games_per_opening) // self.games_per_opening

    @property
    def first_player_indices(self) -> Array:
        return jnp.arange(self.num_openings * self.games_per_opening) % self.games_per_opening


@jmcts.part
class _VersionedAgent:
    agent: agents.StatefulAgent
    code_version: CodeVersion | None = jmcts.static()  # only a part of JAX's cache keys


@jmcts.part
class _ChosenActions:
    """A `PolicyAgent` that plays given actions, shape [B]."""

    actions: Array

    def act(self, keys: Array, env: jmcts.Env, states: State) -> Array:
        return self.actions


class _Games(NamedTuple):
    """B games. Those of an opening are adjacent, and in the i-th the first agent is player i."""

    key: Array  # []
    states: State  # [B, ...]
    step_counts: Array  # [B]
    returns: Array  # [B, P] so far; NaN after an illegal action
    cumulative_discounts: Array  # [B]
    finished_mask: Array  # [B]
    active_mask: Array  # [B] neither finished nor truncated
    first_turn_mask: Array  # [B]
    actions: Array  # [B] of the current round, where `chosen_mask` is set
    chosen_mask: Array  # [B]


def _start_games(spec: _MatchSpec, seed: Array) -> _Games:
    opening_key, games_key = jax.random.split(jax.random.key(seed))
    opening_states = openings(spec.env.env, opening_key, spec.num_openings, _MAX_OPENING_MOVES)
    states = jax.tree.map(lambda leaf: leaf[spec.opening_indices], opening_states)
    num_games = len(spec.opening_indices)
    return _create_games(
        spec,
        games_key,
        states,
        step_counts=jnp.zeros(num_games, jnp.int32),
        returns=jnp.zeros((num_games, spec.env.num_players), jnp.float32),
        cumulative_discounts=jnp.ones(num_games, jnp.float32),
    )


def _create_games(
    spec: _MatchSpec,
    key: Array,
    states: State,
    *,
    step_counts: Array,
    returns: Array,
    cumulative_discounts: Array,
) -> _Games:
    """Derives the masks, for a round in which no action has been chosen yet."""
    finished_mask = jax.vmap(functools.partial(agents.is_finished, spec.env))(states)
    games = _Games(
        key=key,
        states=states,
        step_counts=step_counts,
        returns=returns,
        cumulative_discounts=cumulative_discounts,
        finished_mask=finished_mask,
        active_mask=~finished_mask & (step_counts < spec.max_steps),
        first_turn_mask=jax.vmap(spec.env.player)(states) == spec.first_player_indices,
        actions=jnp.zeros_like(step_counts),
        chosen_mask=jnp.zeros_like(finished_mask),
    )
    return remove_weak_types(games)


def _get_move_streams(spec: _MatchSpec, games: _Games) -> jmcts.Stream:
    """Returns a stream for each game, which equals that of the same move in its whole opening."""
    return jmcts.Stream.of(games.key).fold(spec.opening_indices).fold(games.step_counts)


def _select_actions(
    spec: _MatchSpec, agent: _VersionedAgent, agent_state: PyTree, games: _Games, is_first: Array
) -> tuple[Array, Array, PyTree]:
    """Moves in at most `num_openings` games: all of the agent's, if the players take turns."""
    turn_mask = games.active_mask & (games.first_turn_mask == is_first)
    num_games = len(turn_mask)
    (indices,) = jnp.nonzero(turn_mask, size=spec.num_openings, fill_value=num_games)
    keys = _get_move_streams(spec, games).fold(spec.first_player_indices + 1).key()
    keys, states, selected_state = jax.tree.map(
        lambda leaf: leaf[jnp.minimum(indices, num_games - 1)], (keys, games.states, agent_state)
    )
    output = agent.agent.select_actions(keys, spec.env, states, selected_state, indices < num_games)
    return jax.tree.map(
        lambda leaf, update: leaf.at[indices].set(update, mode="drop"),
        (games.actions, games.chosen_mask, agent_state),
        (output.actions, True, output.agent_state),
    )


def _apply_moves(spec: _MatchSpec, games: _Games) -> _Games:
    keys = _get_move_streams(spec, games).fold(0).key()
    agent = agents.wrap_agent("actions", _ChosenActions(games.actions))
    move, _ = episodes.play_episodes(spec.env, agent, keys, games.states, max_steps=1)
    next_states = jax.tree.map(lambda leaf: leaf[:, 1], move.states)
    rewards = jnp.where(games.chosen_mask[:, None], move.returns, 0)
    discounts = jnp.where(games.chosen_mask, move.discounts[:, 0], 1)
    return _create_games(
        spec,
        games.key,
        select_pytree(games.chosen_mask, next_states, games.states),
        step_counts=games.step_counts + games.chosen_mask.astype(jnp.int32),
        returns=games.returns + games.cumulative_discounts[:, None] * rewards,
        cumulative_discounts=games.cumulative_discounts * discounts,
    )


def _init_agent_state(agent: _VersionedAgent, games: _Games) -> PyTree:
    return agent.agent.init_state(games.states)


def _update_agent_state(
    agent: _VersionedAgent, agent_state: PyTree, games: _Games, next_games: _Games
) -> PyTree:
    updated_state = agent.agent.update_state(agent_state, games.actions, next_games.states)
    return select_pytree(games.chosen_mask, updated_state, agent_state)
