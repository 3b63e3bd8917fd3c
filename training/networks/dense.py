"""Networks of dense layers, for observations of any shape or structure."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jmcts.training.networks.base import BuiltInNetwork, NetworkOutput
from jmcts.training.networks.lines import compute_open_line_features
from jmcts.utils.pytrees import PyTree


class MLP(BuiltInNetwork):
    """A residual multilayer perceptron, for observations of any shape or structure.

    Attributes:
        num_actions: The number of actions, A.
        num_values: The number of values, V: one per player, or 1 for a two-player zero-sum game.
            If it is 1, the outputs have no V axis.
        width: Units in each layer.
        num_blocks: Residual blocks, of two layers each.
        q_head: Whether to output Q values instead of logits and a value.
        line_length: If not 0, adds input features for open lines of this many stones. The
            observation must then be a board of shape [height, width, 2].
        dtype: The dtype of the computation. Parameters and outputs are float32.
        value_only: Whether to output a value with no logits.
    """

    @nn.compact
    def __call__(self, observations: PyTree) -> NetworkOutput:
        """Applies the network.

        Args:
            observations: A pytree of arrays, each of shape [B, ...].

        Returns:
            `(logits [B, A], value [B, V])`; `q [B, A, V]` with `q_head`; or the value alone.

        Raises:
            ValueError: If `line_length` does not suit the observations.
        """
        create_layer = functools.partial(nn.Dense, self.width, dtype=self.dtype)
        features = _embed_observations(create_layer, observations, self.line_length)
        return self._apply_heads(self._apply_plain_blocks(create_layer, features))


class GatedMLP(BuiltInNetwork):
    """A residual multilayer perceptron with normalization and gated linear units.

    A gate multiplies two features, so conjunctions such as board patterns take fewer units than in
    `MLP`. The attributes are those of `MLP`, with three layers in each block.
    """

    @nn.compact
    def __call__(self, observations: PyTree) -> NetworkOutput:
        """See `MLP.__call__`."""
        create_layer = functools.partial(nn.Dense, self.width, dtype=self.dtype)
        features = _embed_observations(create_layer, observations, self.line_length)
        for _ in range(self.num_blocks):
            inputs = self._normalize(features)
            hidden = nn.relu(create_layer()(inputs)) * create_layer()(inputs)
            features += create_layer(kernel_init=nn.initializers.zeros)(hidden)
        return self._apply_heads(self._normalize(features))


def _embed_observations(
    create_layer: Callable[[], nn.Module], observations: PyTree, line_length: int
) -> Array:
    """Applies the input layer to all leaves and to the line features, giving shape [B, width]."""
    inputs = [leaf.astype(jnp.float32) for leaf in jax.tree.leaves(observations)]
    if line_length:
        inputs.append(compute_open_line_features(inputs[0], line_length))
    # The sum of one layer per input equals one layer on their concatenation, with no copy.
    return jnp.asarray(sum(create_layer()(array.reshape(len(array), -1)) for array in inputs))
