"""An action that wins immediately is played, regardless of the noise, the prior and the budget."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmcts.backend import prefers_large_batches
from jmcts.backend.reductions import masked_argmax, take_entry
from jmcts.core.env import Env, State
from jmcts.core.result import Result
from jmcts.core.tree import ROOT, Tree
from jmcts.utils.pytrees import count_bytes
from jmcts.utils.random import Stream

# With a larger state, `env.step` is assumed to cost more than a loop that skips some actions.
_MAX_VECTORIZED_STATE_BYTES = 64
_MAX_LOCKSTEP_STATE_BYTES = 1024  # the same on an accelerator, where a loop costs more
# A reward and `max_return` can round differently if an env computes one of them in float32.
_MAX_RETURN_TOLERANCE = 2.0**-22
_LOWEST_PRIORITY = -1e38


def apply_immediate_win(
    rng: Stream,
    state: State,
    result: Result,
    *,
    env: Env,
    num_simulations: int,
    estimates_values: bool,
) -> Result:
    """Replaces a search's action by a win in one move, if there is one.

    A win ends the episode, and gives the current player a reward above every other player's, or of
    `env.max_return`. It is not played if a higher return may be available. To cost less than the
    search, only `max(16, num_simulations // 4)` actions are checked, none of which the tree knows
    to continue the episode.

    Args:
        rng: Breaks ties between wins.
        state: The root state, with no batch axis.
        result: The search's result for `state`.
        env: The env.
        num_simulations: The search's simulation budget.
        estimates_values: Whether the tree's returns include estimates, which may be unattainable.

    Returns:
        `result` with a winning `action`, and a `policy` whose argmax wins. It is unchanged if
        there is no win, or if the env is stochastic.
    """
    has_no_wins = env.num_players == 1 and getattr(env, "max_return", None) is None
    if has_no_wins or result.tree.nodes.outcomes is not None:
        return result
    is_win = _find_wins(rng.fold(0), env, num_simulations, estimates_values, state, result)
    keeps_action = ~is_win.any() | is_win[result.action]
    keeps_policy = ~(~is_win & (result.policy == result.policy.max())).any() | ~is_win.any()
    action = jnp.where(keeps_action, result.action, masked_argmax(result.policy, is_win, rng))
    uniform_over_wins = is_win.astype(jnp.float32) / jnp.maximum(is_win.sum(dtype=jnp.float32), 1)
    policy = jnp.where(keeps_policy, result.policy, uniform_over_wins)
    return result._replace(action=action, policy=policy)


def _find_wins(
    rng: Stream,
    env: Env,
    num_simulations: int,
    estimates_values: bool,
    state: State,
    result: Result,
) -> Array:
    """Returns a mask [A] of the checked actions that win with the highest reward."""
    player = env.player(state)
    max_return = getattr(env, "max_return", None)
    best_possible = jnp.float32(jnp.inf)
    if max_return is not None:
        best_possible = jnp.float32(max_return - _MAX_RETURN_TOLERANCE * abs(max_return))

    def compute_win_reward(action: Array) -> Array:
        """Returns the current player's reward if `action` wins, and otherwise -inf."""
        step = env.step(jax.random.key(0), state, action)
        reward = take_entry(step.reward, player)
        is_win = reward >= best_possible
        if env.num_players > 1:
            is_current_player = jnp.arange(env.num_players, dtype=jnp.int32) == player
            is_win |= reward > jnp.where(is_current_player, -jnp.inf, step.reward).max()
        return jnp.where(env.is_terminal(step.state) & is_win, reward, -jnp.inf)

    max_count = max(16, num_simulations // 4)
    max_bytes = (
        _MAX_LOCKSTEP_STATE_BYTES if prefers_large_batches() else _MAX_VECTORIZED_STATE_BYTES
    )
    is_vectorized = count_bytes(jax.tree.leaves(state)) <= max_bytes
    candidate_mask = env.legal_actions(state)
    if env.num_actions > max_count or not is_vectorized:
        candidate_mask &= ~_get_continuing_mask(result.tree, env.num_actions)
    actions = _select_checked_actions(rng, result, candidate_mask, max_count)
    if is_vectorized:
        win_rewards = jax.vmap(compute_win_reward)(actions)
        win_rewards = jnp.where(candidate_mask[actions], win_rewards, -jnp.inf)
    else:
        win_rewards = _map_candidates(compute_win_reward, actions, candidate_mask[actions])

    win_reward = win_rewards.max()
    # An ensemble's `high` has a row for each tree.
    highest_return = take_entry(result.tree.high.reshape(-1, env.num_players).max(0), player)
    is_unbeaten = win_reward >= jnp.minimum(highest_return, best_possible)
    if estimates_values and max_return is None:
        is_unbeaten |= ~_has_other_rewards(result.tree, player, win_reward)
    is_playable = is_unbeaten & (win_reward > -jnp.inf) & (result.action >= 0)
    is_best = is_playable & (win_rewards == win_reward)
    if len(actions) == env.num_actions:
        return is_best
    return jnp.zeros(env.num_actions, bool).at[actions].set(is_best, unique_indices=True)


def _get_used_row_mask(tree: Tree) -> Array:
    """Returns which rows hold a node, shape [N], or [K, N] for an ensemble."""
    rows = jax.lax.broadcasted_iota(jnp.int32, tree.nodes.parent.shape, tree.size.ndim)
    return rows < tree.size[..., None]


def _get_continuing_mask(tree: Tree, num_actions: int) -> Array:
    """Returns the root actions [A] that lead to a stored node which is not terminal."""
    nodes = tree.nodes
    is_continuing = _get_used_row_mask(tree) & (nodes.parent == ROOT) & ~nodes.terminal
    actions = jnp.where(is_continuing, nodes.action, num_actions).ravel()
    return jnp.zeros(num_actions, bool).at[actions].set(True, mode="drop")


def _has_other_rewards(tree: Tree, player: Array, win_reward: Array) -> Array:
    """Returns whether the tree shows that a return can exceed `win_reward`, shape [].

    If not, the game appears to be decided by its last move alone, and an estimate above the reward
    of a win is an error of the evaluator.
    """
    rewards = jnp.take(tree.nodes.reward, player, axis=-1)
    is_higher = jnp.where(tree.nodes.terminal, rewards > win_reward, rewards > 0)
    return (_get_used_row_mask(tree) & is_higher).any()


def _select_checked_actions(
    rng: Stream, result: Result, candidate_mask: Array, max_count: int
) -> Array:
    """Returns all action indices, or `max_count` candidates: visited ones by Q, then any."""
    if candidate_mask.size <= max_count:
        return jnp.arange(candidate_mask.size, dtype=jnp.int32)
    random_priorities = _LOWEST_PRIORITY * (1 + rng.uniform(candidate_mask.shape)) / 2
    priorities = jnp.where(result.visits > 0, result.q, random_priorities)
    _, actions = lax.top_k(jnp.where(candidate_mask, priorities, -jnp.inf), max_count)
    return actions


def _map_candidates(
    compute_reward: Callable[[Array], Array], actions: Array, candidate_mask: Array
) -> Array:
    """Calls `compute_reward` on each candidate action in sequence. The others get -inf."""

    def process_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rewards, remaining_mask = carry
        index = remaining_mask.argmax()
        is_current = jnp.arange(len(actions)) == index
        rewards = jnp.where(is_current, compute_reward(actions[index]), rewards)
        return rewards, remaining_mask & ~is_current

    def has_remaining(carry: tuple[Array, Array]) -> Array:
        _, remaining_mask = carry
        return remaining_mask.any()

    initial_rewards = jnp.full(len(actions), -jnp.inf, jnp.float32)
    rewards, _ = lax.while_loop(has_remaining, process_next, (initial_rewards, candidate_mask))
    return rewards
