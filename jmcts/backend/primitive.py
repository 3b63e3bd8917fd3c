"""A primitive that records `jax.vmap` axes instead of applying them.

Under a plain `jax.vmap`, a loop whose trip count differs between trees selects between whole
trees at every step. With this primitive, the wrapped function is traced once all batch axes, the
platform and the outputs in use are known, and it maps itself in the way that suits them.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax._src.core import NamedAxisEffect
from jax.extend import core
from jax.interpreters import batching, mlir, partial_eval

from jmcts.backend import isolation, memory, partitioning, sharding
from jmcts.backend.batch_axes import BatchAxis
from jmcts.backend.config import BackendName, get_backend_name, get_default_platform
from jmcts.backend.tracing import TracedFunction, get_axis_names, trace_function
from jmcts.utils.pytrees import PyTree


class Target(NamedTuple):
    """What a search is traced for.

    Attributes:
        backend_name: The backend.
        is_cpu: Whether the devices are CPUs.
        partitioned_devices: The devices, if the compiler is going to partition the search.
    """

    backend_name: BackendName
    is_cpu: bool
    partitioned_devices: partitioning.Devices | None = None


Program = Callable[[tuple[BatchAxis, ...], Target, PyTree, PyTree], PyTree]


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    program: Program
    in_tree: jax.tree_util.PyTreeDef
    # The trace made before any `jax.vmap`, which gives the shapes of the outputs.
    first_trace: TracedFunction
    first_axes: tuple[BatchAxis, ...]
    first_target: Target
    # The override at the time of the call may have ended when the primitive is lowered.
    name_on_cpu: BackendName
    name_on_accelerator: BackendName
    whole_axis_count: int

    def trace(
        self, axes: tuple[BatchAxis, ...], target: Target, leaves: Sequence[Array]
    ) -> TracedFunction:
        if (axes, target) == (self.first_axes, self.first_target):
            return self.first_trace
        arguments = jax.tree.unflatten(self.in_tree, isolation.get_plain_shapes(leaves))
        # The code that the program evaluates has the explicit axes of `leaves` in its types.
        with sharding.use_plain_types_if_needed(leaves):
            return trace_function(functools.partial(self.program, axes, target), *arguments)


def call_batched(
    program: Program,
    shared: PyTree,
    inputs: PyTree,
    *,
    axes: tuple[BatchAxis, ...],
    whole_axis_count: int,
) -> PyTree:
    """Calls a function that maps itself over batch axes. No gradient flows through it.

    Args:
        program: `program(axes, target, shared, inputs)`, whose outputs have all of `axes`
            in front. It must not close over a tracer.
        shared: A pytree whose leaves have only the axes over which they vary.
        inputs: A pytree whose leaves have all the axes.
        axes: The batch axes that the arguments already have.
        whole_axis_count: How many of the innermost of those `program` needs at their full size.

    Returns:
        The outputs of `program`.
    """
    shared, inputs = jax.lax.stop_gradient((shared, inputs))
    target = Target(get_backend_name(), get_default_platform() == "cpu")
    first_trace = trace_function(functools.partial(program, axes, target), shared, inputs)
    leaves, in_tree = jax.tree.flatten((shared, inputs))
    call = _Call(
        program,
        in_tree,
        first_trace,
        axes,
        target,
        name_on_cpu=get_backend_name("cpu"),
        name_on_accelerator=get_backend_name("gpu"),
        whole_axis_count=whole_axis_count,
    )
    out_tree = first_trace.code.out_tree
    is_used = (True,) * out_tree.num_leaves
    outputs = _search_p.bind(*leaves, call=call, axes=axes, is_used=is_used)
    return jax.tree.unflatten(out_tree, outputs)


def _evaluate_abstractly(
    *types: jax.core.AbstractValue,
    call: _Call,
    axes: tuple[BatchAxis, ...],
    is_used: tuple[bool, ...],
) -> tuple[list[jax.core.ShapedArray], core.Effects]:
    sizes = tuple(axis.size for axis in axes)
    shapes = itertools.compress(jax.tree.leaves(call.first_trace.output_shapes), is_used)
    outputs = [
        jax.core.ShapedArray(sizes + shape.shape[len(call.first_axes) :], shape.dtype)
        for shape in shapes
    ]
    bound_effects = {NamedAxisEffect(axis.name) for axis in axes}
    return outputs, call.first_trace.code.jaxpr.effects - bound_effects


def _evaluate(
    *leaves: Array,
    call: _Call,
    axes: tuple[BatchAxis, ...],
    is_used: tuple[bool, ...],
    is_cpu: bool | None = None,
    devices: partitioning.Devices = partitioning.ONE_DEVICE,
) -> list[Array]:
    if is_cpu is None:
        is_cpu = get_default_platform() == "cpu"
    target = Target(call.name_on_cpu if is_cpu else call.name_on_accelerator, is_cpu)
    if devices.partition_count > 1:
        target = target._replace(partitioned_devices=devices)
    traced = call.trace(axes, target, leaves)
    jaxpr, is_kept, _ = partial_eval.dce_jaxpr_consts(traced.code.jaxpr, is_used, instantiate=True)
    shard_count = math.gcd(devices.partition_count, math.prod(axis.size for axis in axes))
    memory.check_memory(
        jaxpr, device_count=devices.local_count, shard_count=shard_count, is_cpu=is_cpu
    )
    constants = list(itertools.compress(traced.constants, is_kept))
    return jax.core.eval_jaxpr(jaxpr, constants, *leaves)


def _lower(
    context: mlir.LoweringRuleContext,
    *operands: PyTree,
    call: _Call,
    axes: tuple[BatchAxis, ...],
    is_used: tuple[bool, ...],
    is_cpu: bool,
) -> PyTree:
    devices = partitioning.get_devices(context)
    sharded_search = partitioning.shard_search(
        lambda axes, leaves: _search_p.bind(*leaves, call=call, axes=axes, is_used=is_used),
        devices,
        call.first_trace.code.jaxpr,
        axes,
        axis_order=_order_shardable_axes(call, axes),
        is_cpu=is_cpu,
    )
    if sharded_search is not None:
        return mlir.lower_fun(sharded_search)(context, *operands)
    evaluate = functools.partial(
        _evaluate, call=call, axes=axes, is_used=is_used, is_cpu=is_cpu, devices=devices
    )
    return mlir.lower_fun(evaluate)(context, *operands)


def _order_shardable_axes(call: _Call, axes: tuple[BatchAxis, ...]) -> list[int]:
    """Puts the caller's own batch axis first: the axes around it may be an ensemble's."""
    added_count = len(axes) - len(call.first_axes)
    return [*range(added_count, len(axes) - call.whole_axis_count), *range(added_count)]


def _record_axis(
    axis_data: isolation.AxisData,
    leaves: Sequence[Array],
    dimensions: Sequence[int | None],
    *,
    call: _Call,
    axes: tuple[BatchAxis, ...],
    is_used: tuple[bool, ...],
) -> tuple[list[Array], list[int | None]]:
    unbound_names = get_axis_names(call.first_trace.code.jaxpr) - {axis.name for axis in axes}
    name = axis_data.name if axis_data.name in unbound_names else None
    if name is None and all(dimension is None for dimension in dimensions):
        outputs = _search_p.bind(*leaves, call=call, axes=axes, is_used=is_used)
        return outputs, [None] * len(outputs)
    shared_count = call.in_tree.children()[0].num_leaves
    batched_leaves = [
        leaf
        if dimension is None and index < shared_count
        else batching.bdim_at_front(leaf, dimension, axis_data.size)
        for index, (leaf, dimension) in enumerate(zip(leaves, dimensions, strict=True))
    ]
    varies = tuple(dimension is not None for dimension in dimensions[:shared_count])
    axes = (BatchAxis(axis_data.size, varies, name), *axes)
    outputs = _search_p.bind(*batched_leaves, call=call, axes=axes, is_used=is_used)
    return outputs, [0] * len(outputs)


def _drop_unused_outputs(
    output_mask: list[bool], *others: object
) -> tuple[list[bool], core.JaxprEqn | None]:
    """A caller that never reads the trees does not pay for stacking them."""
    # JAX versions differ in which other arguments they pass.
    equation = next(argument for argument in others if isinstance(argument, core.JaxprEqn))
    if not any(output_mask) and not equation.effects:
        return [False] * len(equation.invars), None
    remaining = iter(output_mask)
    is_used = tuple(was_used and next(remaining) for was_used in equation.params["is_used"])
    outvars = list(itertools.compress(equation.outvars, output_mask))
    pruned = equation.replace(outvars=outvars, params={**equation.params, "is_used": is_used})
    return [True] * len(equation.invars), pruned


_search_p = core.Primitive("jmcts_search")
_search_p.multiple_results = True
_search_p.def_effectful_abstract_eval(_evaluate_abstractly)
_search_p.def_impl(_evaluate)
batching.fancy_primitive_batchers[_search_p] = _record_axis
partial_eval.dce_rules[_search_p] = _drop_unused_outputs
mlir.register_lowering(_search_p, functools.partial(_lower, is_cpu=False))
mlir.register_lowering(_search_p, functools.partial(_lower, is_cpu=True), platform="cpu")
