"""The built-in losses. Each is a function of a network's outputs and a batch."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jmcts.training.batch import Batch, Outputs

# Returns the scalar to minimize, and scalar metrics by name.
Loss: TypeAlias = Callable[[Outputs, Batch], tuple[Array, Mapping[str, Array]]]

_ILLEGAL_LOGIT = -1e9  # finite, so that a target of 0 times its log-probability is 0


def compute_loss(
    outputs: Outputs, batch: Batch, value_weight: float = 1.0
) -> tuple[Array, dict[str, Array]]:
    """Computes the default loss: `policy_loss + value_weight * value_loss`.

    Args:
        outputs: The network's outputs.
        batch: The targets.
        value_weight: The weight of the value loss.

    Returns:
        The loss, and the metrics `policy_loss`, which is 0 with no policy head, and `value_loss`.

    Raises:
        ValueError: If the batch has no target for one of the network's heads.
    """
    policy_loss = jnp.float32(0) if outputs.logits is None else compute_policy_loss(outputs, batch)
    value_loss = compute_value_loss(outputs, batch)
    metrics = {"policy_loss": policy_loss, "value_loss": value_loss}
    return policy_loss + value_weight * value_loss, metrics


def compute_policy_loss(outputs: Outputs, batch: Batch) -> Array:
    """Computes the mean KL divergence from `batch.policy` to the policy over the legal actions.

    Args:
        outputs: The outputs of a network with a policy head.
        batch: The targets.

    Returns:
        The loss, shape [].

    Raises:
        ValueError: If `outputs.logits` or `batch.policy` is None.
    """
    logits = _require_field("outputs.logits", outputs.logits, "policy loss")
    target = _require_field("batch.policy", batch.policy, "policy loss")
    if batch.legal is not None:
        logits = jnp.where(batch.legal, logits, _ILLEGAL_LOGIT)
    divergence = jax.scipy.special.xlogy(target, target) - target * jax.nn.log_softmax(logits)
    return divergence.sum(-1).mean()


def compute_value_loss(outputs: Outputs, batch: Batch) -> Array:
    """Computes the mean error of the value, or of the visited actions' Q for a Q head.

    The error is the cross-entropy if returns are bounded, and otherwise the squared error in units
    of `outputs.scale`.

    Args:
        outputs: The network's outputs.
        batch: The targets.

    Returns:
        The loss, shape [].

    Raises:
        ValueError: If `batch.value` is None, or `batch.q` for a Q head.
    """
    if outputs.q is None:
        target = _require_field("batch.value", batch.value, "value loss")
        return _compute_errors(outputs.raw_values, target, outputs.scale).mean()

    target = _require_field("batch.q", batch.q, "value loss of a Q head")
    visited = _require_field("batch.visited", batch.visited, "value loss of a Q head")
    num_players = outputs.raw_values.shape[-1]
    target = jnp.where(visited, target, 0)
    errors = _compute_errors(outputs.raw_values[..., 0], target, outputs.scale)
    visited_counts = visited.sum(-1, dtype=jnp.float32)
    losses = errors.sum(-1, where=visited) / jnp.maximum(visited_counts, 1)
    if num_players > 1 and batch.action is not None and batch.value is not None:
        # `batch.q` covers only the current player. The other players' values are trained on the
        # action that was played.
        played_values = jax.vmap(lambda row, action: row[action])(outputs.raw_values, batch.action)
        errors = _compute_errors(played_values, batch.value, outputs.scale)
        losses += errors[:, 1:].sum(-1) / num_players
    return losses.mean()


def _compute_errors(raw_values: Array, returns: Array, scale: Array | None) -> Array:
    if scale is None:
        # Cross-entropy, unlike squared error, keeps its gradient where tanh saturates.
        return optax.sigmoid_binary_cross_entropy(2 * raw_values, jnp.clip((returns + 1) / 2, 0, 1))
    return (raw_values - returns / scale) ** 2


def _require_field(name: str, value: Array | None, loss_name: str) -> Array:
    if value is None:
        raise ValueError(f"the {loss_name} requires {name}, got None")
    return value
