"""Functions that are traced once and then replayed.

A traced function is a pytree whose leaves are the arrays that it closed over. So the search can
batch over a user's closure, inspect its operations, and never call it twice.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar, cast

import jax
import numpy as np
from jax import Array
from jax._src.core import NamedAxisEffect
from jax.extend import core
from jax.interpreters import partial_eval

from jmcts.utils.cache_keys import make_cache_key
from jmcts.utils.pytrees import PyTree

T = TypeVar("T")

# NumPy constants up to this size are part of the code, so that XLA can fold them.
_MAX_INLINED_ELEMENTS = 4096
# What a trace under a mesh adds, without an effect on any value.
_MESH_CASTS = frozenset({"reshard", "pvary"})
_MESH_PARAMETER_SUFFIXES = ("sharding", "shardings", "mesh")


@dataclasses.dataclass(frozen=True, eq=False)
class HashableJaxpr:
    """A jaxpr that compares equal to any other trace of the same computation.

    Attributes:
        jaxpr: The operations.
        out_tree: The structure of the results.
        inlined_constants: For each constant, its value if it is part of the code, and else None.
    """

    jaxpr: core.Jaxpr
    out_tree: jax.tree_util.PyTreeDef
    inlined_constants: tuple[np.ndarray | None, ...]

    @functools.cached_property
    def key(self) -> Hashable:
        """All that determines the computation, as nested tuples."""
        constants = tuple(map(make_cache_key, self.inlined_constants))
        return _make_jaxpr_key(self.jaxpr), self.out_tree, constants

    @property
    def mesh_independent_key(self) -> Hashable:
        """Like `key`, but equal for traces of one function under different meshes."""
        constants = tuple(map(make_cache_key, self.inlined_constants))
        return _make_jaxpr_key(self.jaxpr, ignores_mesh=True), self.out_tree, constants

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, HashableJaxpr) and self.key == other.key)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """A function that is fixed to the argument shapes with which it was traced.

    Attributes:
        captured: The arrays of its closure that are not part of `code`.
        code: Its operations.
    """

    captured: list[Array]
    code: HashableJaxpr = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: PyTree) -> PyTree:
        """Returns the function's results for `args`."""
        outputs = jax.core.eval_jaxpr(self.code.jaxpr, self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(self.code.out_tree, outputs)

    @property
    def constants(self) -> list[PyTree]:
        """The values of all constants of the jaxpr."""
        captured = iter(self.captured)
        return [next(captured) if value is None else value for value in self.code.inlined_constants]

    @property
    def output_shapes(self) -> PyTree:
        """The results, with a `jax.ShapeDtypeStruct` for each array."""
        types = map(get_array_type, self.code.jaxpr.outvars)
        shapes = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types]
        return jax.tree.unflatten(self.code.out_tree, shapes)

    def prune(self) -> "TracedFunction":
        """Returns the function without the operations that no result depends on."""
        all_outputs = [True] * len(self.code.jaxpr.outvars)
        jaxpr, is_kept, _ = partial_eval.dce_jaxpr_consts(
            self.code.jaxpr, all_outputs, instantiate=True
        )
        constants = list(itertools.compress(self.constants, is_kept))
        return _wrap_jaxpr(jaxpr, constants, self.code.out_tree)

    def get_used_inputs(self) -> list[bool]:
        """Returns, for each leaf of the arguments, whether any result depends on it."""
        all_outputs = [True] * len(self.code.jaxpr.outvars)
        return partial_eval.dce_jaxpr_consts(self.code.jaxpr, all_outputs)[2]

    def iterate_equations(self) -> Iterator[core.JaxprEqn]:
        """Iterates over the operations of a jaxpr, those in nested loops and calls included.

        Args:

        Yields:
            Each operation.
        """
        return iterate_equations(self.code.jaxpr)


def trace_function(function: Callable[..., PyTree], *examples: PyTree) -> TracedFunction:
    """Traces a function.

    Args:
        function: A function of pytrees of arrays. It may close over tracers.
        *examples: Pytrees with the shapes and dtypes of its arguments.

    Returns:
        The traced function.
    """
    # The lambda defeats JAX's trace cache, which would hide a change in the closure.
    traced, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
    return _wrap_jaxpr(traced.jaxpr, traced.consts, jax.tree.structure(shapes))


