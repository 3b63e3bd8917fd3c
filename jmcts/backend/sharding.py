"""Distributes independent work over the devices of a mesh."""

import contextlib
from collections.abc import Callable

import jax
from jax.sharding import Mesh

from jmcts.backend import isolation
from jmcts.backend.isolation import MeshAxes
from jmcts.utils.pytrees import PyTree, get_batch_size


def make_auto_mesh(mesh: Mesh) -> Mesh:
    """Makes all axes of a mesh automatic, so that no sharding enters the types of arrays.

    Args:
        mesh: Any mesh.

    Returns:
        A mesh with the same devices and axis names.

    Raises:
        TypeError: If `mesh` is not a `jax.sharding.Mesh`.
    """
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}, expected a jax.sharding.Mesh")
    return Mesh(mesh.devices, mesh.axis_names)


def shard_batch(function: Callable[..., PyTree], mesh: Mesh | None) -> Callable[..., PyTree]:
    """Gives each device one part of a batch. The devices do not communicate.

    Args:
        function: `function(shared, *batches)`. The batches and the results have shape [B, ...].
        mesh: The devices. With None, a batch that is sharded over explicit axes keeps its shards.
            A sharding over automatic axes is unknown while tracing; see `partitioning`.

    Returns:
        A function with the same arguments and results, which can be called under any mesh.
    """
    auto_mesh = None if mesh is None else make_auto_mesh(mesh)

    def sharded(shared: PyTree, *batches: PyTree) -> PyTree:
        outer_mesh = isolation.get_mesh((shared, batches))
        batch_axes = _get_batch_axes(batches)
        if auto_mesh is not None:
            is_same_mesh = outer_mesh.shape_tuple == auto_mesh.shape_tuple
            if not batch_axes and is_same_mesh and get_batch_size(batches) % auto_mesh.size == 0:
                batch_axes = outer_mesh.explicit_axes
            return isolation.map_shards(
                function,
                shared,
                batches,
                mesh=auto_mesh,
                shard_axes=auto_mesh.axis_names,
                batch_axes=batch_axes,
            )
        if batch_axes and not outer_mesh.manual_axes:
            return isolation.map_shards(
                function,
                shared,
                batches,
                mesh=isolation.remove_explicit_axes(outer_mesh),
                shard_axes=batch_axes,
                batch_axes=batch_axes,
            )
        return isolate_types(function, is_batched=True)(shared, *batches)

    return sharded


def keep_sharding(function: Callable[..., PyTree], *, is_batched: bool) -> Callable[..., PyTree]:
    """Applies `shard_batch` without a mesh to a function of a batch, and else `isolate_types`.

    Args:
        function: `function(shared, *inputs)`.
        is_batched: Whether the inputs and the results have shape [B, ...].

    Returns:
        A function with the same arguments and results.
    """
    return shard_batch(function, None) if is_batched else isolate_types(function, is_batched=False)


def isolate_types(
    function: Callable[..., PyTree], *, is_batched: bool, uses_own_mesh: bool = False
) -> Callable[..., PyTree]:
    """Lets a function take explicitly sharded arrays, and run inside `jax.shard_map`.

    Unlike with `shard_batch`, the function sees the whole batch.

    Args:
        function: `function(shared, *inputs)`.
        is_batched: Whether the inputs and the results have shape [B, ...]. If so, the results keep
            the sharding of that axis.
        uses_own_mesh: Whether `function` shards its work itself, over a mesh of its own.

    Returns:
        A function with the same arguments and results.
    """

    def isolated(shared: PyTree, *inputs: PyTree) -> PyTree:
        mesh = isolation.get_mesh((shared, inputs))
        is_context_missing = mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty
        has_two_meshes = uses_own_mesh and mesh.explicit_axes
        if not (is_context_missing or has_two_meshes or isolation.needs_isolation(inputs)):
            return function(shared, *inputs)
        traced = isolation.trace_isolated(function, shared, *inputs, mesh=mesh)
        batch_axes = _get_batch_axes(inputs) if is_batched else ()
        return isolation.call_isolated(
            traced, shared, *inputs, inner_mesh=mesh, batch_axes=batch_axes
        )

    return isolated


def may_be_sharded(batch: PyTree) -> bool:
    """Tests whether the compiler may have divided a batch among devices.

    Args:
        batch: A pytree of arrays.

    Returns:
        Whether it is on a mesh with an automatic axis of several devices.
    """
    mesh = isolation.get_mesh(batch)
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def use_plain_types_if_needed(inputs: PyTree) -> contextlib.AbstractContextManager[None]:
    """Makes the context in which to trace a function that `isolate_types` is going to evaluate.

    Args:
        inputs: The inputs of that call.

    Returns:
        The context manager.
    """
    mesh = isolation.get_mesh(inputs)
    if mesh.explicit_axes or mesh.manual_axes:
        return isolation.use_plain_types(mesh)
    return contextlib.nullcontext()


def _get_batch_axes(batches: PyTree) -> MeshAxes:
    """Returns the explicit mesh axes that shard the first axis of any leaf."""
    for leaf in jax.tree.leaves(batches):
        if axes := next(iter(jax.typeof(leaf).sharding.spec), None):
            return axes if isinstance(axes, tuple) else (axes,)
    return ()
