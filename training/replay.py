"""A fixed-size replay buffer: one ring buffer of recent examples for each self-play game.

One ring per game keeps the layout the same on any number of devices.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jmcts.core.env import State
from jmcts.utils.pytrees import PyTree


class Example(NamedTuple):
    """One position with its training targets. Checkpoints store the field names."""

    state: State
    value: Array  # [P] the value target, by player id
    target: Array  # [A] the search's policy; for a Q head its Q, with NaN for unvisited actions
    action: Array  # [] the action that was played
    extras: PyTree = None  # the user's own targets


class ReplayBuffer(NamedTuple):
    """Ring buffers for B games. Checkpoints store the field names."""

    examples: Example  # [B, capacity, ...]
    added: Array  # [] the number of valid examples that have been written to each ring

    @classmethod
    def create_empty(cls, batch: Example, max_size: int) -> Self:
        """Creates a buffer with no valid examples.

        Args:
            batch: A batch like those that will be added, shape [B, T, ...].
            max_size: The maximum number of examples in all rings together. It is rounded down to
                a multiple of B * T.

        Returns:
            The buffer.
        """
        num_games, num_moves = _get_leading_shape(batch)
        capacity = max_size // (num_games * num_moves) * num_moves
        rings = jax.tree.map(
            lambda leaf: jnp.zeros((num_games, capacity, *leaf.shape[2:]), leaf.dtype), batch
        )
        return cls(rings, jnp.int32(0))

    def add_batch(self, batch: Example, is_valid: ArrayLike) -> Self:
        """Overwrites the oldest examples.

        Args:
            batch: The new examples, shape [B, T, ...].
            is_valid: Shape []. If False, the buffer is unchanged.

        Returns:
            The updated buffer.
        """
        _, capacity = _get_leading_shape(self.examples)
        _, num_moves = _get_leading_shape(batch)
        start_index = self.added % capacity

        def write_leaf(ring: Array, update: Array) -> Array:
            previous = lax.dynamic_slice_in_dim(ring, start_index, num_moves, axis=1)
            update = jnp.where(is_valid, update, previous)
            return lax.dynamic_update_slice_in_dim(ring, update, start_index, axis=1)

        rings = jax.tree.map(write_leaf, self.examples, batch)
        return self._replace(examples=rings, added=self.added + jnp.where(is_valid, num_moves, 0))

    def sample_batch(self, key: Array, batch_size: int) -> Example:
        """Samples valid examples uniformly, with replacement.

        Args:
            key: A PRNG key.
            batch_size: The number of examples.

        Returns:
            Examples of shape [batch_size, ...].
        """
        num_games, capacity = _get_leading_shape(self.examples)
        upper_bounds = jnp.stack([num_games, jnp.minimum(self.added, capacity)])[:, None]
        game_indices, slot_indices = jax.random.randint(key, (2, batch_size), 0, upper_bounds)
        return jax.tree.map(lambda ring: ring[game_indices, slot_indices], self.examples)


def _get_leading_shape(examples: Example) -> tuple[int, ...]:
    return examples.action.shape[:2]
