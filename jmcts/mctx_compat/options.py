"""The options of mctx's policies, which may be traced and broadcast against the logits."""

import dataclasses
import math
import numbers
from typing import NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jmcts.backend.tracing import TracedFunction, trace_function
from jmcts.mctx_compat.types import LoopFn, Tree
from jmcts.utils.validation import (
    MAX_SIMULATIONS,
    validate_array,
    validate_float,
    validate_int,
    validate_key,
)


def validate_option(name: str, value: ArrayLike, shape: tuple[int, ...], **bounds: float) -> float:
    """Checks a float option.

    Args:
        name: The parameter's name, for the error message.
        value: A number or an array.
        shape: What it must broadcast to: [A], or [B, A] if it may differ between the searches.
        **bounds: Passed to `validate_float`.

    Returns:
        A float32 array, which a rule accepts wherever it takes a float. Its shape is [] or [A] if
        the searches share it, and otherwise [B, 1] or [B, A].

    Raises:
        TypeError, ValueError: If `value` is not a number, is out of bounds or does not broadcast.
    """
    if isinstance(value, bool | np.generic):
        value = np.asarray(value)
    array = jnp.asarray(validate_float(name, value, **bounds), jnp.float32)
    sizes = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(size not in (1, expected) for size, expected in sizes):
        raise ValueError(f"{name} has shape {array.shape}, expected one that broadcasts to {shape}")
    while array.ndim and len(array) == 1:
        array = array[0]
    return cast(float, array)


def validate_one_key(key: Array) -> Array:
    """Checks a policy's `rng_key`.

    Args:
        key: A typed or a raw key.

    Returns:
        The typed key.

    Raises:
        TypeError, ValueError: If `key` is not exactly one key.
    """
    key = validate_key("rng_key", key)
    if key.shape:
        raise ValueError(f"rng_key has shape {key.shape}, expected one key")
    return key


def validate_max_depth(max_depth: ArrayLike | None) -> tuple[int | None, Array | None]:
    """Checks a policy's `max_depth`.

    Args:
        max_depth: None, or any real number of shape [], which may be traced.

    Returns:
        `SearchSpec.max_depth` and `SearchSpec.traced_max_depth`.

    Raises:
        TypeError, ValueError: If `max_depth` is not a positive number.
    """
    if max_depth is None:
        return None, None
    if isinstance(max_depth, jax.core.Tracer):
        depth = jnp.ceil(validate_array("max_depth", max_depth, (), jnp.float32))
        return None, jnp.clip(depth, 1, MAX_SIMULATIONS).astype(jnp.int32)
    value = max_depth.tolist() if isinstance(max_depth, np.ndarray | Array) else max_depth
    if isinstance(value, numbers.Real) and float(value) > 0:
        value = math.ceil(min(float(value), MAX_SIMULATIONS))
    return validate_int("max_depth", value), None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _SimulationCounter:
    """Stands for the tree in the carry of a `loop_fn`."""

    count: Array

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and (name in Tree.__annotations__ or hasattr(Tree, name)):
            raise NotImplementedError(f"loop_fn reads tree.{name}; it can only pass the tree on")
        raise AttributeError(name)


def trace_loop(loop_fn: LoopFn, num_simulations: int) -> TracedFunction | None:
    """Traces a policy's `loop_fn`, to find how often it calls the loop's body.

    The search has its own loop, which the backend compiles. It then runs that many simulations.

    Args:
        loop_fn: Has the signature of `jax.lax.fori_loop`, and may close over tracers.
        num_simulations: The upper bound that it is given.

    Returns:
        A function that computes the count, shape [], or None for `jax.lax.fori_loop`.

    Raises:
        NotImplementedError: If `loop_fn` reads the tree.
    """
    if loop_fn is jax.lax.fori_loop:
        return None

    def count_call(
        _: Array, carry: tuple[Array, _SimulationCounter]
    ) -> tuple[Array, _SimulationCounter]:
        key, counter = carry
        return key, _SimulationCounter(counter.count + 1)

    def count_simulations() -> Array:
        carry = jax.random.key(0), _SimulationCounter(jnp.int32(0))
        _, counter = loop_fn(0, num_simulations, count_call, carry)
        return jnp.minimum(counter.count, num_simulations)

    return trace_function(count_simulations)
