"""Convolutional networks, for observations that are boards or images."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jmcts.training.networks.base import BuiltInNetwork, NetworkOutput
from jmcts.training.networks.lines import compute_open_line_features

_HEAD_CHANNELS = 4  # of each cell, in the input of `PooledResNet`'s heads


class ResNet(BuiltInNetwork):
    """A convolutional residual network, for observations of shape [height, width, channels].

    An observation with two axes is read as one channel, and one with fewer as channels alone.
    The attributes are those of `MLP`, with `width` as the number of channels in each layer.
    """

    @nn.compact
    def __call__(self, observations: Array) -> NetworkOutput:
        """Applies the network.

        Args:
            observations: Shape [B, height, width, channels].

        Returns:
            `(logits [B, A], value [B, V])`; `q [B, A, V]` with `q_head`; or the value alone.

        Raises:
            ValueError: If `observations` is not one array, or `line_length` does not suit it.
        """
        create_layer = functools.partial(nn.Conv, self.width, (3, 3), dtype=self.dtype)
        features = create_layer()(_convert_to_planes(self, observations))
        features = self._apply_plain_blocks(create_layer, features)
        features = nn.relu(nn.Conv(8, (1, 1), dtype=self.dtype)(features))
        features = features.reshape(len(features), -1)
        features = nn.relu(nn.Dense(4 * self.width, dtype=self.dtype)(features))
        return self._apply_heads(features)


class PooledResNet(BuiltInNetwork):
    """A convolutional residual network with normalization and global pooling.

    Every second block adds biases that are computed from the whole board, as in KataGo. If there
    is an action for each cell, and at most one more, each cell also contributes to its own logit.
    The observations and the attributes are those of `ResNet`.
    """

    @nn.compact
    def __call__(self, observations: Array) -> NetworkOutput:
        """See `ResNet.__call__`."""
        create_convolution = functools.partial(_Convolution, self.width, self.dtype)
        create_dense = functools.partial(nn.Dense, dtype=self.dtype)
        zeros = nn.initializers.zeros
        features = create_convolution()(_convert_to_planes(self, observations))
        batch_size, height, width, _ = features.shape
        cell_biases = self.param("cell_biases", zeros, features.shape[1:])
        features += cell_biases.astype(self.dtype)[None]

        for block_index in range(self.num_blocks):
            hidden = nn.relu(create_convolution()(self._normalize(features)))
            if block_index % 2 == 1:
                pooled = jnp.concatenate([hidden.mean((1, 2)), hidden.max((1, 2))], axis=-1)
                hidden += create_dense(self.width, kernel_init=zeros)(pooled)[:, None, None]
            features += create_convolution(kernel_init=zeros)(hidden)

        cells = self._normalize(features).reshape(batch_size, height * width, self.width)
        summary = nn.relu(create_dense(_HEAD_CHANNELS)(cells)).reshape(batch_size, -1)
        summary = jnp.concatenate([summary, nn.relu(cells).mean(1)], axis=-1)
        output = self._apply_heads(nn.relu(create_dense(2 * self.width)(summary)))
        other_action_count = self.num_actions - height * width
        if not isinstance(output, tuple) or other_action_count not in (0, 1):
            return output
        logits, value = output
        cell_logits = create_dense(1, kernel_init=zeros)(cells)[..., 0].astype(jnp.float32)
        return logits + jnp.pad(cell_logits, ((0, 0), (0, other_action_count))), value


class _Convolution(nn.Module):
    """A 3 by 3 convolution whose kernel is stored as a matrix, as Muon skips other shapes."""

    channel_count: int
    dtype: DTypeLike
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (9 * inputs.shape[-1], self.channel_count))
        bias = self.param("bias", nn.initializers.zeros, (self.channel_count,))
        outputs = lax.conv_general_dilated(
            inputs.astype(self.dtype),
            kernel.reshape(3, 3, -1, self.channel_count).astype(self.dtype),
            window_strides=(1, 1),
            padding="SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        return outputs + bias.astype(self.dtype)[None, None, None]


def _convert_to_planes(network: BuiltInNetwork, observations: Array) -> Array:
    """Returns the input with its line features, shape [B, height, width, channels]."""
    if not hasattr(observations, "shape"):
        raise ValueError(
            f"{type(network).__name__} requires an observation that is one array, got a "
            f"{type(observations).__name__}; use MLP instead"
        )
    inputs = observations.astype(jnp.float32)
    grid_shape = inputs.shape[1:3] if inputs.ndim > 2 else (1, 1)
    if network.line_length:
        line_features = compute_open_line_features(inputs, network.line_length)
        inputs = jnp.concatenate([inputs, line_features], axis=-1)
    return inputs.reshape(len(inputs), *grid_shape, -1)
