"""How a search is divided when its program runs on several devices.

Over automatic mesh axes, only the compiler knows which arrays are sharded. It cannot partition a
loop over the trees, so where the division is unambiguous the search is lowered as a
`jax.shard_map`. Otherwise the compiler partitions its vectorised operations; see `dispatch`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jmcts.backend import isolation
from jmcts.backend.batch_axes import BatchAxis
from jmcts.backend.tracing import get_array_type, iterate_equations
from jmcts.utils.pytrees import PyTree

_SHARDING_PRIMITIVES = frozenset({"sharding_constraint", "shard_map", "custom_partitioning"})

_Search = Callable[[tuple[BatchAxis, ...], list[Array]], list[Array]]


class Devices(NamedTuple):
    """The devices that a search is lowered for.

    Attributes:
        local_count: How many of them belong to this process.
        partition_count: Over how many of them the compiler partitions the search's arrays.
        mesh: Their mesh, or None inside a `jax.shard_map`.
    """

    local_count: int
    partition_count: int
    mesh: AbstractMesh | None


ONE_DEVICE = Devices(local_count=1, partition_count=1, mesh=None)


def get_devices(context: mlir.LoweringRuleContext) -> Devices:
    """Reads the devices of an operation that is being lowered.

    Args:
        context: The first argument of its lowering rule.

    Returns:
        The devices.
    """
    axis_context: PyTree = context.module_context.axis_context
    if hasattr(axis_context, "manual_axes"):
        mesh = axis_context.mesh
        partition_count = mesh.size
        for name in axis_context.manual_axes:
            partition_count //= mesh.shape[name]
        return Devices(min(mesh.size, jax.local_device_count()), partition_count, None)

    count = getattr(axis_context, "num_devices", 1)
    mesh = isolation.get_mesh(context.avals_in)
    if mesh.empty:  # No type has the mesh if only `in_shardings` or a constraint names it.
        mesh = AbstractMesh((count,), ("devices",))
    local_count = min(count, jax.local_device_count())
    return Devices(local_count, count, mesh)


def shard_search(
    search: _Search,
    devices: Devices,
    code: core.Jaxpr,
    axes: tuple[BatchAxis, ...],
    *,
    axis_order: Sequence[int],
    is_cpu: bool,
) -> Callable[..., list[Array]] | None:
    """Gives each device its own searches, if the compiler would not do better.

    Args:
        search: `search(axes, leaves)`, whose leaves are the specification's and then the inputs'.
        devices: The devices.
        code: The search's operations.
        axes: Its batch axes.
        axis_order: The indices of those that may be divided, from the most likely to be sharded.
        is_cpu: Whether the devices are CPUs.

    Returns:
        A function of the leaves, or None if the search is on one device or left to the compiler.
    """
    mesh = devices.mesh
    if mesh is None or devices.partition_count == 1 or _has_shardings(code):
        return None
    mesh_sizes = [size for size in mesh.axis_sizes if size > 1]
    shardable_indices = [
        index
        for index, axis in enumerate(axes)
        if any(axis.size % size == 0 for size in mesh_sizes)
    ]
    indices = [index for index in axis_order if index in shardable_indices]
    auto_mesh = isolation.remove_explicit_axes(mesh)
    if indices and len(mesh_sizes) == 1 and axes[indices[0]].name is None:
        return functools.partial(_shard_axis, search, auto_mesh, axes, indices[0])
    is_replicated = not shardable_indices or not mesh.auto_axes
    if is_replicated and is_cpu:  # On an accelerator, the weights may still be worth sharding.
        return functools.partial(_replicate_search, search, auto_mesh, axes)
    return None


def _has_shardings(code: core.Jaxpr) -> bool:
    """Returns whether a model shards its own arrays, which a `jax.shard_map` would forbid."""
    return any(
        equation.primitive.name in _SHARDING_PRIMITIVES
        or any(any(get_array_type(variable).sharding.spec) for variable in equation.outvars)
        for equation in iterate_equations(code)
    )


def _replicate_search(
    search: _Search, mesh: AbstractMesh, axes: tuple[BatchAxis, ...], *leaves: Array
) -> list[Array]:
    search_all = functools.partial(search, axes)
    return isolation.map_shards(search_all, list(leaves), [], mesh=mesh, shard_axes=())


def _shard_axis(
    search: _Search,
    mesh: AbstractMesh,
    axes: tuple[BatchAxis, ...],
    axis_index: int,
    *leaves: Array,
) -> list[Array]:
    axis = axes[axis_index]
    shard_axis = axis._replace(size=axis.size // mesh.size)
    shard_axes = (*axes[:axis_index], shard_axis, *axes[axis_index + 1 :])
    # The dimension of each leaf that has the axis, by the leaf's index.
    dimensions = dict.fromkeys(range(len(axis.varies), len(leaves)), axis_index) | {
        index: sum(outer.varies[index] for outer in axes[:axis_index])
        for index, varies in enumerate(axis.varies)
        if varies
    }

    def search_shard(shared: dict[int, Array], shards: dict[int, Array]) -> list[Array]:
        merged = shared | {i: jnp.moveaxis(shards[i], 0, dimensions[i]) for i in shards}
        outputs = search(shard_axes, [merged[index] for index in range(len(leaves))])
        return [jnp.moveaxis(output, axis_index, 0) for output in outputs]

    shared = {index: leaf for index, leaf in enumerate(leaves) if index not in dimensions}
    batch = {index: jnp.moveaxis(leaves[index], dimensions[index], 0) for index in dimensions}
    mesh_axes = tuple(name for name, size in mesh.shape.items() if size > 1)
    outputs = isolation.map_shards(search_shard, shared, [batch], mesh=mesh, shard_axes=mesh_axes)
    return [jnp.moveaxis(output, 0, axis_index) for output in outputs]
