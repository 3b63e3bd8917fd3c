"""The messages along a chunk of a path, without a loop."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmcts.backend.base import Link, Message, Recurrence
from jmcts.backend.scalarization import scalarize
from jmcts.utils.pytrees import PyTree, select_pytree

# The levels in one kernel of an unrolled recurrence. XLA's time to fuse them is quadratic.
_BLOCK_SIZE = 11


def compute_messages(recurrence: Recurrence[Link, Message], links: Link, first: Message) -> Message:
    """Evaluates a recurrence at K levels.

    Links and messages are split, as by `split_arrays`.

    Args:
        recurrence: The recurrence.
        links: Each level's link, with an axis of K in front.
        first: What the first level receives.

    Returns:
        What each level receives and what the last sends, with an axis of K + 1 in front.
    """
    if not jax.tree.leaves(first):
        return first
    if recurrence.compose is None:
        return _unroll_recurrence(recurrence, links, first)

    def shift(links: Link, distance: int, *, trim: int) -> Link:
        def pad(fill_value: PyTree, array: Array) -> Array:
            padding = [(distance, -trim, 0)] + [(0, 0, 0)] * (array.ndim - 1)
            return lax.pad(array, jnp.asarray(fill_value, array.dtype), padding)

        def pad_field(fill_value: PyTree, field: PyTree) -> PyTree:
            return jax.tree.map(functools.partial(pad, fill_value), field)

        return jax.tree.map(pad_field, recurrence.identity, links)

    # A parallel scan: each pass doubles the number of links that each prefix includes.
    compose = jax.jit(jax.vmap(scalarize(recurrence.compose)))
    level_count = len(jax.tree.leaves(links)[0])
    prefixes = shift(links, 1, trim=0)
    distance = 1
    while distance < level_count:
        prefixes = compose(shift(prefixes, distance, trim=distance), prefixes)
        distance *= 2
    propagate = jax.vmap(scalarize(recurrence.propagate), (0, None))
    return lax.optimization_barrier(propagate(prefixes, first))


def _unroll_recurrence(
    recurrence: Recurrence[Link, Message], links: Link, first: Message
) -> Message:
    """Each result repeats the steps of its block, and masks those past its own.

    That is elementwise, so XLA makes it one kernel, and compiles it several times faster than
    one chain whose intermediate values are stacked.
    """

    def masked_step(message: Message, link: Link, is_taken: Array) -> Message:
        return select_pytree(is_taken, recurrence.propagate(link, message), message)

    step = scalarize(masked_step)

    @jax.jit
    def run_block(start: PyTree, links: PyTree) -> PyTree:
        def compute_message(last_level: Array) -> PyTree:
            def take_step(message: PyTree, level: PyTree) -> tuple[PyTree, None]:
                index, link = level
                return step(message, link, index <= last_level), None

            return lax.scan(take_step, start, (levels, links), unroll=True)[0]

        levels = jnp.arange(len(jax.tree.leaves(links)[0]), dtype=np.int32)
        return lax.optimization_barrier(jax.vmap(compute_message)(levels))

    blocks = [jax.tree.map(lambda x: x[None], lax.optimization_barrier(first))]
    for start in range(0, len(jax.tree.leaves(links)[0]), _BLOCK_SIZE):
        block_links = jax.tree.map(operator.itemgetter(slice(start, start + _BLOCK_SIZE)), links)
        blocks.append(run_block(jax.tree.map(lambda x: x[-1], blocks[-1]), block_links))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *blocks)
