"""Finds randomness that does not come from the key of `env.step`.

A search samples such a transition once and takes it for the only one. With a key in the state, it
even sees the very outcome that the real episode is going to have.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jmcts.backend.tracing import TracedFunction, trace_function
from jmcts.core.env import Env, State
from jmcts.search.spec import RNG_SHAPE
from jmcts.utils.pytrees import Shaped

# Each use of `jax.random` or `Stream` starts with one of these.
_RANDOM_PRIMITIVES = ("random_seed", "random_wrap", "random_unwrap", "random_bits", "threefry2x32")
_STATEFUL_PRIMITIVES = ("io_callback", "rng_uniform")
_PURE_CALLBACK = "pure_callback"
_REMEDY = (
    "sample from the key argument of `step`, or set `is_deterministic = True` on the env if equal "
    "states and actions must always give equal results"
)


class _Source(NamedTuple):
    """Something that a value depends on."""

    kind: str  # "key" of the step, state "leaf", "sample" seeded by a leaf, or a primitive's name
    leaf_index: int = -1


_Sources = frozenset[_Source]
_STEP_KEY = _Source("key")


def find_hidden_randomness(
    env: Env, state: State, expand: TracedFunction, query: TracedFunction
) -> str | None:
    """Refuses an env that is certainly random without its key, and reports one that may be.

    Args:
        env: The env. If it has `is_deterministic = True`, nothing is checked.
        state: One state, for its shapes and dtypes.
        expand: `TracedModel.expand`.
        query: The env's other methods, as a function of the state.

    Returns:
        The possible source of randomness, which rules out proofs, or None if there is none.

    Raises:
        ValueError: If a result depends on a PRNG key in the state, or on `io_callback`.
    """
    if getattr(env, "is_deterministic", False) is True:
        return None
    leaves = jax.tree.leaves(state)
    names = [f"state{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(state)]
    sources = _find_output_sources(leaves, expand, query)
    for name in _STATEFUL_PRIMITIVES:
        if _Source(name) in sources:
            raise ValueError(f"the env's results depend on {name}, which may be random; {_REMEDY}")

    seed_indices = sorted(source.leaf_index for source in sources if source.kind == "sample")
    for index in seed_indices:
        if has_key_type(leaves[index]):
            raise ValueError(
                f"{names[index]} is a PRNG key, so a search could predict chance events; {_REMEDY}"
            )
    if seed_indices:
        # A leaf that starts as a constant only indexes a fixed table of pseudorandom numbers.
        init = trace_function(env.init, jax.random.key(0))
        initial_sources = _propagate(init.code.jaxpr, [frozenset([_STEP_KEY])])
        for index in seed_indices:
            if _STEP_KEY in initial_sources[index]:
                return f"random numbers that {names[index]} seeds"
    return "a host callback" if _Source(_PURE_CALLBACK) in sources else None


def has_key_type(leaf: Shaped) -> bool:
    """Tests whether an array could be a PRNG key, or several.

    Args:
        leaf: The array.

    Returns:
        Whether it is a typed key, or has the dtype and the last axis of a raw one.
    """
    is_raw_key = leaf.dtype == np.uint32 and leaf.shape[-1:] == (2,)
    return is_raw_key or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _find_output_sources(
    leaves: Sequence[Shaped], expand: TracedFunction, query: TracedFunction
) -> _Sources:
    """Returns all that the env's results depend on, apart from keys that only advance."""
    leaf_sources = [frozenset([_Source("leaf", index)]) for index in range(len(leaves))]
    key_sources = [frozenset([_STEP_KEY])] * len(RNG_SHAPE)
    outputs = _propagate(expand.code.jaxpr, [*key_sources, *leaf_sources, frozenset()])
    for index, leaf in enumerate(leaves):  # The next state's leaves are the first outputs.
        if has_key_type(leaf):
            outputs[index] -= {_Source("sample", index)}
    return frozenset().union(*outputs, *_propagate(query.code.jaxpr, leaf_sources))


def _propagate(jaxpr: core.Jaxpr, inputs: Sequence[_Sources]) -> list[_Sources]:
    """Returns the sources of each output, given those of the last inputs."""
    sources = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

    def read(atom: core.Var | core.Literal) -> _Sources:
        return frozenset() if isinstance(atom, core.Literal) else sources.get(atom, frozenset())

    for equation in jaxpr.eqns:
        outputs = _propagate_equation(equation, [read(atom) for atom in equation.invars])
        sources.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _propagate_equation(equation: core.JaxprEqn, inputs: Sequence[_Sources]) -> list[_Sources]:
    name = equation.primitive.name
    output_count = len(equation.outvars)
    combined: _Sources = frozenset().union(*inputs)
    if name in _RANDOM_PRIMITIVES and _STEP_KEY not in combined:
        combined |= {_Source("sample", index) for kind, index in combined if kind == "leaf"}
    elif name in (*_STATEFUL_PRIMITIVES, _PURE_CALLBACK):
        combined |= {_Source(name)}

    # Calls, branches and loop bodies all take the equation's last inputs.
    inner_outputs = [_propagate(inner, inputs) for inner in core.jaxprs_in_params(equation.params)]
    if len(inner_outputs) == 1 and name != "scan" and len(inner_outputs[0]) == output_count:
        return inner_outputs[0]
    # A condition or an earlier iteration can pass anything to any output.
    for outputs in inner_outputs:
        combined = combined.union(*outputs)
    return [combined] * output_count
