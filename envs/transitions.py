"""Shared logic of the built-in envs: illegal actions, terminal states and win rewards."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jmcts import Step
from jmcts.core.env import State
from jmcts.utils.pytrees import select_pytree

# A step count that no episode reaches, and that leaves room in int32 for arithmetic on it.
NO_TIME_LIMIT = 2**30


def finalize_step(
    state: State, is_legal: Array, next_state: State, reward: Array, discount: ArrayLike = 1
) -> Step:
    """Builds a `Step`, handling terminal states and illegal actions.

    Args:
        state: The current state: a named tuple whose field `over` is True if it is terminal.
        is_legal: Whether the action is legal, shape [].
        next_state: The state that the action leads to if it is legal.
        reward: The action's rewards if it is legal, shape [P].
        discount: The discount if the episode continues, shape []. Otherwise it is 0.

    Returns:
        The step to `next_state`. If `state` is terminal, the step keeps it and has a reward of 0.
        If the action is illegal, the step makes `state` terminal and has a reward of NaN.
    """
    is_applied = is_legal & ~state.over
    selected_state = select_pytree(jnp.asarray(is_applied), next_state, state)
    is_terminal = next_state.over | ~is_applied
    return Step(
        state=selected_state._replace(over=is_terminal),
        reward=jnp.where(is_applied, reward, jnp.where(state.over, 0, jnp.nan)).astype(jnp.float32),
        discount=jnp.where(is_terminal, 0, discount).astype(jnp.float32),
    )


def is_in_range(action: ArrayLike, num_actions: int) -> Array:
    """Tests whether an action is a valid index.

    Args:
        action: Any integer, shape [].
        num_actions: A.

    Returns:
        Whether `0 <= action < num_actions`, shape [].
    """
    return (jnp.asarray(action) >= 0) & (jnp.asarray(action) < num_actions)


def compute_win_rewards(player: Array, has_won: Array, num_players: int) -> Array:
    """Computes the zero-sum rewards of a move that may win the game.

    Args:
        player: The id of the player who moved, shape [].
        has_won: Whether the move won, shape [].
        num_players: P, at least 2.

    Returns:
        Rewards, shape [P]: after a win, 1 for `player` and -1 / (P - 1) for the others; else 0.
    """
    win_rewards = jnp.where(
        jnp.arange(num_players, dtype=jnp.int32) == player, 1, -1 / (num_players - 1)
    )
    return jnp.where(has_won, win_rewards, 0)
