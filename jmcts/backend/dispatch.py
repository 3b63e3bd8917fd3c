"""Chooses and configures the backend for a search. The choice changes no result."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import lax
from jax.sharding import AbstractMesh

from jmcts.backend.base import Backend
from jmcts.backend.batch_axes import BatchAxis
from jmcts.backend.cpu import CpuBackend
from jmcts.backend.fusion import STITCHES_KERNELS, fits_kernel
from jmcts.backend.lockstep import LockstepBackend
from jmcts.backend.primitive import Target, call_batched
from jmcts.backend.sequential import map_sequentially
from jmcts.backend.tracing import HashableJaxpr, iterate_equations
from jmcts.utils.pytrees import PyTree

# A model that computes more array elements than this is faster when vectorised over the batch.
_MAX_KERNEL_ELEMENTS = 2**17
# XLA fills a larger table with several threads, which it cannot do inside a kernel.
_MAX_SMALL_TABLE_ELEMENTS = 2**15
_MAX_VECTORIZED_BRANCHES = 12

# An accelerator's fixed costs, as the number of edges whose memory traffic takes as long: the
# kernel launches of one chunk, and one test of a loop's condition.
_CHUNK_COST_EDGES = 1_500_000
_LOOP_TEST_COST_EDGES = 600_000
# The longest path of 32 simulations. Compile time grows with the chunk size.
_MAX_CHUNK_SIZE = 33
_MIN_CHUNK_SIZE = 4
# On a CPU, padding levels cost as much as real ones, and a loop iteration costs little.
_CPU_CHUNK_SIZE = 4

Search = Callable[[Backend, PyTree, PyTree], PyTree]


class Workload(NamedTuple):
    """What the choice of a backend depends on, apart from the platform and the batch axes.

    Attributes:
        tree_code: The functions that run inside the tree phases.
        expand_code: The function that expands a leaf.
        evaluate_code: The function that evaluates a leaf.
        inner_axes: How many of the innermost batch axes `expand_code` handles itself.
        capacity: The number of nodes in each tree.
        num_actions: The number of edges of each node.
        state_size: The number of elements in the largest array of one state.
        max_depth: A bound on the depth of a leaf.
        expected_depth: A depth that leaves seldom exceed.
    """

    tree_code: tuple[HashableJaxpr, ...]
    expand_code: HashableJaxpr
    evaluate_code: HashableJaxpr
    inner_axes: int
    capacity: int
    num_actions: int
    state_size: int
    max_depth: int
    expected_depth: int


def execute(
    search: Search,
    workload: Workload,
    spec: PyTree,
    inputs: PyTree,
    *,
    batch_size: int | None,
    finalize: Callable[[PyTree], PyTree],
    batched_spec_mask: tuple[bool, ...] | None = None,
) -> PyTree:
    """Runs a search on the backend that suits the platform and the enclosing `jax.vmap` calls.

    Args:
        search: `search(backend, spec, inputs)`, which must not close over a tracer.
        workload: The sizes and the code of the search.
        spec: What the searches of a batch share.
        inputs: What differs between them.
        batch_size: The length of the first axis of `inputs`, or None for a single search.
        finalize: Maps the outputs of the whole batch to the result. The memory check includes it.
        batched_spec_mask: For each leaf of `spec`, whether it has the first axis of `inputs` too.

    Returns:
        The result of `finalize`.

    Raises:
        MemoryError: If the search cannot fit in the device's memory.
    """

    def run(axes: tuple[BatchAxis, ...], target: Target, spec: PyTree, inputs: PyTree) -> PyTree:
        return finalize(_bind_backend(search, workload, axes, target)(spec, inputs))

    varies = batched_spec_mask or (False,) * len(jax.tree.leaves(spec))
    axes = () if batch_size is None else (BatchAxis(batch_size, varies),)
    return call_batched(run, spec, inputs, axes=axes, whole_axis_count=workload.inner_axes)


def _bind_backend(
    search: Search, workload: Workload, axes: tuple[BatchAxis, ...], target: Target
) -> Callable[[PyTree, PyTree], PyTree]:
    run_in_lockstep = _bind_lockstep_backend(search, workload, axes, target)
    # A collective needs the values of all trees at once.
    if target.backend_name == "lockstep" or any(axis.name is not None for axis in axes):
        return run_in_lockstep

    can_fuse = target.backend_name != "cpu-unfused"
    fuse_phases = can_fuse and fits_kernel(workload.tree_code)
    if target.partitioned_devices is not None:
        # The compiler can partition vectorised operations, but not a loop over the trees.
        mesh = target.partitioned_devices.mesh
        if mesh is None or not fuse_phases or not _has_only_sharded_axis(axes, mesh):
            return run_in_lockstep
        return functools.partial(
            search, CpuBackend(axes, fuse_phases=True, vectorizes_leaves=True, mesh=mesh)
        )

    all_code = (*workload.tree_code, workload.expand_code, workload.evaluate_code)
    if fits_kernel(all_code, max_elements=_MAX_KERNEL_ELEMENTS):
        return _run_trees_one_by_one(search, workload, axes, can_fuse)

    if _has_divergent_rollouts(workload):
        backend = CpuBackend((), fuse_phases=fuse_phases and not STITCHES_KERNELS)
        return map_sequentially(functools.partial(search, backend), axes, fuse=False)
    if axes and not fuse_phases:
        # Outside a kernel, each scalar operation of a loop over the trees is dispatched alone.
        return run_in_lockstep
    return functools.partial(
        search, CpuBackend(axes, fuse_phases=fuse_phases, vectorizes_leaves=True)
    )


def _has_only_sharded_axis(axes: tuple[BatchAxis, ...], mesh: AbstractMesh) -> bool:
    """Returns whether there is just one way to divide the trees, which share their whole spec."""
    if len(axes) != 1 or mesh.explicit_axes or max(mesh.axis_sizes) != mesh.size:
        return False
    return axes[0].size % mesh.size == 0 and not any(axes[0].varies)


def _run_trees_one_by_one(
    search: Search, workload: Workload, axes: tuple[BatchAxis, ...], can_fuse: bool
) -> Callable[[PyTree, PyTree], PyTree]:
    """Each search runs to its end before the next begins, so that its tree stays in the cache."""
    outer_axes = axes[: len(axes) - workload.inner_axes]
    inner_axes = axes[len(outer_axes) :]
    row_count = math.prod(axis.size for axis in inner_axes) * workload.capacity
    table_size = row_count * max(workload.state_size, workload.num_actions)
    is_small = table_size < _MAX_SMALL_TABLE_ELEMENTS
    backend = CpuBackend(inner_axes, fuse_rounds=can_fuse and not is_small)
    search_one = functools.partial(search, backend)
    return map_sequentially(search_one, outer_axes, fuse=can_fuse and is_small)


def _has_divergent_rollouts(workload: Workload) -> bool:
    """Returns whether leaves are evaluated by rollouts, without a network, that vectorise badly.

    Vectorised, all trees take every branch and wait for the longest rollout. But where XLA does
    not form kernels by itself, that is still faster unless there are many branches.
    """
    equations = iterate_equations(workload.evaluate_code.jaxpr)
    counts = Counter(equation.primitive.name for equation in equations)
    if counts["dot_general"] or counts["conv_general_dilated"] or not counts["while"]:
        return False
    return STITCHES_KERNELS or counts["cond"] > _MAX_VECTORIZED_BRANCHES


def _bind_lockstep_backend(
    search: Search, workload: Workload, axes: tuple[BatchAxis, ...], target: Target
) -> Callable[[PyTree, PyTree], PyTree]:
    """Merges the batch axes if it can: with several, XLA adds kernels that transpose them."""
    is_mergeable = not any(any(axis.varies) or axis.name is not None for axis in axes)
    keeps_axes = workload.inner_axes > 0 or target.partitioned_devices is not None
    if len(axes) < 2 or keeps_axes or not is_mergeable:
        return functools.partial(search, _create_lockstep_backend(workload, axes, target))

    batch_shape = tuple(axis.size for axis in axes)
    merged_axis = axes[0]._replace(size=math.prod(batch_shape))
    backend = _create_lockstep_backend(workload, (merged_axis,), target)

    def search_merged(spec: PyTree, inputs: PyTree) -> PyTree:
        inputs = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, len(axes)), inputs)
        outputs = search(backend, spec, inputs)
        return jax.tree.map(lambda leaf: leaf.reshape(*batch_shape, *leaf.shape[1:]), outputs)

    return search_merged


def _create_lockstep_backend(
    workload: Workload, axes: tuple[BatchAxis, ...], target: Target
) -> LockstepBackend:
    """Larger chunks save loop iterations, but each simulation reads a whole chunk of each tree."""
    max_path_length = workload.max_depth + 1
    if target.is_cpu:
        chunk_size = min(_CPU_CHUNK_SIZE, max_path_length)
    else:
        # With D levels and chunks of K, a path takes D / K chunks and wastes about K / 2 levels.
        edges_per_level = math.prod(axis.size for axis in axes) * workload.num_actions
        path_length = min(workload.expected_depth + 1, _MAX_CHUNK_SIZE)
        optimum = math.isqrt(2 * path_length * _CHUNK_COST_EDGES // edges_per_level)
        chunk_size = min(max(optimum, _MIN_CHUNK_SIZE), path_length)
        padding_edges = (max_path_length - chunk_size) * edges_per_level
        if max_path_length <= _MAX_CHUNK_SIZE and padding_edges <= _LOOP_TEST_COST_EDGES:
            chunk_size = max_path_length
    return LockstepBackend(
        axes,
        chunk_size,
        is_single_chunk=chunk_size == max_path_length,
        peels_first_chunk=not target.is_cpu,
    )
