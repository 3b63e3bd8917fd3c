"""Batched self-play that stays on the device."""

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

import jmcts
from jmcts.core.env import CheckedEnv, State, remove_time_limit
from jmcts.planning.agents import is_finished, sample_random_action
from jmcts.planning.ensemble import Search
from jmcts.training.config import Config
from jmcts.utils.pytrees import select_pytree

_EPSILON = 1e-20


class SelfPlayState(NamedTuple):
    """B games in progress. Checkpoints store the field names."""

    states: State  # [B, ...]
    steps: Array  # [B] searched moves in the current episode


class Trajectory(NamedTuple):
    """T consecutive steps of B games, across episodes. Checkpoints store the field names."""

    state: State  # [B, T, ...] before the action
    action: Array  # [B, T]
    policy: Array  # [B, T, A] the search's policy
    q: Array  # [B, T, A] the search's Q, for the current player
    visited: Array  # [B, T, A] whether `q` is based on at least one simulation
    search_value: Array  # [B, T, P] by player id
    reward: Array  # [B, T, P] by player id
    discount: Array  # [B, T]
    ended: Array  # [B, T] whether the action led to a terminal state
    cut: Array  # [B, T] whether the episode was truncated after the action, as by a time limit
    next_state: State = None  # [B, T, ...] after the action; recorded only on request
    # [B, T, P] `search_value` minus the value of `action`; only for the corrected-lambda target
    regret: Array | None = None

    def find_episode_ends(self) -> Array:
        """Finds the last step of each step's episode, whether that terminated or was truncated.

        Returns:
            Indices along T, shaped like `ended`. They are T - 1 for an episode that continues.
        """
        time_axis = self.ended.ndim - 1
        num_steps = self.ended.shape[time_axis]
        step_indices = lax.broadcasted_iota(jnp.int32, self.ended.shape, time_axis)
        end_indices = jnp.where(self.ended | self.cut, step_indices, num_steps - 1)
        return lax.cummin(end_indices, time_axis, reverse=True)


def openings(env: jmcts.Env, key: Array, count: int, max_moves: int) -> State:
    """Samples states by playing random moves from the initial state.

    A move that would end the episode is skipped.

    Args:
        env: The env.
        key: A PRNG key.
        count: The number of states, B.
        max_moves: The number of moves for each state is uniform from 0 to this, inclusive.

    Returns:
        States of shape [B, ...].
    """
    env = CheckedEnv(env)

    def sample_opening(key: Array) -> State:
        rng = jmcts.Stream.of(key)
        num_moves = rng.bits() % (max_moves + 1)

        def play_random_move(move_index: Array, state: State) -> State:
            action = sample_random_action(env, rng.fold(2 * move_index + 1).key(), state)
            next_state = env.step(rng.fold(2 * move_index + 2).key(), state, action).state
            is_playable = ~is_finished(env, state) & ~is_finished(env, next_state)
            is_accepted = (move_index < num_moves) & is_playable
            return select_pytree(is_accepted, next_state, state)

        initial_state = jax.tree.map(jnp.asarray, env.init(rng.fold(0).key()))
        return lax.fori_loop(0, max_moves, play_random_move, initial_state)

    return jax.vmap(sample_opening)(jax.random.split(key, count))


def sample_start_states(env: jmcts.Env, key: Array, count: int, max_moves: int) -> State:
    """Samples `openings`, and replaces those that are already finished by copies of others.

    Args:
        env: The env.
        key: A PRNG key.
        count: The number of states, B.
        max_moves: As for `openings`.

    Returns:
        States of shape [B, ...]. One is finished only if all are.
    """
    states = openings(env, key, count, max_moves)
    is_playable = ~jax.vmap(lambda state: is_finished(CheckedEnv(env), state))(states)
    (playable_indices,) = jnp.nonzero(is_playable, size=count)
    indices = jnp.arange(count)
    replacement_indices = playable_indices[indices % jnp.maximum(is_playable.sum(), 1)]
    indices = jnp.where(is_playable, indices, replacement_indices)
    return jax.tree.map(lambda leaf: leaf[indices], states)


