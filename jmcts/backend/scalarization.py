"""Rewrites operations on very short arrays as operations on their elements.

Under `jax.vmap`, code on scalars is elementwise over the batch, and XLA fuses a long chain of it
into one kernel. An operation across a short axis, such as a count of legal actions, ends the
kernel instead.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jmcts.backend.tracing import TracedFunction, get_array_type, trace_function
from jmcts.utils.pytrees import PyTree

# By default, this covers the vectors that have an entry for each player.
MAX_SPLIT_ELEMENTS = 4

_ELEMENTWISE = frozenset(
    """
    abs add and ceil clamp clz convert_element_type copy cos div eq exp floor ge gt integer_pow
    is_finite le log logistic lt max min mul ne neg not or population_count rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sqrt square sub tanh xor
    """.split()  # noqa: SIM905
)
_REDUCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_sum": lax.add,
}
_NOT_SCALAR = frozenset({"while", "scan", "cond", "dot_general", "conv_general_dilated", "sort"})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _SplitArray:
    elements: tuple[Array, ...]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})


_Value = Array | _SplitArray


def is_scalar_code(function: TracedFunction, max_elements: int) -> bool:
    """Tests whether scalarization can rewrite all of a function.

    Args:
        function: The function.
        max_elements: The size of the longest array that is to be split.

    Returns:
        Whether it is straight-line code with no effects, on arrays of at most that size.
    """
    return all(
        equation.primitive.name not in _NOT_SCALAR
        and not equation.effects
        and all(get_array_type(variable).size <= max_elements for variable in equation.outvars)
        for equation in function.iterate_equations()
    )


def split_arrays(values: PyTree, max_elements: int = MAX_SPLIT_ELEMENTS) -> PyTree:
    """Replaces each short array by a pytree of its elements.

    Args:
        values: A pytree of arrays or of `jax.ShapeDtypeStruct`, split or not.
        max_elements: The size of the longest array that is split.

    Returns:
        A pytree whose leaves hold the same elements in the same order.
    """

    def split_leaf(value: _Value) -> _Value:
        return _split(value) if _is_split(value) or _is_short(value, max_elements) else value

    return jax.tree.map(split_leaf, values, is_leaf=_is_split)


def join_arrays(values: PyTree) -> PyTree:
    """Inverts `split_arrays`.

    Args:
        values: A pytree of arrays, split or not.

    Returns:
        The pytree with no array split.
    """
    return jax.tree.map(_join, values, is_leaf=_is_split)


def scalarize(
    function: Callable[..., PyTree], max_elements: int = MAX_SPLIT_ELEMENTS
) -> Callable[..., PyTree]:
    """Rewrites a function to work on the elements of its short arrays.

    Args:
        function: Any function of pytrees. Operations that have no rewrite stay as they are.
        max_elements: The size of the longest array that is split.

    Returns:
        A function that takes the same arguments, split or not, and returns split results.
    """

    def get_shape(value: _Value) -> jax.ShapeDtypeStruct:
        if isinstance(value, _SplitArray):
            return jax.ShapeDtypeStruct(value.shape, jax.typeof(value.elements[0]).dtype)
        return jax.ShapeDtypeStruct(np.shape(value), jax.typeof(value).dtype)

    def scalarized(*args: PyTree) -> PyTree:
        traced = trace_function(function, *jax.tree.map(get_shape, args, is_leaf=_is_split)).prune()
        leaves = jax.tree.leaves(args, is_leaf=_is_split)
        outputs = _interpret(traced.code.jaxpr, traced.constants, leaves, max_elements)
        return jax.tree.unflatten(traced.code.out_tree, split_arrays(outputs, max_elements))

    return scalarized


def _interpret(
    jaxpr: core.Jaxpr, constants: Sequence[_Value], args: Sequence[_Value], max_elements: int
) -> list[_Value]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def read(atom: core.Var | core.Literal) -> _Value:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        variables = [*equation.invars, *equation.outvars]
        outputs = None
        if equation.primitive.name == "jit":
            inner = equation.params["jaxpr"]
            outputs = _interpret(inner.jaxpr, inner.consts, operands, max_elements)
        elif all(_is_short(get_array_type(variable), max_elements) for variable in variables):
            outputs = _rewrite_equation(equation, operands)
        if outputs is None:
            outputs = _evaluate_equation(jaxpr, equation, operands)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _rewrite_equation(equation: core.JaxprEqn, operands: list[_Value]) -> list[_Value] | None:
    """Returns the results of an operation on short arrays, or None if it has no rewrite."""
    name = equation.primitive.name
    params = equation.params
    shape = get_array_type(equation.outvars[0]).shape if equation.outvars else ()
    if name in _ELEMENTWISE or (
        name == "bitcast_convert_type" and get_array_type(equation.invars[0]).shape == shape
    ):
        columns = [np.broadcast_to(_to_objects(operand), shape).flat for operand in operands]
        elements = [equation.primitive.bind(*row, **params) for row in zip(*columns, strict=True)]
        return [_from_elements(elements, shape)]
    if name in _REDUCTIONS and not shape:
        return [functools.reduce(_REDUCTIONS[name], _to_objects(operands[0]).flat)]
    if name == "iota":
        indices = np.indices(shape, params["dtype"])[params["dimension"]]
        return [_from_elements(list(indices.flat), shape)]
    moved = _move_elements(equation, operands)
    if moved is None:
        return None
    return [_from_elements(list(array.flat), array.shape) for array in moved]


def _evaluate_equation(
    jaxpr: core.Jaxpr, equation: core.JaxprEqn, operands: list[_Value]
) -> list[_Value]:
    variables = {
        atom: _join(operand)
        for atom, operand in zip(equation.invars, operands, strict=True)
        if not isinstance(atom, core.Literal)
    }
    alone = jaxpr.replace(
        constvars=[], invars=list(variables), outvars=equation.outvars, eqns=[equation]
    )
    return jax.core.eval_jaxpr(alone, [], *variables.values())


def _move_elements(equation: core.JaxprEqn, operands: list[_Value]) -> list[np.ndarray] | None:
    """Returns the results of an operation that only rearranges elements, and else None."""
    params = equation.params
    shapes = [get_array_type(variable).shape for variable in equation.outvars]
    arrays = map(_to_objects, operands)
    match equation.primitive.name:
        case "broadcast_in_dim":
            array = next(arrays)
            sizes = dict(zip(params["broadcast_dimensions"], array.shape, strict=True))
            expanded = array.reshape([sizes.get(axis, 1) for axis in range(len(shapes[0]))])
            return [np.broadcast_to(expanded, shapes[0])]
        case "squeeze" | "reshape" if params.get("dimensions") is None or "new_sizes" not in params:
            return [next(arrays).reshape(shapes[0])]
        case "slice":
            strides = params["strides"] or (1,) * len(shapes[0])
            index = tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
            return [next(arrays)[index]] if index else None
        case "concatenate":
            return [np.concatenate(list(arrays), params["dimension"])]
        case "stack":
            return [np.stack(list(arrays), params["axis"])]
        case "unstack":
            parts = np.split(next(arrays), len(shapes), params["axis"])
            return [part.reshape(shapes[0]) for part in parts]
    return None


def _is_split(value: object) -> bool:
    return isinstance(value, _SplitArray)


def _is_short(array: PyTree, max_elements: int) -> bool:
    is_plain = not jnp.issubdtype(getattr(array, "dtype", float), jax.dtypes.extended)
    return is_plain and 0 < math.prod(getattr(array, "shape", ())) <= max_elements


def _split(value: PyTree) -> _Value:
    if isinstance(value, _SplitArray) or not getattr(value, "shape", ()):
        return value
    if isinstance(value, jax.ShapeDtypeStruct):
        element: PyTree = jax.ShapeDtypeStruct((), value.dtype)
        return _SplitArray((element,) * value.size, value.shape)
    flat = value.reshape(-1)
    return _SplitArray(tuple(flat[index] for index in range(value.size)), value.shape)


def _join(value: _Value) -> Array:
    if not isinstance(value, _SplitArray):
        return value
    return jnp.concatenate([jnp.expand_dims(x, 0) for x in value.elements]).reshape(value.shape)


def _from_elements(elements: list[Array], shape: tuple[int, ...]) -> _Value:
    return _SplitArray(tuple(elements), shape) if shape else elements[0]


def _to_objects(value: _Value) -> np.ndarray:
    """Returns a NumPy array whose elements are the scalars of a short array."""
    split = _split(value)
    elements = split.elements if isinstance(split, _SplitArray) else (split,)
    objects = np.empty(len(elements), object)
    for index, element in enumerate(elements):
        objects[index] = element
    return objects.reshape(split.shape if isinstance(split, _SplitArray) else ())
