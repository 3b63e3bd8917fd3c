"""The same small networks in each supported library, for observations with 3 `cells`.

The logits of a normalizing network are its first two normalized inputs, and its value is one
parameter. Its auxiliary outputs are the normalized inputs, and the mask of a dropout with rate 0.5.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

NUM_DROPOUT_UNITS = 200


def build_outputs(normalized, dropped, bias):
    value = jnp.broadcast_to(bias, normalized.shape[:-1])
    return normalized[..., :2], value, {"normalized": normalized, "kept": dropped > 0}


def create_ones(cells):
    return jnp.ones((*cells.shape[:-1], NUM_DROPOUT_UNITS))


class LinenNormalizer(nn.Module):
    @nn.compact
    def __call__(self, observations, train):
        cells = observations["cells"]
        normalized = nn.BatchNorm(not train, momentum=0)(cells)
        dropped = nn.Dropout(0.5, deterministic=not train)(create_ones(cells))
        return build_outputs(normalized, dropped, self.param("bias", nn.initializers.zeros, ()))


def import_nnx():
    try:
        from flax import nnx
    except (ImportError, AttributeError) as error:
        pytest.skip(f"flax.nnx does not import with this JAX: {error}")
    return nnx


def build_nnx_normalizer():
    nnx = import_nnx()

    class NNXNormalizer(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.Sequential(nnx.BatchNorm(3, momentum=0, rngs=rngs))
            self.dropout = nnx.Dropout(0.5, rngs=rngs)
            self.bias = nnx.Param(jnp.zeros(()))

        def __call__(self, observations):
            cells = observations["cells"]
            dropped = self.dropout(create_ones(cells))
            self.sow(nnx.Intermediate, "dropped", dropped)
            return build_outputs(self.layers(cells), dropped, self.bias[...])

    return NNXNormalizer(nnx.Rngs(0))


def build_equinox_normalizer_with_state():
    eqx = pytest.importorskip("equinox")
    return eqx.nn.make_with_state(build_equinox_normalizer)()


def build_equinox_normalizer():
    """Returns a module for one observation, as is usual in Equinox."""
    eqx = pytest.importorskip("equinox")

    class EquinoxNormalizer(eqx.Module):
        norm: eqx.nn.BatchNorm
        dropout: eqx.nn.Dropout
        bias: jax.Array

        def __call__(self, observation, state, *, key):
            normalized, state = self.norm(observation["cells"], state)
            dropped = self.dropout(create_ones(normalized), key=key)
            return build_outputs(normalized, dropped, self.bias), state

    norm = eqx.nn.BatchNorm(3, axis_name="rows", momentum=0, mode="ema")
    return EquinoxNormalizer(norm, eqx.nn.Dropout(0.5), jnp.zeros(()))


def build_nnx_linear(bias):
    nnx = import_nnx()

    class NNXLinear(nnx.Module):
        def __init__(self):
            self.bias = nnx.Param(jnp.asarray(bias))

        def __call__(self, observations):
            cells = observations["cells"]
            return cells[:, :2], 0 * cells[:, 0] + self.bias[...]

    return NNXLinear()


def build_equinox_linear(bias):
    """Returns a module for a batch."""
    eqx = pytest.importorskip("equinox")

    class EquinoxLinear(eqx.Module):
        bias: jax.Array

        def __call__(self, observations):
            cells = observations["cells"]
            return cells[:, :2], 0 * cells[:, 0] + self.bias

    return EquinoxLinear(jnp.asarray(bias))


NORMALIZING_NETWORKS = [
    LinenNormalizer,
    build_nnx_normalizer,
    build_equinox_normalizer,
    build_equinox_normalizer_with_state,
]
LINEAR_NETWORKS = [build_nnx_linear, build_equinox_linear]
