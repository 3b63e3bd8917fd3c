"""Leaf evaluation with a neural network."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jmcts.backend.reductions import take_entry
from jmcts.core.env import Env, State
from jmcts.core.protocols import Estimate
from jmcts.utils.pytree_dataclass import part, plugin
from jmcts.utils.pytrees import PyTree
from jmcts.utils.validation import validate_array


class NetworkHeads(NamedTuple):
    """A network's validated outputs. A value network has neither `logits` nor `q`.

    Attributes:
        logits: The prior's logits, shape [A], or None.
        q: The current player's action values, shape [A], or None.
        relative_values: Values in relative player order, which starts at the current player.
            They have shape [A, P] with `q`, and otherwise shape [P].
    """

    logits: Array | None
    q: Array | None
    relative_values: Array


@part
class Network:
    """Evaluates a leaf with `apply(params, env.observe(state))`.

    `apply` may be written for one observation or for a batch. It returns one of these, from the
    current player's perspective:

    - `(logits [A], value [P])`: the prior and the state's value.
    - `q [A, P]`: the action values. The state's value is that of the best legal action.

    The axis P is in relative player order: the current player first, then the players whose ids
    follow. It may be omitted for one player, or for two whose returns sum to zero.

    Auxiliary outputs, as in `(logits, value, auxiliary)` or `(q, {name: array})`, are ignored.

    Attributes:
        apply: The network's function.
        params: Its weights. They are pytree leaves, so new values cause no recompilation.

    Raises:
        TypeError: If `apply` is not callable.
    """

    apply: Callable[[PyTree, PyTree], PyTree] = plugin("__call__")
    params: PyTree = None

    def __post_init__(self) -> None:
        _require_function(self.apply)

    def evaluate(self, key: Array, env: Env, state: State) -> Estimate:
        """Evaluates one state.

        Args:
            key: Unused.
            env: The env, which must have `observe`.
            state: One state, with no batch axis.

        Returns:
            The value [P], indexed by player id, and either the logits [A] or the action values [A].

        Raises:
            TypeError: If the network's output has the wrong structure or dtype.
            ValueError: If the network's output has the wrong shape.
        """
        logits, q, relative_values = _compute_heads(self, env, env.observe(state))
        if q is not None:
            best_action = jnp.argmax(jnp.where(env.legal_actions(state), q, -jnp.inf))
            relative_values = relative_values[best_action]
        return Estimate(_index_by_player_id(env, state, relative_values), logits, q)


@part
class ValueNetwork:
    """Evaluates a leaf with `apply(params, env.observe(state))`, which gives only a value.

    The value has shape [P], as for `Network`, and the prior is uniform. `apply` may be written for
    one observation or for a batch. Auxiliary outputs, as in `(value, {name: array})`, are ignored.

    Attributes:
        apply: The network's function.
        params: Its weights. They are pytree leaves, so new values cause no recompilation.

    Raises:
        TypeError: If `apply` is not callable.
    """

    apply: Callable[[PyTree, PyTree], PyTree] = plugin("__call__")
    params: PyTree = None

    def __post_init__(self) -> None:
        _require_function(self.apply)

    def evaluate(self, key: Array, env: Env, state: State) -> Estimate:
        """Evaluates one state.

        Args:
            key: Unused.
            env: The env, which must have `observe`.
            state: One state, with no batch axis.

        Returns:
            The value [P], indexed by player id.

        Raises:
            TypeError: If the network's output has the wrong structure or dtype.
            ValueError: If the network's output has the wrong shape.
        """
        heads = _compute_heads(self, env, env.observe(state))
        return Estimate(_index_by_player_id(env, state, heads.relative_values))


def parse_network_output(
    output: PyTree,
    batch_shape: tuple[int, ...],
    *,
    num_actions: int,
    num_players: int,
    is_value_only: bool,
) -> tuple[NetworkHeads, PyTree]:
    """Validates what a network returned.

    Args:
        output: As described for `Network`, or for `ValueNetwork` if `is_value_only`.
        batch_shape: The leading axes that every head must have.
        num_actions: A.
        num_players: P.
        is_value_only: Whether the network's only head is a value.

    Returns:
        The float32 heads, and the auxiliary outputs or None.

    Raises:
        TypeError: If `output` has the wrong structure or dtype.
        ValueError: If a head has the wrong shape.
    """
    heads, auxiliary = _split_auxiliary(output)
    action_shape = (*batch_shape, num_actions)
    if _is_sequence(heads, 2) and not is_value_only:
        logits = validate_array("the network's logits", heads[0], action_shape, jnp.float32)
        values = expand_values("the network's value", heads[1], batch_shape, num_players)
        return NetworkHeads(logits=logits, q=None, relative_values=values), auxiliary
    if not _is_array(heads):
        expected = "value or (value, {name: array})" if is_value_only else "(logits, value) or q"
        raise TypeError(f"the network returned {jax.tree.structure(output)}, expected {expected}")
    if is_value_only:
        values = expand_values("the network's value", heads, batch_shape, num_players)
        return NetworkHeads(logits=None, q=None, relative_values=values), auxiliary
    try:
        values = expand_values("the network's q", heads, action_shape, num_players)
    except ValueError as error:
        if jnp.shape(heads) not in (batch_shape, (*batch_shape, num_players)):
            raise
        raise ValueError(
            f'{error}; for a value alone use jmcts.ValueNetwork, or head="value" in training'
        ) from None
    return NetworkHeads(logits=None, q=values[..., 0], relative_values=values), auxiliary


def expand_values(name: str, values: ArrayLike, shape: tuple[int, ...], num_players: int) -> Array:
    """Validates values in relative player order, and adds the player axis if it was omitted.

    Args:
        name: The name of the values, for the error message.
        values: Shape [*shape, P], or `shape` for one player or for two whose returns sum to zero.
        shape: The leading axes.
        num_players: P.

    Returns:
        Float32 values of shape [*shape, P].

    Raises:
        TypeError: If `values` is not an array of real numbers.
        ValueError: If `values` has another shape.
    """
    if num_players > 2 or jnp.shape(values) == (*shape, num_players):
        return validate_array(name, values, (*shape, num_players), jnp.float32)
    values = validate_array(name, values, shape, jnp.float32)
    return jnp.stack([values, -values][:num_players], axis=-1)


def _compute_heads(network: Network | ValueNetwork, env: Env, observation: PyTree) -> NetworkHeads:
    """Applies a network to one observation, with a batch axis if it needs one."""

    def apply_network(inputs: PyTree, batch_shape: tuple[int, ...]) -> NetworkHeads:
        heads, _ = parse_network_output(
            network.apply(network.params, inputs),
            batch_shape,
            num_actions=env.num_actions,
            num_players=env.num_players,
            is_value_only=isinstance(network, ValueNetwork),
        )
        return heads

    def apply_to_batch(batch_size: int) -> NetworkHeads:
        observations = jax.tree.map(
            lambda leaf: lax.broadcast(jnp.asarray(leaf), (batch_size,)), observation
        )
        return apply_network(observations, (batch_size,))

    try:
        return apply_network(observation, ())
    except Exception as unbatched_error:
        try:
            # A batch of one cannot distinguish a batch axis from a spurious axis of size one.
            jax.eval_shape(lambda: apply_to_batch(env.num_actions + env.num_players + 1))
        except Exception:
            raise unbatched_error from None
    return jax.tree.map(lambda head: head[0], apply_to_batch(1))


def _split_auxiliary(output: PyTree) -> tuple[PyTree, PyTree]:
    """Returns the heads, and the auxiliary outputs or None. Two arrays are always two heads."""
    if _is_sequence(output, 3):
        return tuple(output[:2]), output[2]
    if _is_sequence(output, 2) and (_is_sequence(output[0], 2) or _is_container(output[1])):
        return output[0], output[1]
    return output, None


def _is_sequence(value: object, length: int) -> bool:
    return isinstance(value, tuple | list) and len(value) == length


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") or isinstance(value, int | float)


def _is_container(value: object) -> bool:
    """Returns whether `value` is a pytree of outputs. A plain tuple or list is read as an array."""
    return not _is_array(value) and type(value) not in (tuple, list)


def _index_by_player_id(env: Env, state: State, relative_values: Array) -> Array:
    relative_indices = (
        jnp.arange(env.num_players, dtype=jnp.int32) - env.player(state)
    ) % env.num_players
    return jnp.stack([take_entry(relative_values, index) for index in relative_indices])


def _require_function(apply: object) -> None:
    if not callable(apply):
        raise TypeError(f"apply must be a function, got a {type(apply).__name__}")
