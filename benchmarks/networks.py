"""Networks with random weights, in plain JAX so that every side of a comparison shares them.

The weights are drawn with NumPy, which compiles nothing. No weight is zero, since a constant
output would make every tree of a batch alike.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jmcts.utils.pytrees import PyTree


class Layer(NamedTuple):
    """The weights of a dense or convolutional layer."""

    kernel: Array  # [..., input features, output features]
    bias: Array  # [output features]


Params = list[Layer]
# Maps the weights and observations [B, ...] to logits [B, A] and values [B].
ApplyFn = Callable[[Params, Array], tuple[Array, Array]]


def init_linear(observation_shape: tuple[int, ...], num_actions: int) -> Params:
    """Returns the weights for `apply_linear`."""
    return _init_layers([(math.prod(observation_shape), num_actions + 1)])


def apply_linear(params: Params, observations: Array) -> tuple[Array, Array]:
    """Applies one dense layer to observations [B, ...]. Returns logits [B, A] and values [B]."""
    return _split_heads(_apply_dense(params[0], _flatten(observations)))


def init_mlp(
    observation_shape: tuple[int, ...], num_actions: int, width: int = 128, num_blocks: int = 2
) -> Params:
    """Returns the weights for `apply_mlp`."""
    block_shapes = [(width, width)] * (2 * num_blocks)
    input_shape = (math.prod(observation_shape), width)
    return _init_layers([input_shape, *block_shapes, (width, num_actions + 1)])


def apply_mlp(params: Params, observations: Array) -> tuple[Array, Array]:
    """Applies a residual MLP to observations [B, ...]. Returns logits [B, A] and values [B]."""
    features = _apply_residual_stack(_apply_dense, params[:-1], _flatten(observations))
    return _split_heads(_apply_dense(params[-1], features))


def init_resnet(
    observation_shape: tuple[int, ...], num_actions: int, width: int = 128, num_blocks: int = 6
) -> Params:
    """Returns bfloat16 weights for `apply_resnet`, with `width` channels."""
    row_count, column_count, channel_count = observation_shape
    head_channel_count = 8
    shapes = [
        (3, 3, channel_count, width),
        *[(3, 3, width, width)] * (2 * num_blocks),
        (1, 1, width, head_channel_count),
        (row_count * column_count * head_channel_count, num_actions + 1),
    ]
    return _init_layers(shapes, jnp.bfloat16)


def apply_resnet(params: Params, observations: Array) -> tuple[Array, Array]:
    """Applies a ResNet to observations [B, H, W, C]. Returns logits [B, A] and values [B]."""
    features = _apply_residual_stack(_apply_convolution, params[:-2], observations)
    features = jax.nn.relu(_apply_convolution(params[-2], features))
    return _split_heads(_apply_dense(params[-1], _flatten(features)))


def perturb_params(key: Array, params: PyTree) -> PyTree:
    """Adds noise to the initial weights of a `jmcts.training` network, some of which are zero."""
    return jax.tree.map(lambda leaf: leaf + 0.03 * jax.random.normal(key, leaf.shape), params)


def _init_layers(kernel_shapes: list[tuple[int, ...]], dtype: DTypeLike = jnp.float32) -> Params:
    rng = np.random.default_rng(0)
    layers = []
    for shape in kernel_shapes:
        kernel = rng.standard_normal(shape) / math.sqrt(math.prod(shape[:-1]))
        bias = 0.01 * rng.standard_normal(shape[-1])
        layers.append(
            Layer(jax.device_put(kernel.astype(dtype)), jax.device_put(bias.astype(dtype)))
        )
    return layers


def _flatten(batch: Array) -> Array:
    return batch.reshape(len(batch), -1)


def _apply_dense(layer: Layer, inputs: Array) -> Array:
    return inputs.astype(layer.kernel.dtype) @ layer.kernel + layer.bias


def _apply_convolution(layer: Layer, inputs: Array) -> Array:
    outputs = lax.conv_general_dilated(
        inputs.astype(layer.kernel.dtype),
        layer.kernel,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return outputs + layer.bias


def _apply_residual_stack(
    apply_layer: Callable[[Layer, Array], Array], layers: Params, inputs: Array
) -> Array:
    features = jax.nn.relu(apply_layer(layers[0], inputs))
    for first, second in zip(layers[1::2], layers[2::2], strict=True):
        residual = apply_layer(second, jax.nn.relu(apply_layer(first, features)))
        features = jax.nn.relu(features + residual)
    return features


def _split_heads(outputs: Array) -> tuple[Array, Array]:
    outputs = outputs.astype(jnp.float32)
    return outputs[:, :-1], jnp.tanh(outputs[:, -1])
