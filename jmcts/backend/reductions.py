"""Reductions over one node's actions, in the forms that suit the backend in use.

XLA's CPU backend compiles a float maximum one element at a time, to propagate NaN. It vectorises
an integer maximum, so floats are compared through integers that have the same order.
"""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jmcts.backend.config import get_backend_name
from jmcts.utils.random import Stream

# A random choice packs an index and at least 15 random bits into one word.
MAX_ACTIONS = 2**16
_MIN_INT = np.int32(-(2**31))
# On a CPU, XLA splits a longer single reduction into windows, which are slow.
_MAX_SHORT_ROW = 32


def reduce_max(row: Array) -> Array:
    """Finds the maximum of a row.

    Args:
        row: Float32 or int32, shape [A].

    Returns:
        The maximum, shape [].
    """
    if row.size <= 8 or _is_lockstep():
        return lax.reduce_max(row, (0,))
    if row.dtype == np.int32:
        return _reduce_int_max(row)
    return lax.bitcast_convert_type(_flip_negatives(_reduce_int_max(_to_ordered(row))), np.float32)


def reduce_min(row: Array) -> Array:
    """Finds the minimum of a row.

    Args:
        row: Float32 or int32, shape [A].

    Returns:
        The minimum, shape [].
    """
    return -reduce_max(-row)


def reduce_sum(row: Array) -> Array:
    """Sums a row.

    Args:
        row: Shape [A].

    Returns:
        The sum in the row's dtype, shape [].
    """
    (size,) = row.shape
    if size <= _MAX_SHORT_ROW or _is_lockstep():
        return lax.reduce_sum(row, (0,))
    # The compiler may not reorder a float sum into vectors, so the vectors are explicit.
    width = 16 * -(-size // (16 * 12))
    blocks = [row[start : start + width] for start in range(0, size - width + 1, width)]
    block_sum = reduce_sum(functools.reduce(lax.add, blocks))
    return block_sum + reduce_sum(row[len(blocks) * width :]) if size % width else block_sum


def sample_index(mask: Array, rng: Stream | None, draw: ArrayLike = 0) -> Array:
    """Chooses uniformly among the indices at which a mask is True.

    Args:
        mask: Shape [A].
        rng: The random numbers, or None to choose the first index.
        draw: Each value gives an independent choice from the same `rng`.

    Returns:
        The index, or a negative number if there is none, shape [].
    """
    if mask.size <= _MAX_SHORT_ROW and rng is not None:
        return _sample_by_rank(mask, rng.bits((), draw))
    priorities = _compute_priorities(mask, rng, draw)
    return _decode_priority_index(_reduce_int_max(priorities), mask.size)


def masked_argmax(scores: Array, mask: Array, rng: Stream | None, draw: ArrayLike = 0) -> Array:
    """Finds the highest score among the indices at which a mask is True.

    Args:
        scores: Shape [A]. The result is in the mask whatever they are, NaN included.
        mask: Shape [A].
        rng: Breaks ties as in `sample_index`.
        draw: See `sample_index`.

    Returns:
        The index, or a negative number if the mask is empty, shape [].
    """
    order = jnp.where(mask, _to_ordered(scores.astype(np.float32)), _MIN_INT)
    if not _is_lockstep():
        return sample_index(mask & (order >= _reduce_int_max(order)), rng, draw)
    if mask.size > _MAX_SHORT_ROW:
        # One reduction, and so one kernel, finds the same priority.
        operands = order, _compute_priorities(mask, rng, draw)
        _, priority = lax.reduce(operands, (_MIN_INT, np.int32(-1)), _get_larger_pair, (0,))
        return _decode_priority_index(priority, mask.size)
    # Without the barrier, each kernel that uses the index would compute the scores again.
    return lax.optimization_barrier(sample_index(mask & (order >= order.max()), rng, draw))


def masked_softmax(logits: Array, mask: Array) -> tuple[Array, Array]:
    """Computes a softmax over the indices at which a mask is True.

    Args:
        logits: Shape [A].
        mask: Shape [A].

    Returns:
        The probabilities [A], and the highest logit in the mask []. The probabilities are uniform
        if all those logits are -inf, and all NaN if any is NaN or +inf.
    """
    min_float = np.finfo(np.float32).min
    logits = jnp.where(mask, jnp.maximum(logits, min_float), -np.inf)
    top_logit = reduce_max(logits)
    weights = jnp.exp(logits - jnp.maximum(top_logit, min_float))
    return weights * (1 / jnp.maximum(reduce_sum(weights), 1)), top_logit


def take_entry(row: Array, index: Array) -> Array:
    """Indexes a short row, with no gather under `jax.vmap`.

    Args:
        row: Shape [P].
        index: An index in bounds, shape [].

    Returns:
        `row[index]`.
    """
    value = row[0]
    for position in range(1, row.size):
        value = lax.select(index == position, row[position], value)
    return value


def _is_lockstep() -> bool:
    return get_backend_name() == "lockstep"


def _flip_negatives(bits: Array) -> Array:
    """Maps a float's bits to an integer of the same order, and back. Both zeros become 0."""
    return jnp.where(bits < 0, _MIN_INT - bits, bits)


def _to_ordered(row: Array) -> Array:
    return _flip_negatives(lax.bitcast_convert_type(row, np.int32))


def _reduce_int_max(row: Array) -> Array:
    (size,) = row.shape
    if size <= _MAX_SHORT_ROW or _is_lockstep():
        return lax.reduce_max(row, (0,))
    # XLA does not split a reduction that has two operands.
    half = (size + 1) // 2
    maxima = lax.reduce((row[:half], row[-half:]), (_MIN_INT, _MIN_INT), _get_pairwise_maxima, (0,))
    return lax.max(*maxima)


# The reducers are not lambdas, because two traces are equal only if their reducers are.
def _get_pairwise_maxima(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    return lax.max(a[0], b[0]), lax.max(a[1], b[1])


def _get_larger_pair(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    is_first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))
    return lax.select(is_first, a[0], b[0]), lax.select(is_first, a[1], b[1])


def _get_index_mask(size: int) -> np.int32:
    return np.int32(2 ** (size - 1).bit_length() - 1)


def _compute_priorities(mask: Array, rng: Stream | None, draw: ArrayLike) -> Array:
    """Returns random bits above each inverted index, or -1 outside the mask. The largest wins."""
    index_mask = _get_index_mask(mask.size)
    priorities = index_mask - lax.iota(np.int32, mask.size)
    if rng is not None:
        priorities |= (rng.bits(mask.shape, draw) >> 1).astype(np.int32) & ~index_mask
    return jnp.where(mask, priorities, np.int32(-1))


def _decode_priority_index(priority: Array, size: int) -> Array:
    return (~priority & _get_index_mask(size)) | (priority >> 31)


def _sample_by_rank(mask: Array, random_word: Array) -> Array:
    """Short rows compile to scalar code, where one random word beats one for each index."""
    flags = jnp.unstack(mask.astype(np.uint32))
    *prefix_counts, count = itertools.accumulate(flags, lax.add)
    rank = ((random_word >> 8) * count) >> 24
    is_passed = (lax.convert_element_type(lax.le(c, rank), np.int32) for c in prefix_counts)
    return lax.select(count == 0, np.int32(-1), functools.reduce(lax.add, is_passed, jnp.int32(0)))