def capture_as_data(values: T) -> Callable[[], T]:
    """Keeps scalar arrays out of the code of a traced function, which would otherwise inline them.

    Args:
        values: A pytree that a function is going to close over.

    Returns:
        A function that gives `values`, to be called during tracing.
    """

    def is_concrete_scalar(leaf: object) -> bool:
        return isinstance(leaf, Array) and not isinstance(leaf, jax.core.Tracer) and not leaf.ndim

    def unbox(leaf: PyTree, box: PyTree) -> PyTree:
        return box[0] if is_concrete_scalar(leaf) else box

    boxes = jax.tree.map(lambda leaf: leaf[None] if is_concrete_scalar(leaf) else leaf, values)
    return lambda: jax.tree.map(unbox, values, boxes)


def iterate_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Iterates over the operations of a jaxpr, those in nested loops and calls included.

    Args:
        jaxpr: The jaxpr.

    Yields:
        Each operation.
    """
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from iterate_equations(inner)


def get_array_type(variable: core.Var | core.Literal) -> jax.core.ShapedArray:
    """Reads the type of a value in a jaxpr.

    Args:
        variable: An operand or a result.

    Returns:
        Its shape and dtype.
    """
    return cast(jax.core.ShapedArray, variable.aval)


def get_axis_names(jaxpr: core.Jaxpr) -> frozenset[Hashable]:
    """Finds the named axes that a jaxpr's collectives use, and that it does not bind itself.

    Args:
        jaxpr: The jaxpr.

    Returns:
        The names of axes of an enclosing `jax.vmap` or `jax.shard_map`.
    """
    return frozenset(effect.name for effect in jaxpr.effects if isinstance(effect, NamedAxisEffect))


def _wrap_jaxpr(
    jaxpr: core.Jaxpr, constants: Sequence[PyTree], out_tree: jax.tree_util.PyTreeDef
) -> TracedFunction:
    inlined = tuple(
        value if isinstance(value, np.ndarray) and value.size <= _MAX_INLINED_ELEMENTS else None
        for value in constants
    )
    captured = list(itertools.compress(constants, (value is None for value in inlined)))
    return TracedFunction(captured, HashableJaxpr(jaxpr, out_tree, inlined))


def _make_jaxpr_key(jaxpr: core.Jaxpr, *, ignores_mesh: bool = False) -> Hashable:
    indices = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    aliases: dict[core.Var, Hashable] = {}

    def make_atom_key(atom: core.Var | core.Literal) -> Hashable:
        array_type = get_array_type(atom)
        type_key = (array_type.shape, array_type.dtype) if ignores_mesh else array_type
        if isinstance(atom, core.Literal):
            return type_key, np.asarray(atom.val).tobytes()
        return aliases.get(atom) or (type_key, indices.setdefault(atom, len(indices)))

    def make_equation_key(equation: core.JaxprEqn) -> Hashable:
        params = equation.params
        if equation.primitive.name.startswith(("custom_jvp", "custom_vjp")):
            # Their derivative rules are new objects at each trace, and a search never uses them.
            params = {name: value for name, value in params.items() if name == "call_jaxpr"}
        param_keys = tuple(
            (name, _make_param_key(value, ignores_mesh))
            for name, value in params.items()
            # A nested `jit` records the devices of `jax.set_mesh`, but runs on its caller's.
            if name != "ctx_mesh" and not (ignores_mesh and name.endswith(_MESH_PARAMETER_SUFFIXES))
        )
        atom_keys = tuple(map(make_atom_key, [*equation.invars, *equation.outvars]))
        return equation.primitive, param_keys, atom_keys

    input_keys = tuple(map(make_atom_key, list(indices)))
    equation_keys = []
    for equation in jaxpr.eqns:
        if ignores_mesh and equation.primitive.name in _MESH_CASTS:
            aliases[equation.outvars[0]] = make_atom_key(equation.invars[0])
        else:
            equation_keys.append(make_equation_key(equation))
    return input_keys, tuple(equation_keys), tuple(map(make_atom_key, jaxpr.outvars))


def _make_param_key(value: object, ignores_mesh: bool) -> Hashable:
    if isinstance(value, core.ClosedJaxpr):
        jaxpr_key = _make_jaxpr_key(value.jaxpr, ignores_mesh=ignores_mesh)
        return jaxpr_key, tuple(map(make_cache_key, value.consts))
    if isinstance(value, core.Jaxpr):
        return _make_jaxpr_key(value, ignores_mesh=ignores_mesh)
    if isinstance(value, tuple | list):
        return tuple(_make_param_key(item, ignores_mesh) for item in value)
    return make_cache_key(value)