def build_self_play_search(
    env: jmcts.Env, config: Config, evaluator: jmcts.Evaluator, min_q_range: ArrayLike = 0.0
) -> Search:
    """Builds the search that self-play uses, with exploration noise.

    Args:
        env: The env.
        config: The rule, the simulation budget, and the numbers of workers and trees.
        evaluator: The leaf evaluator.
        min_q_range: For unbounded returns, Gumbel divides each node's Q by its range, but by no
            less than this. Differences far below it are then treated as noise.

    Returns:
        An `MCTS`, or an `Ensemble` if `config.num_trees` is above 1.
    """
    mcts = jmcts.MCTS(
        env,
        rule=_build_exploration_rule(config, env.num_actions, min_q_range),
        evaluator=evaluator,
        num_simulations=config.num_simulations,
        parallel=jmcts.WUUCT(config.num_workers),
    )
    if config.num_trees == 1:
        return mcts
    # Voting preserves the exploration noise in the members' actions.
    return jmcts.Ensemble(mcts, config.num_trees, merge="vote")


def _build_exploration_rule(config: Config, num_actions: int, min_q_range: ArrayLike) -> jmcts.Rule:
    if config.rule == "puct":
        return jmcts.PUCT(noise=0.25, noise_alpha=min(10 / num_actions, 1), temperature=1)
    if config.bounded:
        # Returns have a known scale, so rescaling each node's Q would only amplify its noise.
        return jmcts.Gumbel(noise=1, transform=jmcts.CompletedQ(scale=0.2, rescale=False))
    epsilon = jnp.maximum(min_q_range, jmcts.CompletedQ().epsilon)
    return jmcts.Gumbel(noise=1, transform=jmcts.CompletedQ(epsilon=cast(float, epsilon)))


def generate_trajectory(
    key: Array,
    search: Search,
    config: Config,
    games: SelfPlayState,
    *,
    env: jmcts.Env | None = None,
    record_next_state: bool = False,
) -> tuple[SelfPlayState, Trajectory, Array]:
    """Plays `config.num_moves` moves in every game, restarting terminated and truncated episodes.

    Args:
        key: A PRNG key.
        search: Chooses every move.
        config: The number of moves, and the limits on openings and episodes.
        games: The B games to continue.
        env: The env to play in. Defaults to the one that `search` plans in.
        record_next_state: Whether the trajectory has `next_state`.

    Returns:
        The games after the last move; their trajectory, shape [B, T, ...] with
        T = `config.num_moves`; and whether any search met NaN or infinity, shape [].
    """
    env = search.env if env is None else env
    num_games = len(games.steps)
    opening_key, moves_key = jax.random.split(key)
    # An opening for every possible restart would take more env steps than the searches do. This
    # many take about two for each move, and are used more than once only if episodes are short.
    opening_count = num_games * config.num_moves // max(config.max_opening_moves // 2, 1)
    opening_count = max(opening_count, num_games)
    start_states = sample_start_states(env, opening_key, opening_count, config.max_opening_moves)

    def play_move(
        carry: tuple[SelfPlayState, Array], move_key: Array
    ) -> tuple[tuple[SelfPlayState, Array], tuple[Trajectory, Array]]:
        games, restart_count = carry
        search_key, step_key = jax.random.split(move_key)
        result = search.search_batch(search_key, games.states)
        step_keys = jax.random.split(step_key, num_games)
        step, is_terminal, is_at_time_limit = jax.vmap(functools.partial(_take_step, env))(
            step_keys, games.states, result.action
        )
        is_at_step_limit = games.steps + 1 >= config.max_episode_steps
        is_truncated = ~is_terminal & (is_at_time_limit | is_at_step_limit)
        current_players = jax.vmap(CheckedEnv(env).player)(games.states)
        search_value, regret = _compute_search_values(result, current_players, config)
        record = Trajectory(
            state=games.states,
            action=result.action,
            policy=result.policy,
            q=result.q,
            visited=result.visits > 0,
            search_value=search_value,
            reward=step.reward,
            discount=step.discount,
            ended=is_terminal,
            cut=is_truncated,
            next_state=step.state if record_next_state else None,
            regret=regret,
        )
        is_restarted = is_terminal | is_truncated
        restart_counts = restart_count + jnp.cumsum(is_restarted, dtype=jnp.int32)
        start_indices = (restart_counts - 1) % opening_count
        restart_states = jax.tree.map(lambda leaf: leaf[start_indices], start_states)
        restarted = SelfPlayState(restart_states, jnp.zeros_like(games.steps))
        continued = SelfPlayState(step.state, games.steps + 1)
        next_games = select_pytree(is_restarted, restarted, continued)
        is_non_finite = (result.status & int(jmcts.Status.NOT_FINITE)).any()
        return (next_games, restart_counts[-1]), (record, is_non_finite)

    move_keys = jax.random.split(moves_key, config.num_moves)
    (games, _), outputs = lax.scan(play_move, (games, jnp.int32(0)), move_keys)
    time_major, is_non_finite = outputs
    trajectory = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), time_major)
    return games, trajectory, is_non_finite.any()


