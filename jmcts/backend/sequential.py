"""Loops over a batch axis, in a form that can be one CPU kernel or part of one."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmcts.backend.base import Carry, Function
from jmcts.backend.batch_axes import BatchAxis
from jmcts.backend.fusion import call_as_kernel, mark_as_kernel
from jmcts.backend.tables import ArrayTables, read_at, write_at
from jmcts.backend.tracing import trace_function
from jmcts.utils.pytrees import PyTree


def scan(
    body: Callable[[Carry, PyTree], tuple[Carry, PyTree]], carry: Carry, inputs: PyTree
) -> tuple[Carry, PyTree]:
    """Computes `jax.lax.scan(body, carry, inputs)` with operations that a CPU kernel supports.

    Args:
        body: Maps the carry and one slice of `inputs` to the next carry and an output.
        carry: The initial carry.
        inputs: A pytree of arrays with a common first axis.

    Returns:
        The final carry, and the stacked outputs.
    """
    size = len(jax.tree.leaves(inputs)[0])
    return _scan_with_index(
        lambda carry, _, item: body(carry, item), carry, inputs, size=size, fuse=False
    )


def map_sequentially(function: Function, axes: tuple[BatchAxis, ...], *, fuse: bool) -> Function:
    """Calls a function on one element of a batch after another.

    Args:
        function: Takes the specification, and then arguments that have all of `axes`.
        axes: The batch axes, from the outermost.
        fuse: Whether all the calls together are one CPU kernel.

    Returns:
        The mapped function.
    """
    if fuse and not axes:
        return lambda *args: call_as_kernel(lambda none: (none, function(*args)), None)[1]
    return _map_axes(_map_axis, function, axes, fuse)


def map_in_place(phase: Function, axes: tuple[BatchAxis, ...], *, fuse: bool) -> Function:
    """Calls a phase on one tree after another, without copying their tables.

    Args:
        phase: `phase(spec, tree, *args) -> (tree, output)`, where `tree` is a pytree that
            contains one `ArrayTables`.
        axes: The batch axes, from the outermost.
        fuse: Whether all the calls together are one CPU kernel.

    Returns:
        The mapped phase.
    """
    if fuse and not axes:
        return lambda spec, tree, *args: call_as_kernel(lambda t: phase(spec, t, *args), tree)
    return _map_axes(_map_axis_in_place, phase, axes, fuse)


def _map_axes(
    map_axis: Callable[[Function, BatchAxis, bool], Function],
    function: Function,
    axes: tuple[BatchAxis, ...],
    fuse: bool,
) -> Function:
    for depth, axis in reversed(list(enumerate(axes))):
        function = map_axis(function, axis, fuse and depth == 0)
    return function


def _map_axis(function: Function, axis: BatchAxis, fuse: bool) -> Function:
    def mapped(spec: PyTree, *args: PyTree) -> PyTree:
        def body(_: None, index: Array, args: PyTree) -> tuple[None, PyTree]:
            return None, function(_slice_spec(spec, axis, index), *args)

        return _scan_with_index(body, None, args, size=axis.size, fuse=fuse)[1]

    return mapped


def _map_axis_in_place(phase: Function, axis: BatchAxis, fuse: bool) -> Function:
    def mapped(spec: PyTree, trees: PyTree, *args: PyTree) -> tuple[PyTree, PyTree]:
        # The tables stay whole and are addressed by batch index. The rest is sliced and stacked.
        leaves, structure = jax.tree.flatten(trees, is_leaf=_is_tables)
        position = next(i for i, leaf in enumerate(leaves) if _is_tables(leaf))
        tables = leaves.pop(position)

        def assemble(tables: ArrayTables, others: list[Array]) -> PyTree:
            return jax.tree.unflatten(structure, [*others[:position], tables, *others[position:]])

        def body(columns: PyTree, index: Array, sliced: PyTree) -> tuple[PyTree, PyTree]:
            others, args = sliced
            tree = assemble(ArrayTables(columns, (*tables.batch_index, index)), others)
            tree, output = phase(_slice_spec(spec, axis, index), tree, *args)
            others = jax.tree.leaves(tree, is_leaf=_is_tables)
            return others.pop(position).columns, (others, output)

        columns, (others, outputs) = _scan_with_index(
            body, tables.columns, (leaves, args), size=axis.size, fuse=fuse
        )
        return assemble(tables._replace(columns=columns), others), outputs

    return mapped


def _is_tables(node: object) -> bool:
    return isinstance(node, ArrayTables)


def _slice_spec(spec: PyTree, axis: BatchAxis, index: Array) -> PyTree:
    leaves, structure = jax.tree.flatten(spec)
    pairs = zip(leaves, axis.varies, strict=True)
    sliced = [read_at(leaf, index) if varies else leaf for leaf, varies in pairs]
    return jax.tree.unflatten(structure, sliced)


def _scan_with_index(
    body: Function, carry: Carry, inputs: PyTree, *, size: int, fuse: bool
) -> tuple[Carry, PyTree]:
    """Scans `body(carry, index, item)`, with its outputs allocated outside the kernel."""

    def call(function: Function, *args: PyTree) -> PyTree:
        return call_as_kernel(function, *args) if fuse else function(*args)

    if size == 1:
        item = jax.tree.map(lambda x: x[0], inputs)
        carry, output = call(lambda carry: body(carry, np.int32(0), item), carry)
        return carry, jax.tree.map(lambda x: x[None], output)

    item_shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), inputs)
    with mark_as_kernel(fuse):
        traced_body = trace_function(body, carry, np.int32(0), item_shapes)

    def step(index: Array, loop_state: tuple[Carry, PyTree]) -> tuple[Carry, PyTree]:
        carry, outputs = loop_state
        carry, output = traced_body(carry, jnp.int32(index), read_at(inputs, index))
        return carry, write_at(outputs, output, index)

    def run_loop(carry: Carry, outputs: PyTree) -> tuple[Carry, PyTree]:
        return lax.fori_loop(np.int32(0), np.int32(size), step, (carry, outputs))

    output_shapes = traced_body.output_shapes[1]
    outputs = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), output_shapes)
    return call(run_loop, carry, outputs)
