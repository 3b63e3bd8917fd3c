"""The options, layers and output heads that the built-in networks share."""

from collections.abc import Callable
from typing import TypeAlias

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

# `(logits, value)` from policy and value heads, `q` from a Q head, or `value` alone.
NetworkOutput: TypeAlias = tuple[Array, Array] | Array


class BuiltInNetwork(nn.Module):
    """The base class of the built-in networks. `MLP` describes its attributes."""

    num_actions: int
    num_values: int = 1
    width: int = 128
    num_blocks: int = 2
    q_head: bool = False
    line_length: int = 0
    dtype: DTypeLike = jnp.float32
    value_only: bool = False

    def _normalize(self, features: Array) -> Array:
        """Divides by the root mean square over the last axis, with no state and no parameters."""
        return nn.RMSNorm(epsilon=1e-5, dtype=self.dtype, use_scale=False)(features)

    def _apply_plain_blocks(self, create_layer: Callable[..., nn.Module], features: Array) -> Array:
        features = nn.relu(features)
        for _ in range(self.num_blocks):
            # Each block starts as the identity, which keeps a deep stack trainable with no
            # normalization. Flax numbers layers in creation order and checkpoints store those
            # names, so the output layer must be created first.
            output_layer = create_layer(kernel_init=nn.initializers.zeros)
            hidden_layer = create_layer()
            features = nn.relu(features + output_layer(nn.relu(hidden_layer(features))))
        return features

    def _apply_heads(self, features: Array) -> NetworkOutput:
        if self.q_head and self.value_only:
            raise ValueError("q_head and value_only exclude each other, got True for both")
        if self.q_head:
            output_size = self.num_actions * self.num_values
        elif self.value_only:
            output_size = self.num_values
        else:
            output_size = self.num_actions + self.num_values
        layer = nn.Dense(
            output_size, dtype=self.dtype, kernel_init=nn.initializers.zeros, name="heads"
        )
        outputs = layer(features).astype(jnp.float32)
        value_shape = (self.num_values,) if self.num_values > 1 else ()
        if self.q_head:
            return outputs.reshape(-1, self.num_actions, *value_shape)
        if self.value_only:
            return outputs.reshape(-1, *value_shape)
        logits = outputs[:, : self.num_actions]
        value = outputs[:, self.num_actions :].reshape(-1, *value_shape)
        return logits, value