def _take_step(
    env: jmcts.Env, key: Array, state: State, action: Array
) -> tuple[jmcts.Step, Array, Array]:
    """Returns the step, whether it is terminal, and whether the env's time limit ends it."""
    checked_env = CheckedEnv(env)
    # A game that starts finished has no action, and `env.step` may return anything for it.
    no_step = jmcts.Step(state, jnp.zeros(env.num_players, jnp.float32), jnp.float32(0))
    step = select_pytree(
        is_finished(checked_env, state), no_step, checked_env.step(key, state, action)
    )
    is_over = is_finished(checked_env, step.state)
    unlimited_env = remove_time_limit(env)
    if unlimited_env is env:
        return step, is_over, jnp.bool_(False)
    unlimited_env = CheckedEnv(unlimited_env)
    is_terminal = is_finished(unlimited_env, state) | is_finished(
        unlimited_env, unlimited_env.step(key, state, action).state
    )
    return step, is_over & is_terminal, is_over & ~is_terminal


def _compute_search_values(
    result: jmcts.Result, current_players: Array, config: Config
) -> tuple[Array, Array | None]:
    """Returns `Trajectory.search_value` and `Trajectory.regret` for one move, each of shape [B, P].

    The root's mean return includes the exploration of bad actions. So the current player gets the
    expected Q under the search's policy instead, or for the corrected-lambda target the highest Q.
    A root that the solver has proven keeps its exact value.
    """
    num_players = result.value.shape[-1]
    current_player_mask = jax.nn.one_hot(current_players, num_players, dtype=bool)
    root_value = result.value.sum(-1, where=current_player_mask)
    is_visited = result.visits > 0
    is_corrected = config.target == "corrected-lambda"
    if is_corrected:
        value = result.q.max(-1, where=is_visited, initial=-jnp.inf)
        value = jnp.where(is_visited.any(-1), value, root_value)
    else:
        # The visit counts are the fallback if the policy has no mass on a visited action.
        visits = result.visits.astype(jnp.float32)
        weights = jnp.where(is_visited, result.policy, 0) + _EPSILON * visits
        value = (weights * result.q).sum(-1) / jnp.maximum(weights.sum(-1), _EPSILON)
    if result.proof is not None:
        value = jnp.where(result.proof.solved, root_value, value)

    # In a zero-sum game, the other players lose what the current one gains, in equal shares.
    opponent_share = -1 / max(num_players - 1, 1) if config.zero_sum else 0.0
    shares = jnp.where(current_player_mask, 1, opponent_share).astype(jnp.float32)
    search_value = result.value + (value - root_value)[:, None] * shares
    if not is_corrected:
        return search_value, None
    # An action with no visit is a win in one move, or is the -1 of a finished game.
    is_played = is_visited & jax.nn.one_hot(result.action, is_visited.shape[-1], dtype=bool)
    regret = (value[:, None] - result.q).sum(-1, where=is_played)
    return search_value, regret[:, None] * shares
