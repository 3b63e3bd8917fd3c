"""Running an agent, move by move, to the end of a batch of episodes."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jmcts.backend import prefers_large_batches, sharding
from jmcts.backend.compilation import jit_search
from jmcts.core.env import CheckedEnv, Env, State
from jmcts.core.result import Status
from jmcts.core.tree import NONE
from jmcts.planning.agents import Agent, StatefulAgent, is_finished, is_legal, wrap_agent
from jmcts.planning.code_versions import CodeVersion
from jmcts.planning.user_code import get_episode_code_version
from jmcts.search import model_tracing
from jmcts.utils.pytrees import PyTree, get_batch_size, remove_weak_types, select_pytree
from jmcts.utils.random import Stream
from jmcts.utils.validation import validate_int, validate_key

# The total simulation budget of the episodes that run together, so that their trees fit in a cache.
_SIMULATIONS_PER_CHUNK = 2**13


class Episodes(NamedTuple):
    """The trajectories of B episodes with at most T moves.

    Attributes:
        states: The state before each move, shape [B, T + 1, ...]. From index `lengths` on, it is
            the final state.
        actions: Shape [B, T]; -1 after the end.
        rewards: Shape [B, T, P]; 0 after the end.
        discounts: Shape [B, T]; 0 after the end.
        lengths: The number of moves, shape [B].
        returns: The discounted returns, shape [B, P]; NaN if the agent chose an illegal action.
        finished: Shape [B]; False if the episode was truncated at T moves or by an illegal action.
        status: The union of the `Status` flags of each episode's searches, shape [B].
    """

    states: State
    actions: Array
    rewards: Array
    discounts: Array
    lengths: Array
    returns: Array
    finished: Array
    status: Array


def run_episodes(
    key: Array,
    env: Env,
    agent: Agent,
    *,
    num_episodes: int | None = None,
    states: State = None,
    max_steps: int = 1000,
    mesh: Mesh | None = None,
) -> Episodes:
    """Runs a batch of episodes in which one agent moves for every player.

    The whole loop is compiled, and works under `jit` and `vmap`.

    Args:
        key: A PRNG key.
        env: The env.
        agent: A search, `Reusing(search)`, or an object with `act(keys, env, states) -> actions`.
        num_episodes: B, the number of episodes to start from `env.init`.
        states: The initial states, shape [B, ...], instead of `num_episodes`.
        max_steps: T, the number of moves after which an episode is truncated.
        mesh: The devices over which to shard the episodes.

    Returns:
        The trajectories.

    Raises:
        TypeError: If `env` or `agent` lacks a required member, or an argument has the wrong type.
        ValueError: If both or neither of `num_episodes` and `states` are given, a size is out of
            bounds, or `states` has the wrong shapes.
    """
    checked_env = CheckedEnv(env)
    stateful_agent = wrap_agent("agent", agent)
    if (num_episodes is None) == (states is None):
        given = "neither" if states is None else "both"
        raise ValueError(f"pass either num_episodes or states, got {given}")
    if states is None:
        num_episodes = validate_int("num_episodes", num_episodes)
    max_steps = validate_int("max_steps", max_steps)
    return _run_episodes(
        validate_key("key", key),
        checked_env,
        stateful_agent,
        states,
        num_episodes=num_episodes,
        max_steps=max_steps,
        max_chunk_size=max(_SIMULATIONS_PER_CHUNK // getattr(agent, "num_simulations", 1), 1),
        mesh=mesh,
        code_version=get_episode_code_version(checked_env, [stateful_agent]),
    )


@jit_search(static_argnames=("num_episodes", "max_steps", "max_chunk_size", "mesh", "code_version"))
def _run_episodes(
    key: Array,
    env: Env,
    agent: StatefulAgent,
    states: State,
    *,
    num_episodes: int | None,
    max_steps: int,
    max_chunk_size: int,
    mesh: Mesh | None,
    code_version: CodeVersion | None,  # only a part of the cache key
) -> Episodes:
    init_key, play_key = jax.random.split(key)
    if num_episodes is not None:
        states = jax.vmap(env.init)(jax.random.split(init_key, num_episodes))
    states = remove_weak_types(states)
    model_tracing.check_states(env, states, batched=True)
    keys = jax.random.split(play_key, get_batch_size(states))

    def play_shard(shared: tuple[Env, StatefulAgent], keys: Array, states: State) -> Episodes:
        return _play_in_chunks(*shared, keys, states, max_steps, max_chunk_size)

    return sharding.shard_batch(play_shard, mesh)((env, agent), keys, states)


def _play_in_chunks(
    env: Env, agent: StatefulAgent, keys: Array, states: State, max_steps: int, max_chunk_size: int
) -> Episodes:
    """Plays the episodes in consecutive chunks, unless the backend is faster on the whole batch."""

    def play_chunk(chunk: tuple[Array, State]) -> Episodes:
        episodes, _ = play_episodes(env, agent, *chunk, max_steps)
        return episodes

    num_episodes = len(keys)
    # A chunk of a sharded batch would lie on one device.
    if prefers_large_batches() or num_episodes <= max_chunk_size or sharding.may_be_sharded(states):
        return play_chunk((keys, states))
    num_chunks = math.ceil(num_episodes / max_chunk_size)
    chunk_size = math.ceil(num_episodes / num_chunks)
    # The last chunk is padded with copies of the last episode.
    indices = jnp.minimum(jnp.arange(num_chunks * chunk_size), num_episodes - 1)
    chunks = jax.tree.map(lambda leaf: leaf[indices.reshape(num_chunks, -1)], (keys, states))
    episodes = lax.map(play_chunk, chunks)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:num_episodes], episodes)


class _EpisodeLoopState(NamedTuple):
    step_index: Array  # []
    states: State  # [B, ...]
    agent_state: PyTree
    active_mask: Array  # [B]
    cumulative_discounts: Array  # [B]
    episodes: Episodes


def play_episodes(
    env: Env, agent: StatefulAgent, keys: Array, states: State, max_steps: int
) -> tuple[Episodes, PyTree]:
    """Plays one episode from each state, without validating the arguments.

    Args:
        env: The env.
        agent: The agent, which moves for every player.
        keys: One PRNG key for each episode, shape [B].
        states: The initial states, shape [B, ...].
        max_steps: T, the number of moves after which an episode is truncated.

    Returns:
        The trajectories, and the agent's final state.
    """
    rngs = Stream.of(keys)
    get_finished_mask = jax.vmap(functools.partial(is_finished, env))
    get_legal_mask = jax.vmap(functools.partial(is_legal, env))

    def play_move(loop_state: _EpisodeLoopState) -> _EpisodeLoopState:
        step_index, states, agent_state, active_mask, cumulative_discounts, episodes = loop_state
        agent_keys = rngs.fold(2 * step_index).key()
        actions, status, agent_state = agent.select_actions(
            agent_keys, env, states, agent_state, active_mask
        )
        step = jax.vmap(env.step)(rngs.fold(2 * step_index + 1).key(), states, actions)
        legal_mask = get_legal_mask(states, actions)
        moved_mask = active_mask & legal_mask
        failed_mask = active_mask & ~legal_mask

        next_states = select_pytree(moved_mask, step.state, states)
        rewards = jnp.where(moved_mask[:, None], step.reward, 0)
        returns = episodes.returns + cumulative_discounts[:, None] * rewards
        episodes = episodes._replace(
            states=_write_step(episodes.states, step_index + 1, next_states),
            actions=_write_step(episodes.actions, step_index, jnp.where(moved_mask, actions, NONE)),
            rewards=_write_step(episodes.rewards, step_index, rewards),
            discounts=_write_step(
                episodes.discounts, step_index, jnp.where(moved_mask, step.discount, 0)
            ),
            lengths=episodes.lengths + moved_mask.astype(jnp.int32),
            returns=jnp.where(failed_mask[:, None], jnp.nan, returns),
            status=episodes.status
            | status
            | jnp.where(failed_mask, jnp.int32(Status.NOT_FINITE), 0),
        )
        return _EpisodeLoopState(
            step_index=step_index + 1,
            states=next_states,
            agent_state=agent.update_state(agent_state, actions, next_states),
            active_mask=moved_mask & ~get_finished_mask(next_states),
            cumulative_discounts=jnp.where(moved_mask, cumulative_discounts * step.discount, 0),
            episodes=episodes,
        )

    def should_continue(loop_state: _EpisodeLoopState) -> Array:
        return loop_state.active_mask.any() & (loop_state.step_index < max_steps)

    initial = _EpisodeLoopState(
        step_index=jnp.int32(0),
        states=states,
        agent_state=agent.init_state(states),
        active_mask=~get_finished_mask(states),
        cumulative_discounts=jnp.ones(len(keys), jnp.float32),
        episodes=_allocate_episodes(states, len(keys), max_steps, env.num_players),
    )
    final = lax.while_loop(should_continue, play_move, initial)

    # The loop ends with the longest episode, so the later time steps were never written.
    reached_mask = (
        jnp.arange(max_steps + 1, dtype=jnp.int32)[None] <= final.episodes.lengths[:, None]
    )
    final_states = jax.tree.map(lambda leaf: leaf[:, None], final.states)
    episodes = final.episodes._replace(
        states=select_pytree(reached_mask, final.episodes.states, final_states),
        finished=get_finished_mask(final.states),
    )
    return episodes, final.agent_state


def _allocate_episodes(
    initial_states: State, num_episodes: int, max_steps: int, num_players: int
) -> Episodes:
    return Episodes(
        states=jax.tree.map(
            lambda leaf: jnp.repeat(leaf[:, None], max_steps + 1, 1), initial_states
        ),
        actions=jnp.full((num_episodes, max_steps), NONE),
        rewards=jnp.zeros((num_episodes, max_steps, num_players), jnp.float32),
        discounts=jnp.zeros((num_episodes, max_steps), jnp.float32),
        lengths=jnp.zeros(num_episodes, jnp.int32),
        returns=jnp.zeros((num_episodes, num_players), jnp.float32),
        finished=jnp.zeros(num_episodes, bool),
        status=jnp.zeros(num_episodes, jnp.int32),
    )


def _write_step(history: PyTree, step_index: Array, values: PyTree) -> PyTree:
    """Writes `values` [B, ...] at one time step of `history` [B, T, ...]."""
    return jax.tree.map(lambda leaf, value: leaf.at[:, step_index].set(value), history, values)
