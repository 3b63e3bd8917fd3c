"""Many small arrays as one vector of 32-bit words, so that one kernel can produce them all."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jmcts.utils.pytrees import PyTree

# A larger array is worth a kernel of its own, in which a narrow dtype is not widened to a word.
_MAX_PACKED_ELEMENTS = 128


def is_packable(shape: tuple[int, ...], dtype: DTypeLike) -> bool:
    """Tests whether an array of a user's state should be packed.

    Args:
        shape: Its shape.
        dtype: Its dtype.

    Returns:
        Whether it is small but not empty, and `encode_words` supports it.
    """
    if jnp.issubdtype(dtype, jax.dtypes.extended) or jnp.issubdtype(dtype, jnp.complexfloating):
        return False
    return np.dtype(dtype).itemsize <= 4 and 0 < math.prod(shape) <= _MAX_PACKED_ELEMENTS


def encode_words(array: Array) -> Array:
    """Represents each element of an array by one word, without loss.

    Args:
        array: Bools, or integers or floats of at most 32 bits.

    Returns:
        An int32 array of the same shape.
    """
    if jnp.issubdtype(array.dtype, jnp.floating):
        return lax.bitcast_convert_type(array.astype(np.float32), np.int32)
    return array.astype(np.int32)


def decode_words(words: Array, dtype: DTypeLike) -> Array:
    """Inverts `encode_words`.

    Args:
        words: An int32 array.
        dtype: The original dtype.

    Returns:
        The original array.
    """
    if jnp.issubdtype(dtype, jnp.floating):
        return lax.bitcast_convert_type(words, np.float32).astype(dtype)
    return words.astype(dtype)


def pack_words(values: PyTree) -> Array:
    """Encodes and concatenates all leaves of a pytree.

    Args:
        values: Arrays that `encode_words` supports.

    Returns:
        The words, shape [W].
    """
    return jnp.concatenate([encode_words(leaf).ravel() for leaf in jax.tree.leaves(values)])


def unpack_words(words: Array, example: PyTree) -> PyTree:
    """Inverts `pack_words`.

    Args:
        words: Packed values, shape [..., W].
        example: A pytree with the shapes and dtypes that were packed.

    Returns:
        A pytree like `example`, with the leading axes of `words` in front.
    """
    leaves, structure = jax.tree.flatten(example)
    unpacked = []
    start = 0
    for leaf in leaves:
        end = start + math.prod(leaf.shape)
        field = words[..., start:end].reshape(*words.shape[:-1], *leaf.shape)
        unpacked.append(decode_words(field, leaf.dtype))
        start = end
    return jax.tree.unflatten(structure, unpacked)


def materialize(values: PyTree) -> PyTree:
    """Computes some values in one kernel, which XLA does not repeat inside their users.

    An array that cannot be packed gets a kernel of its own, which precedes that one.

    Args:
        values: A pytree of arrays.

    Returns:
        The same values.
    """
    leaves, structure = jax.tree.flatten(values)
    packed = [leaf for leaf in leaves if is_packable(leaf.shape, leaf.dtype)]
    others = [leaf for leaf in leaves if not is_packable(leaf.shape, leaf.dtype)]
    others = lax.optimization_barrier(others)
    probes = [_get_first_element(leaf) != 0 for leaf in others if leaf.size]
    words = lax.optimization_barrier(pack_words([packed, probes]))
    remaining = {True: iter(unpack_words(words, packed)), False: iter(others)}
    results = [next(remaining[is_packable(leaf.shape, leaf.dtype)]) for leaf in leaves]
    return jax.tree.unflatten(structure, results)


def _get_first_element(array: Array) -> Array:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return array[(0,) * array.ndim]
