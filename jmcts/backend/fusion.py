"""Compiles a whole loop into one CPU kernel.

XLA's CPU runtime dispatches each operation of a loop separately, which costs far more than the
scalar work of a tree search. A call with the undocumented attribute `xla_cpu_small_call` is
emitted as a single function instead. The attribute changes no result, but some operations fail to
compile under it, so it is only put on code whose operations are known to work. The backend
`"cpu-unfused"` never uses it.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from jmcts.backend.tracing import (
    HashableJaxpr,
    TracedFunction,
    get_array_type,
    iterate_equations,
    trace_function,
)
from jmcts.utils.pytrees import PyTree

T = TypeVar("T")

# Older versions of XLA emit a kernel directly. Newer ones stitch it together from small ones.
STITCHES_KERNELS = jax.__version_info__ >= (0, 12, 1)
_LARGE_TABLE_ELEMENTS = 2**13
# XLA calls a library for a reduction of this many numbers, which a kernel cannot do.
_LIBRARY_REDUCTION_ELEMENTS = 4096
_SUPPORTED_PRIMITIVES = frozenset(
    """
    abs add add_any and argmax argmin atan2 bitcast_convert_type broadcast_in_dim ceil clamp
    closed_call clz concatenate cond convert_element_type copy cos cumsum custom_jvp_call div
    dynamic_slice dynamic_update_slice eq erf erf_inv exp exp2 expm1 floor gather ge gt
    integer_pow iota is_finite jit le le_to log log1p logistic lt lt_to max min mul ne neg
    nextafter not optimization_barrier or pad population_count pow random_bits random_fold_in
    random_seed random_split random_unwrap random_wrap reduce reduce_and reduce_max reduce_min
    reduce_or reduce_prod reduce_sum reduce_xor rem reshape reshard rev round rsqrt scan
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice split sqrt
    square squeeze stack stop_gradient sub tan tanh tile transpose unstack while xor
    """.split()  # noqa: SIM905
)

_is_in_kernel = contextvars.ContextVar("is_in_kernel", default=False)


def fits_kernel(functions: Iterable[HashableJaxpr], *, max_elements: float = math.inf) -> bool:
    """Tests whether some functions can be part of one CPU kernel.

    Args:
        functions: The traced code.
        max_elements: A limit on the array elements that all their operations produce.

    Returns:
        Whether all their operations are supported, and within the limit.
    """
    equations = [equation for code in functions for equation in iterate_equations(code.jaxpr)]
    element_count = sum(
        get_array_type(variable).size for equation in equations for variable in equation.outvars
    )
    return all(map(_is_supported, equations)) and element_count <= max_elements


def _is_supported(equation: core.JaxprEqn) -> bool:
    name = equation.primitive.name
    if name.startswith(("reduce_", "cumsum")):
        operand = get_array_type(equation.invars[0])
        if operand.size >= _LIBRARY_REDUCTION_ELEMENTS and operand.dtype != bool:
            return False
    if name == "call_hi_primitive":
        # This primitive stands for a whole function, such as searchsorted.
        expand = functools.partial(equation.primitive.to_lojax, **equation.params)
        expanded = trace_function(
            expand, *(get_array_type(variable) for variable in equation.invars)
        )
        return fits_kernel([expanded.code])
    if name.startswith("scatter"):
        # XLA turns a scatter at one position into an update of a slice.
        return bool(get_array_type(equation.invars[1]).ndim == 1)
    return name in _SUPPORTED_PRIMITIVES


@contextlib.contextmanager
def mark_as_kernel(is_kernel: bool = True) -> Iterator[None]:
    """Tells `isolate_access` that the code traced in the `with` block is part of a kernel.

    Args:
        is_kernel: If False, nothing changes.
    """
    token = _is_in_kernel.set(is_kernel or _is_in_kernel.get())
    try:
        yield
    finally:
        _is_in_kernel.reset(token)


def call_as_kernel(
    function: Callable[..., tuple[T, PyTree]], tables: T, *buffers: PyTree
) -> tuple[T, PyTree]:
    """Calls `function(tables, *buffers)` as one CPU kernel.

    Args:
        function: Returns the updated tables and its outputs. It only reads its closure.
        tables: Arrays that `function` updates in place.
        *buffers: Arrays that it may fill to make its outputs.

    Returns:
        The results of `function`.
    """
    with mark_as_kernel():
        traced = trace_function(function, tables, *buffers)
    if STITCHES_KERNELS:
        return _call_without_inlining(lambda args: traced(*args), (tables, *buffers), fuse=True)

    # Older JAX aborts the process if XLA's optimiser leaves an argument of a kernel unused. So
    # constants are hidden from it, and one element of each argument is made an output.
    def call_and_probe(args: tuple[TracedFunction, T, PyTree]) -> tuple[PyTree, list[Array]]:
        traced, tables, buffers = args
        tables, outputs = traced(tables, *buffers)
        arrays = [x for x in jax.tree.leaves((traced, tables)) if x.size]
        return (tables, outputs), [lax.slice(x, (0,) * x.ndim, (1,) * x.ndim) for x in arrays]

    opaque_args = jax.tree.map(lax.optimization_barrier, (traced, tables, buffers))
    results, probes = _call_without_inlining(call_and_probe, opaque_args, fuse=True)
    return jax.tree.map(lambda result: lax.optimization_barrier((result, probes))[0], results)


def isolate_access(access: Callable[[Array], Array], table: Array) -> Array:
    """Reads or writes a small part of a table, in a way that keeps the enclosing kernel whole.

    Newer versions of XLA abandon a kernel in which two operations on large arrays could run
    concurrently, however little of them they touch. An operation in a call of its own is exempt.

    Args:
        access: The read or the write.
        table: Its operand.

    Returns:
        `access(table)`.
    """
    if STITCHES_KERNELS and _is_in_kernel.get() and table.size >= _LARGE_TABLE_ELEMENTS:
        return _call_without_inlining(access, table, fuse=False)
    return access(table)


def _call_without_inlining(function: Callable[[T], PyTree], argument: T, *, fuse: bool) -> PyTree:
    def body(argument: T) -> PyTree:
        # Nested calls would inherit the attribute, and stop XLA from fusing across them.
        with set_xla_metadata(inlineable="true"):
            return function(argument)

    with set_xla_metadata(xla_cpu_small_call=str(fuse).lower(), inlineable="false"):
        return jax.jit(body)(argument)
