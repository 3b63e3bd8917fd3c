"""A check of the `Env` protocol by random play."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmcts import Env, Step
from jmcts.core.env import CheckedEnv, State
from jmcts.search.hidden_randomness import has_key_type
from jmcts.utils.pytrees import select_pytree
from jmcts.utils.validation import require_attributes, validate_int, validate_key

_MAX_RETURN_TOLERANCE = 1e-5  # relative
_KEY_NAME_FRAGMENTS = ("key", "rng", "seed")


class _MoveRecord(NamedTuple):
    violations: dict[str, Array]  # for each error message, whether it applies, shape []
    state: State  # before the move
    reward: Array  # [P], 0 after the end of the episode
    discount: Array  # [], 0 after the end of the episode


def check_env(
    env: Env, key: Array | None = None, *, num_episodes: int = 32, max_steps: int = 200
) -> None:
    """Checks that an env implements the `Env` protocol, and raises at the first violation.

    It checks the members, shapes and dtypes, and then the values in random episodes.

    Args:
        env: The env.
        key: The PRNG key of the episodes. Defaults to `jax.random.key(0)`.
        num_episodes: The number of random episodes.
        max_steps: The maximum number of moves in each.

    Raises:
        TypeError: If `env` lacks a member, or an output has the wrong type, structure or dtype.
        ValueError: If an output has the wrong shape, a non-terminal state has no legal action, a
            player id or a discount is out of range, an observation or a reward is not finite, a
            return exceeds `env.max_return`, or the state contains a PRNG key.
    """
    checked_env = CheckedEnv(env)
    require_attributes("env", env, ["observe"])
    key = jax.random.key(0) if key is None else validate_key("key", key)
    keys = jax.random.split(key, validate_int("num_episodes", num_episodes))
    max_steps = validate_int("max_steps", max_steps)

    play_episodes = jax.jit(jax.vmap(functools.partial(_play_episode, checked_env, max_steps)))
    violations, key_candidates = jax.device_get(play_episodes(keys))
    if getattr(env, "is_deterministic", False) is True:
        key_candidates = None
    for path, leaf in jax.tree.leaves_with_path(key_candidates):
        leaf_name = jax.tree_util.keystr(path)
        if leaf.dtype != np.uint32 or _is_raw_key(leaf, leaf_name):
            raise ValueError(
                f"state{leaf_name} is a PRNG key, so a search could predict chance events; "
                "sample from the key argument of `step` instead"
            )
    for message, is_violated in violations.items():
        if is_violated.any():
            raise ValueError(f"{message}, after {is_violated.any(0).argmax()} random moves")


def _play_episode(env: CheckedEnv, max_steps: int, key: Array) -> tuple[dict[str, Array], State]:
    """Returns each violation's mask [T], and the state leaves [T, ...] that could be PRNG keys."""
    init_key, play_key = jax.random.split(key)
    state = jax.tree.map(jnp.asarray, env.init(init_key))
    move_keys = jax.random.split(play_key, max_steps)
    _, records = lax.scan(functools.partial(_play_move, env), state, move_keys)

    violations = records.violations
    max_return = getattr(env, "max_return", None)
    if max_return is not None:
        returns = _compute_returns(records.reward, records.discount)
        message = "a return exceeds env.max_return, so the solver's proofs would be false"
        violations[message] = (returns > max_return + _MAX_RETURN_TOLERANCE * abs(max_return)).any(
            1
        )
    key_candidates = jax.tree.map(
        lambda leaf: leaf if has_key_type(leaf[0]) else None, records.state
    )
    return violations, key_candidates


def _play_move(env: CheckedEnv, state: State, key: Array) -> tuple[State, _MoveRecord]:
    action_key, step_key = jax.random.split(key)
    legal = env.legal_actions(state)
    is_active = ~env.is_terminal(state)
    action = jax.random.categorical(action_key, jnp.where(legal, 0, -jnp.inf)).astype(jnp.int32)
    step = env.step(step_key, state, action)
    violations = _find_violations(env, state, legal, step)
    record = _MoveRecord(
        violations={message: is_active & is_found for message, is_found in violations.items()},
        state=state,
        reward=jnp.where(is_active, step.reward, 0),
        discount=jnp.where(is_active, step.discount, 0),
    )
    return select_pytree(is_active, step.state, state), record


def _find_violations(env: CheckedEnv, state: State, legal: Array, step: Step) -> dict[str, Array]:
    """Maps each error message to whether it applies to this move from a non-terminal state."""
    player = env.player(state)
    is_player_invalid = (player < 0) | (player >= env.num_players)
    is_leaf_finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(env.observe(state))]
    discount_message = (
        "env.step's discount is outside 0 to 1 "
        "(rewards are per player, so a change of turn needs no negative discount)"
    )
    return {
        "a state that is not terminal has no legal action": ~legal.any(),
        f"env.player is outside 0 to {env.num_players - 1}": is_player_invalid,
        "env.observe is not finite": ~jnp.array(is_leaf_finite, bool).all(),
        "env.step's reward is not finite": legal.any() & ~jnp.isfinite(step.reward).all(),
        discount_message: ~((step.discount >= 0) & (step.discount <= 1)),
    }


def _compute_returns(rewards: Array, discounts: Array) -> Array:
    """Computes the discounted returns [T, P] from `rewards` [T, P] and `discounts` [T]."""

    def accumulate(next_return: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, discount = step
        current_return = reward + discount * next_return
        return current_return, current_return

    _, returns = lax.scan(
        accumulate, jnp.zeros_like(rewards[0]), (rewards, discounts), reverse=True
    )
    return returns


def _is_raw_key(words: np.ndarray, leaf_name: str) -> bool:
    """Distinguishes a raw key [B, T, 2] from a bitboard or a hash, whose initial value repeats."""
    has_key_name = any(fragment in leaf_name.lower() for fragment in _KEY_NAME_FRAGMENTS)
    num_episodes = len(words)
    num_initial_values = len(np.unique(words[:, 0], axis=0))
    return has_key_name or (num_episodes > 1 and num_initial_values == num_episodes)
