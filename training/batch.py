"""The two arguments of a loss function: a network's outputs, and a batch of targets."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

import jmcts
from jmcts.strategies.evaluators.network import expand_values
from jmcts.utils.pytrees import PyTree
from jmcts.utils.validation import validate_array


class Outputs(NamedTuple):
    """A network's outputs for a batch. The axis P starts at the current player.

    Attributes:
        logits: The policy's logits, illegal actions included, shape [B, A]. None with no policy
            head.
        value: The predicted returns, shape [B, P]. None with a Q head.
        q: The current player's predicted return of each action, shape [B, A]. None with no Q head.
        raw_values: The module's values before they become returns, shape [B, P], or [B, A, P] with
            a Q head.
        scale: The factor from `raw_values` to returns, shape []. None if tanh converts them.
        auxiliary: The module's auxiliary outputs, or None.
    """

    logits: Array | None
    value: Array | None
    q: Array | None
    raw_values: Array
    scale: Array | None
    auxiliary: PyTree = None


class Batch(NamedTuple):
    """B positions and their targets. A target that the loss does not read may be None.

    Attributes:
        observation: The network's input, a pytree of arrays of shape [B, ...].
        legal: True for the legal actions, shape [B, A]. Defaults to all actions.
        value: The value target, with the current player first, shape [B, P]. It may be given with
            shape [B] for one player, or for two whose returns sum to zero.
        policy: The policy target, shape [B, A].
        q: The target of each action's value for the current player, shape [B, A].
        visited: True where `q` is a target, shape [B, A]. Defaults to `legal`.
        action: The action that was played, shape [B].
        extras: The user's own targets, a pytree of arrays of shape [B, ...].
    """

    observation: PyTree
    legal: Array | None = None
    value: Array | None = None
    policy: Array | None = None
    q: Array | None = None
    visited: Array | None = None
    action: Array | None = None
    extras: PyTree = None

    def apply_symmetry(self, key: Array, env: jmcts.Env) -> Self:
        """Transforms each position by a random symmetry. `extras` is left unchanged.

        Args:
            key: One PRNG key, which is split, or one for each position, shape [B].
            env: The env. If it has no `symmetric`, the batch is returned as it is.

        Returns:
            The batch, with transformed observations and correspondingly reordered actions.
        """
        if not hasattr(env, "symmetric"):
            return self
        keys = key if key.shape else jax.random.split(key, _get_row_count(self.observation))
        observation, action_order = jax.vmap(env.symmetric)(keys, self.observation)

        def reorder(array: Array | None) -> Array | None:
            return None if array is None else jnp.take_along_axis(array, action_order, axis=1)

        action = self.action
        if action is not None:
            action = jnp.argmax(action_order == action[:, None], axis=1).astype(action.dtype)
        return self._replace(
            observation=observation,
            legal=reorder(self.legal),
            policy=reorder(self.policy),
            q=reorder(self.q),
            visited=reorder(self.visited),
            action=action,
        )


def validate_batch(batch: Batch, *, num_actions: int, num_players: int) -> Batch:
    """Checks a batch's shapes and dtypes, and fills in its defaults.

    Args:
        batch: The batch.
        num_actions: A.
        num_players: P.

    Returns:
        The batch with `legal`, with `visited` if it has `q`, and with the axis P in `value`.

    Raises:
        TypeError: If `batch` is not a `Batch`, or a field has the wrong dtype.
        ValueError: If a leaf has the wrong shape.
    """
    if not isinstance(batch, Batch):
        raise TypeError(f"batch is a {type(batch).__name__}, expected a training.Batch")
    row_count = _get_row_count(batch.observation)
    require_leading_axis("batch.observation", batch.observation, row_count)
    require_leading_axis("batch.extras", batch.extras, row_count)
    action_shape = (row_count, num_actions)
    fields: dict[str, PyTree] = {
        name: validate_array(f"batch.{name}", getattr(batch, name), shape, dtype)
        for name, shape, dtype in (
            ("legal", action_shape, jnp.bool_),
            ("policy", action_shape, jnp.float32),
            ("q", action_shape, jnp.float32),
            ("visited", action_shape, jnp.bool_),
            ("action", (row_count,), jnp.int32),
        )
        if getattr(batch, name) is not None
    }
    if batch.value is not None:
        fields["value"] = expand_values("batch.value", batch.value, (row_count,), num_players)
    fields.setdefault("legal", jnp.ones(action_shape, bool))
    if batch.q is not None:
        fields.setdefault("visited", fields["legal"])
    return batch._replace(**fields)


def require_leading_axis(name: str, tree: PyTree, size: int) -> None:
    """Checks the size of the first axis of every leaf.

    Args:
        name: The pytree's name, for the error message.
        tree: A pytree of arrays.
        size: The expected size.

    Raises:
        ValueError: If a leaf has no axis, or another size.
    """
    for path, leaf in jax.tree.leaves_with_path(tree):
        shape = jnp.shape(leaf)
        if shape[:1] != (size,):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has shape {shape}, "
                f"expected {(size, *shape[1:])}"
            )


def _get_row_count(observation: PyTree) -> int:
    leaves = jax.tree.leaves(observation)
    if not leaves or not jnp.shape(leaves[0]):
        raise ValueError(f"batch.observation must have arrays of shape [B, ...], got {observation}")
    return jnp.shape(leaves[0])[0]
