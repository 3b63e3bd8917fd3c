"""A search with a wall-clock limit, run as chunks of simulations that continue one tree."""

import time
from typing import Protocol

import jax
import numpy as np
from jax import Array

from jmcts.backend.compilation import jit_search
from jmcts.core.result import Result, Status
from jmcts.core.tree import Tree
from jmcts.utils.random import Stream

_FIRST_CHUNK_SIZE = 16
_MAX_CHUNK_GROWTH = 16
# Simulations slow down as the tree deepens, so a chunk targets only part of the remaining time.
_REMAINING_TIME_FRACTION = 0.7


class _ChunkSearch(Protocol):
    def __call__(self, *, key: Array, tree: Tree, budget: Array) -> Result: ...


def search_until(
    search: _ChunkSearch, key: Array, tree: Tree, budget: np.ndarray, seconds: float
) -> Result:
    """Continues a search until the time limit or the simulation budget is reached.

    The timer starts after compilation. The first chunk always runs, even if it exceeds the limit.

    Args:
        search: A jitted search, called as `search(key=..., tree=..., budget=...)`.
        key: A PRNG key, shape [] or [B].
        tree: The tree to continue, or a batch of trees.
        budget: The maximum number of simulations, shape [] or [B].
        seconds: The time limit.

    Returns:
        The last chunk's result, with the union of all chunks' status flags.
    """

    def run_chunk(tree: Tree, completed_count: int, chunk_size: int) -> Result:
        # The transfers are explicit, for `jax.transfer_guard`.
        chunk_budget = jax.device_put(
            np.clip(budget - completed_count, 0, chunk_size).astype(np.int32)
        )
        chunk_key = _fold_key(key, completed_count)
        return jax.block_until_ready(search(key=chunk_key, tree=tree, budget=chunk_budget))

    # Empty chunks trigger compilation. A smaller search's tree is padded, which compiles again.
    while (padded_tree := run_chunk(tree, 0, 0).tree).capacity != tree.capacity:
        tree = padded_tree
    del padded_tree  # frees its device memory

    deadline = time.perf_counter() + seconds
    completed_count = 0
    chunk_size = _FIRST_CHUNK_SIZE
    status = np.zeros((), np.int32)
    call_overhead = np.inf  # estimated by the fastest call; each call copies the tree
    while True:
        start_time = time.perf_counter()
        result = run_chunk(tree, completed_count, chunk_size)
        end_time = time.perf_counter()
        tree = result.tree
        completed_count += chunk_size
        status = status | jax.device_get(result.status)

        duration = end_time - start_time
        call_overhead = min(call_overhead, duration)
        target_duration = _REMAINING_TIME_FRACTION * (deadline - end_time - call_overhead)
        target_size = target_duration * chunk_size / duration
        remaining_count = budget.max() - completed_count
        chunk_size = int(min(target_size, _MAX_CHUNK_GROWTH * chunk_size, remaining_count))
        if chunk_size < 1 or np.all(status & (Status.NO_ACTION | Status.NOT_FINITE)):
            return result._replace(
                status=jax.device_put(
                    status, result.status.sharding if result.status.committed else None
                )
            )


@jit_search()
def _fold_key(key: Array, completed_count: int) -> Array:
    return Stream.of(key).fold(completed_count).key()
