"""A network's behaviour: its outputs for synthetic weights and observations.

Trained weights would hide differences: a layer that starts at 0 has little effect in a short run.
"""

import math
import re
import zlib
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from jmcts.training.adapters.network import NetworkAdapter, Weights
from jmcts.training.identity.summaries import fold_columns, generate_noise
from jmcts.utils.pytrees import PyTree

_BATCH_SIZE = 4
_MAX_COLUMNS = 4
# Relative to the largest output.
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.1


class NetworkProbe(TypedDict):
    """A network's outputs, as in `run.json`.

    Attributes:
        outputs: A summary of each head for the whole batch. A non-finite value is stored as 0.
        tolerance: The relative error that the network's precision allows.
    """

    outputs: dict[str, list[float]]
    tolerance: float


def trace_weights(model: NetworkAdapter, observation: PyTree) -> Weights:
    """Finds the shapes and dtypes of a network's weights.

    Args:
        model: The network.
        observation: The shapes and dtypes of one observation.

    Returns:
        The weights, with a `jax.ShapeDtypeStruct` for each array.
    """
    observations = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype), observation
    )
    return jax.eval_shape(lambda batch: model.init_weights(jax.random.key(0), batch), observations)


def record_network_probe(model: NetworkAdapter, observation: PyTree) -> NetworkProbe:
    """Applies a network, in inference mode, to inputs that depend only on its shapes.

    Args:
        model: The network.
        observation: The shapes and dtypes of one observation.

    Returns:
        Its outputs.
    """
    variables = jax.tree.map_with_path(_create_variable, trace_weights(model, observation).params)
    leaves, structure = jax.tree.flatten(observation)
    observations = jax.tree.unflatten(
        structure, map(_create_observations, leaves, range(len(leaves)))
    )

    def apply_network(variables: PyTree, observations: PyTree) -> dict[str, jax.Array]:
        outputs = model.apply_inference(Weights(variables, jnp.float32(1)), observations)
        if outputs.logits is None:
            return {"values": outputs.raw_values}
        return {"logits": outputs.logits, "values": outputs.raw_values}

    with jax.default_matmul_precision("highest"), jax.transfer_guard("allow"):
        traced = jax.jit(apply_network).trace(variables, observations)
        heads = jax.device_get(traced.lower().compile()(variables, observations))
    is_half_precision = re.search(r"\bb?f16\[", str(traced.jaxpr)) is not None
    return NetworkProbe(
        outputs={name: _summarize_head(head) for name, head in heads.items()},
        tolerance=_HALF_PRECISION_TOLERANCE if is_half_precision else _TOLERANCE,
    )


def compare_network_probes(stored: NetworkProbe, current: NetworkProbe) -> list[str]:
    """Compares two results of `record_network_probe`.

    Args:
        stored: The result for the run's network.
        current: The result for the network at hand.

    Returns:
        One message if the outputs differ, and otherwise none.
    """
    tolerance = max(stored["tolerance"], current["tolerance"])

    def is_different(name: str) -> bool:
        expected = np.array(stored["outputs"].get(name, []))
        actual = np.array(current["outputs"].get(name, []))
        if expected.shape != actual.shape:
            return True
        return bool(np.abs(actual - expected).max() > tolerance * np.abs(expected).max() + 1e-6)

    names = sorted(filter(is_different, stored["outputs"].keys() | current["outputs"].keys()))
    if not names:
        return []
    return [
        f"the same weights and observations give other {' and '.join(names)}, as with another "
        "activation"
    ]


def _create_variable(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
    if not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return np.full(leaf.shape, leaf.dtype != bool, leaf.dtype)  # a counter or a flag
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    noise = generate_noise(leaf.size, zlib.crc32(name.encode())).reshape(leaf.shape)
    if not name.startswith("params/"):
        values = 0.5 + noise  # It may be a variance.
    elif leaf.ndim < 2:
        values = 1.5 * noise - 0.5
    else:
        # The output axis is the first or the last, depending on the library.
        fan_in = leaf.size / max(leaf.shape[0], leaf.shape[-1], 1)
        values = (2 * noise - 1) * math.sqrt(3 / max(fan_in, 1))
    return np.asarray(values, leaf.dtype)


def _create_observations(leaf: jax.ShapeDtypeStruct, seed: int) -> np.ndarray:
    noise = generate_noise(_BATCH_SIZE * math.prod(leaf.shape), seed)
    values = noise if jnp.issubdtype(leaf.dtype, jnp.inexact) else noise.round()
    return values.reshape(_BATCH_SIZE, *leaf.shape).astype(leaf.dtype)


def _summarize_head(head: np.ndarray) -> list[float]:
    finite_head = np.where(np.isfinite(head), head, 0).reshape(_BATCH_SIZE, -1)
    # A logit such as -1e9 masks an action, and would dominate the tolerance.
    return fold_columns(np.arcsinh(finite_head), _MAX_COLUMNS).ravel().tolist()
