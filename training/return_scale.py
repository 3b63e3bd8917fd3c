"""Running estimates of the magnitude of unbounded returns.

`Weights.scale` keeps the network's raw values near 1, and `max_reward` tells self-play which
differences of Q are too small to matter. Neither may shrink to the size of the network's noise
while rewards are rare: self-play would then follow that noise, and stop exploring.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

_MIN_UPDATE_RATE = 0.02
_MIN_SCALE_PER_REWARD = 0.25
_MIN_Q_RANGE_PER_REWARD = 0.5
_MIN_Q_RANGE_PER_SCALE = 0.1
_Q_RANGE_FACTOR_WITHOUT_POLICY = 0.2


class ReturnScale(NamedTuple):
    """The magnitudes of an env's returns and rewards.

    Attributes:
        scale: The running mean of the value targets' root mean square, shape []. It starts at 1.
        max_reward: The largest absolute reward so far, shape [].
        is_warm_start: Whether `scale` came with trained weights.
    """

    scale: Array
    max_reward: Array
    is_warm_start: bool

    @property
    def is_known(self) -> Array:
        """Whether the estimates rest on any return other than 0, shape []."""
        return (self.scale != 1) | (self.max_reward > 0) | self.is_warm_start

    @property
    def self_play_scale(self) -> Array:
        """`scale`, or 0 while it is unknown, as an untrained network's values are only noise."""
        return jnp.where(self.is_known, self.scale, 0)

    def compute_min_q_range(self, *, has_policy_head: bool) -> Array:
        """Computes the range of Q below which self-play's preference for the best action weakens.

        Args:
            has_policy_head: Whether the network has a policy, in which weak preferences add up
                over the iterations. Without one, each search must express all of its preference.

        Returns:
            The range, shape [].
        """
        min_q_range = jnp.maximum(
            _MIN_Q_RANGE_PER_REWARD * self.max_reward,
            _MIN_Q_RANGE_PER_SCALE * self.self_play_scale,
        )
        return min_q_range if has_policy_head else _Q_RANGE_FACTOR_WITHOUT_POLICY * min_q_range

    def add_batch(self, value_targets: Array, rewards: Array, batch_index: Array) -> Self:
        """Updates the estimates.

        Args:
            value_targets: The targets of the new examples, of any shape.
            rewards: Recent rewards, of any shape.
            batch_index: The number of earlier batches, shape [].

        Returns:
            The new estimates.
        """
        magnitude = compute_root_mean_square(value_targets)
        max_reward = jnp.maximum(self.max_reward, jnp.abs(rewards).max())
        rate = jnp.float32(_MIN_UPDATE_RATE)
        if not self.is_warm_start:
            rate = jnp.maximum(1 / (batch_index.astype(jnp.float32) + 1), rate)
        rate = jnp.where(self.is_known, rate, 1)
        scale = jnp.maximum(
            (1 - rate) * self.scale + rate * magnitude, _MIN_SCALE_PER_REWARD * max_reward
        )
        has_signal = (magnitude > 0) | (max_reward > self.max_reward)
        return self._replace(scale=jnp.where(has_signal, scale, self.scale), max_reward=max_reward)


def compute_root_mean_square(values: Array) -> Array:
    """Computes the root mean square, even if the squares would overflow or underflow.

    Args:
        values: An array of any shape.

    Returns:
        The root mean square, shape [].
    """
    largest = jnp.abs(values).max()
    return largest * jnp.sqrt(jnp.mean((values / jnp.where(largest > 0, largest, 1)) ** 2))
