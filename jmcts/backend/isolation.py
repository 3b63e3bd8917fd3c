"""Calls a function that sees no sharding in the types of its arrays.

JAX puts two things into an array's type: its sharding over `Explicit` mesh axes and, inside
`jax.shard_map`, the manual axes over which it varies. Each gather and each loop carry must then
be annotated to match, which neither the search nor a user's env is. So such code is traced on
plain types, which are replicated and invariant, and called through a primitive that declares the
types of its results.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax._src import config as jax_config
from jax._src import core as jax_core
from jax.extend import core
from jax.interpreters import batching, mlir, partial_eval
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jmcts.backend.tracing import TracedFunction, get_array_type, get_axis_names, trace_function
from jmcts.utils.pytrees import PyTree, get_batch_size

EMPTY_MESH = AbstractMesh((), ())
MeshAxes = tuple[str, ...]


class AxisData(Protocol):
    """What JAX tells a batching rule about the mapped axis."""

    name: Hashable
    size: int
    explicit_mesh_axis: MeshAxes | None


class _ResultType(NamedTuple):
    """What the types of all results of a call share."""

    mesh: AbstractMesh
    leading_axes: tuple[MeshAxes | None, ...]  # the explicit axes that shard each leading dimension
    varying_axes: frozenset[Hashable]


def get_mesh(values: PyTree) -> AbstractMesh:
    """Finds the mesh that a computation runs on.

    Args:
        values: Its arguments: a pytree of arrays, or of their types.

    Returns:
        The context's mesh, or else that of an argument, preferably one with explicit axes.
    """
    context_mesh = jax.sharding.get_abstract_mesh()
    if not context_mesh.empty:
        return context_mesh
    meshes = [_get_type(leaf).sharding.mesh for leaf in jax.tree.leaves(values)]
    return max(meshes, key=lambda mesh: (mesh.explicit_axes, not mesh.empty), default=EMPTY_MESH)


def remove_explicit_axes(mesh: AbstractMesh) -> AbstractMesh:
    """Makes the explicit axes of a mesh automatic.

    Args:
        mesh: Any abstract mesh.

    Returns:
        A mesh with the same axis names, sizes and manual axes.
    """
    if not mesh.explicit_axes:
        return mesh
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))


def needs_isolation(values: PyTree) -> bool:
    """Tests whether the types of some arguments restrict the code that can use them.

    Args:
        values: A pytree of arrays.

    Returns:
        Whether this is inside a `jax.shard_map` with `check_vma`, or an array or an enclosing
        `jax.vmap` axis is sharded over an explicit axis.
    """
    return (
        _is_checking_varying_axes()
        or bool(jax_core.get_axis_env().explicit_mesh_axis_names)
        or any(any(jax.typeof(leaf).sharding.spec) for leaf in jax.tree.leaves(values))
    )


@contextlib.contextmanager
def use_plain_types(mesh: AbstractMesh) -> Iterator[None]:
    """Makes the arguments of the functions that the `with` block traces replicated and invariant.

    Args:
        mesh: Their mesh. It must be that of any explicit array that a function closes over.
    """
    with jax.sharding.use_abstract_mesh(mesh), jax_config._check_vma(False):
        yield


def get_plain_shapes(values: PyTree) -> PyTree:
    """Describes arrays without their mesh.

    Args:
        values: A pytree of arrays, or of their types.

    Returns:
        A `jax.ShapeDtypeStruct` for each leaf.
    """

    def describe(leaf: Array | jax.core.ShapedArray) -> jax.ShapeDtypeStruct:
        type_ = _get_type(leaf)
        return jax.ShapeDtypeStruct(type_.shape, type_.dtype, weak_type=type_.weak_type)

    return jax.tree.map(describe, values)


def trace_isolated(
    function: Callable[..., PyTree], *examples: PyTree, mesh: AbstractMesh
) -> TracedFunction:
    """Traces a function on plain types, for `call_isolated`.

    Args:
        function: A function of pytrees of arrays. It may close over arrays of any type.
        *examples: Pytrees with the shapes and dtypes of its arguments.
        mesh: See `use_plain_types`.

    Returns:
        The traced function.
    """
    with use_plain_types(mesh):
        return trace_function(function, *get_plain_shapes(examples))


def call_isolated(
    function: TracedFunction, *args: PyTree, inner_mesh: AbstractMesh, batch_axes: MeshAxes = ()
) -> PyTree:
    """Calls a function on arrays of any type. No gradient flows through it.

    Args:
        function: The result of `trace_isolated`.
        *args: Its arguments.
        inner_mesh: The mesh with which it was traced.
        batch_axes: The explicit mesh axes over which to shard the first axis of each result.

    Returns:
        The results. They vary over each manual axis that an argument or a collective does.
    """
    function, args = jax.lax.stop_gradient((function, args))
    jaxpr, leaves = _close_function(function, jax.tree.leaves(args), inner_mesh)
    mesh = get_mesh(leaves)
    varying_axes: frozenset[Hashable] = frozenset()
    if _is_checking_varying_axes():
        varying_axes = (get_axis_names(jaxpr) & frozenset(mesh.manual_axes)).union(
            *(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves)
        )
    result_type = _ResultType(mesh, (batch_axes,) if batch_axes else (), varying_axes)
    results = _isolated_call_p.bind(
        *leaves, jaxpr=jaxpr, inner_mesh=inner_mesh, result_type=result_type
    )
    return jax.tree.unflatten(function.code.out_tree, results)


def map_shards(
    function: Callable[..., PyTree],
    shared: PyTree,
    batches: Sequence[PyTree],
    *,
    mesh: Mesh | AbstractMesh,
    shard_axes: MeshAxes,
    batch_axes: MeshAxes = (),
) -> PyTree:
    """Calls a function on each shard of a batch, in an isolated `jax.shard_map`.

    A batch that does not divide evenly is padded with copies of its last element, whose results
    are dropped.

    Args:
        function: `function(shared, *batches)`. The batches and the results have shape [B, ...].
        shared: What each device gets whole.
        batches: What is divided among the devices.
        mesh: The devices, with automatic axes.
        shard_axes: The axes of `mesh` that divide the batch. The work is repeated along the others.
        batch_axes: See `call_isolated`.

    Returns:
        The results for the whole batch.
    """
    shard_count = math.prod(mesh.shape[name] for name in shard_axes)
    batch_size = get_batch_size(batches) if batches else 0
    padding = -batch_size % shard_count
    shard_shapes = jax.tree.map(
        lambda x: x.update(shape=((batch_size + padding) // shard_count, *x.shape[1:])),
        get_plain_shapes(batches),
    )
    # Traced outside of the `shard_map`, the function may close over arrays on any mesh.
    outer_mesh = get_mesh((shared, batches))
    inner_mesh = outer_mesh if outer_mesh.explicit_axes else EMPTY_MESH
    traced = trace_isolated(function, shared, *shard_shapes, mesh=inner_mesh)

    def call_on_shard(traced: TracedFunction, shared: PyTree, shards: PyTree) -> PyTree:
        return call_isolated(traced, shared, *shards, inner_mesh=inner_mesh)

    def call_on_batch(traced: TracedFunction, shared: PyTree, batches: PyTree) -> PyTree:
        if padding:
            indices = jnp.minimum(jnp.arange(batch_size + padding), batch_size - 1)
            batches = jax.tree.map(lambda x: x[indices], batches)
        batch_spec = PartitionSpec(shard_axes) if shard_axes else PartitionSpec()
        results = jax.shard_map(
            call_on_shard,
            mesh=mesh,
            in_specs=(PartitionSpec(), PartitionSpec(), batch_spec),
            out_specs=batch_spec,
            check_vma=False,
        )(traced, shared, batches)
        return jax.tree.map(lambda x: x[:batch_size], results) if padding else results

    arguments = traced, shared, batches
    if get_mesh(arguments).empty:
        return call_on_batch(*arguments)
    traced_call = trace_isolated(call_on_batch, *arguments, mesh=EMPTY_MESH)
    return call_isolated(traced_call, *arguments, inner_mesh=EMPTY_MESH, batch_axes=batch_axes)


def _close_function(
    function: TracedFunction, leaves: Sequence[Array], mesh: AbstractMesh
) -> tuple[core.Jaxpr, list[Array]]:
    """Returns a jaxpr without constants, and its arguments: the constants and then `leaves`."""
    count = len(function.constants)
    arguments = [*function.constants, *leaves]

    def evaluate(*arguments: Array) -> list[Array]:
        return jax.core.eval_jaxpr(function.code.jaxpr, arguments[:count], *arguments[count:])

    return trace_isolated(evaluate, *arguments, mesh=mesh).code.jaxpr, arguments


def _get_type(value: Array | jax.core.ShapedArray) -> jax.core.ShapedArray:
    return value if isinstance(value, jax.core.ShapedArray) else jax.typeof(value)


def _is_checking_varying_axes() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes) and jax_config._check_vma.value


def _evaluate_abstractly(
    *types: jax.core.AbstractValue,
    jaxpr: core.Jaxpr,
    inner_mesh: AbstractMesh,
    result_type: _ResultType,
) -> tuple[list[jax.core.ShapedArray], core.Effects]:
    def make_type(plain: jax.core.ShapedArray) -> jax.core.ShapedArray:
        return jax.core.ShapedArray(
            plain.shape,
            plain.dtype,
            weak_type=plain.weak_type,
            sharding=NamedSharding(result_type.mesh, PartitionSpec(*result_type.leading_axes)),
            manual_axis_type=jax_core.ManualAxisType(varying=result_type.varying_axes),
        )

    return [make_type(get_array_type(variable)) for variable in jaxpr.outvars], jaxpr.effects


def _evaluate(
    *leaves: Array, jaxpr: core.Jaxpr, inner_mesh: AbstractMesh, result_type: _ResultType
) -> list[Array]:
    # Only the compiler can drop a type, so even an eager call is compiled.
    call = functools.partial(
        _isolated_call_p.bind, jaxpr=jaxpr, inner_mesh=inner_mesh, result_type=result_type
    )
    with jax.disable_jit(False):
        return jax.jit(call)(*leaves)


def _lower(
    context: mlir.LoweringRuleContext,
    *operands: PyTree,
    jaxpr: core.Jaxpr,
    inner_mesh: AbstractMesh,
    result_type: _ResultType,
) -> PyTree:
    def evaluate(*leaves: Array) -> list[Array]:
        results = jax.core.eval_jaxpr(jaxpr, [], *leaves)
        if not result_type.mesh.explicit_axes:
            return results
        with jax.sharding.use_abstract_mesh(remove_explicit_axes(result_type.mesh)):
            spec = PartitionSpec(*result_type.leading_axes)
            return jax.lax.with_sharding_constraint(results, spec)

    with use_plain_types(inner_mesh):
        plain_types = [variable.aval for variable in jaxpr.invars]
        return mlir.lower_fun(evaluate)(context.replace(avals_in=plain_types), *operands)


def _add_axis(
    axis_data: AxisData,
    leaves: Sequence[Array],
    dimensions: Sequence[int | None],
    *,
    jaxpr: core.Jaxpr,
    inner_mesh: AbstractMesh,
    result_type: _ResultType,
) -> tuple[list[Array], list[int | None]]:
    is_independent = axis_data.name not in get_axis_names(jaxpr)
    if is_independent and all(dimension is None for dimension in dimensions):
        results = _isolated_call_p.bind(
            *leaves, jaxpr=jaxpr, inner_mesh=inner_mesh, result_type=result_type
        )
        return results, [None] * len(results)
    mesh_axes = axis_data.explicit_mesh_axis
    is_replicated = inner_mesh.explicit_axes and not any(result_type.leading_axes)
    if mesh_axes and is_independent and is_replicated and not inner_mesh.manual_axes:
        # With replicated types, each device would compute the whole batch.
        results = _map_mesh_axes(jaxpr, leaves, dimensions, inner_mesh, mesh_axes)
        return results, [0] * len(results)
    vectorized = jax.vmap(
        functools.partial(jax.core.eval_jaxpr, jaxpr, []),
        in_axes=tuple(dimensions),
        axis_name=axis_data.name,
        axis_size=axis_data.size,
    )
    result_type = result_type._replace(
        mesh=get_mesh(leaves) if result_type.mesh.empty else result_type.mesh,
        leading_axes=(mesh_axes, *result_type.leading_axes),
    )
    traced = trace_isolated(vectorized, *leaves, mesh=inner_mesh)
    jaxpr, leaves = _close_function(traced, leaves, inner_mesh)
    results = _isolated_call_p.bind(
        *leaves, jaxpr=jaxpr, inner_mesh=inner_mesh, result_type=result_type
    )
    return results, [0] * len(results)


def _map_mesh_axes(
    jaxpr: core.Jaxpr,
    leaves: Sequence[Array],
    dimensions: Sequence[int | None],
    mesh: AbstractMesh,
    mesh_axes: MeshAxes,
) -> list[Array]:
    def evaluate(shared: list[Array | None], rows: list[Array | None]) -> list[Array]:
        merged = [whole if row is None else row for whole, row in zip(shared, rows, strict=True)]
        return jax.core.eval_jaxpr(jaxpr, [], *merged)

    pairs = list(zip(leaves, dimensions, strict=True))
    shared = [leaf if dimension is None else None for leaf, dimension in pairs]
    batch = [
        None if dimension is None else jnp.moveaxis(leaf, dimension, 0) for leaf, dimension in pairs
    ]
    return map_shards(
        jax.vmap(evaluate, (None, 0)),
        shared,
        [batch],
        mesh=remove_explicit_axes(mesh),
        shard_axes=mesh_axes,
        batch_axes=mesh_axes,
    )


def _drop_unused_results(
    result_mask: list[bool], *others: object
) -> tuple[list[bool], core.JaxprEqn | None]:
    # JAX versions differ in which other arguments they pass.
    equation = next(argument for argument in others if isinstance(argument, core.JaxprEqn))
    if not any(result_mask) and not equation.effects:
        return [False] * len(equation.invars), None
    jaxpr, _ = partial_eval.dce_jaxpr(equation.params["jaxpr"], result_mask, instantiate=True)
    pruned = equation.replace(
        outvars=list(itertools.compress(equation.outvars, result_mask)),
        params={**equation.params, "jaxpr": jaxpr},
        effects=jaxpr.effects,
    )
    return [True] * len(equation.invars), pruned


_isolated_call_p = core.Primitive("jmcts_isolated_call")
_isolated_call_p.multiple_results = True
_isolated_call_p.def_effectful_abstract_eval(_evaluate_abstractly)
_isolated_call_p.def_impl(_evaluate)
batching.fancy_primitive_batchers[_isolated_call_p] = _add_axis
partial_eval.dce_rules[_isolated_call_p] = _drop_unused_results
mlir.register_lowering(_isolated_call_p, _lower)
