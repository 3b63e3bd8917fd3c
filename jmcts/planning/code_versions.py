"""Tells apart objects that compare equal but compute different things.

`jax.jit` keys its cache by the structure of its arguments. A user's code can also read nested or
class attributes, globals and closures, which no comparison of objects sees. So that code is traced
when a search is built, and the trace becomes a part of the search's structure.
"""

import types
import weakref
from collections.abc import Callable, Hashable

import jax
import numpy as np

from jmcts.backend.isolation import EMPTY_MESH, trace_isolated
from jmcts.utils.cache_keys import make_cache_key
from jmcts.utils.pytrees import PyTree

# What these packages define reads no mutable state apart from its arguments.
_TRUSTED_PACKAGES = ("jmcts", "pgx", "gymnax")
_DATA_TYPES = (
    *(types.NoneType, int, float, str),
    *(jax.Array, np.ndarray, np.generic, np.dtype, jax.tree_util.PyTreeDef),
)


class CodeVersion:
    """A token that compares by identity, in constant time. Equal traces share one."""

    def __init__(self, trace_key: Hashable) -> None:
        self._trace_key = trace_key

    def __repr__(self) -> str:
        return f"<code version {id(self):x}>"

    def __reduce__(self) -> tuple[type["CodeVersion"], tuple[None]]:
        return CodeVersion, (None,)  # A trace cannot be pickled, and a copy may come to differ.

    def retire(self) -> None:
        """Stops sharing this token, because a program of other code may be cached under it."""
        if _versions.get(self._trace_key) is self:
            del _versions[self._trace_key]


_versions: weakref.WeakValueDictionary[Hashable, CodeVersion] = weakref.WeakValueDictionary()


def get_code_version(function: Callable[[PyTree], PyTree], argument: PyTree) -> CodeVersion:
    """Identifies what a function computes now.

    Args:
        function: A function of `argument` that returns a pytree, such as of `TracedFunction`s.
        argument: A pytree. The values of its leaves do not matter.

    Returns:
        The token of the trace. If tracing fails, a new one: the call that needs the function then
        raises the error, or succeeds with the arguments that it has under `jax.vmap`.
    """
    try:
        shapes = jax.tree.map(_describe_leaf, argument)
        # A search may be built under one mesh and called under another.
        traced = trace_isolated(function, shapes, mesh=EMPTY_MESH)
    except Exception:
        return CodeVersion(None)
    trace_key = traced.code, tuple(map(make_cache_key, traced.captured))
    return _versions.setdefault(trace_key, CodeVersion(trace_key))


def has_user_code(value: object) -> bool:
    """Tests whether an object holds functions or instances from outside the trusted packages.

    Args:
        value: Any object.

    Returns:
        False only if the object's behaviour is determined by its own attributes.
    """
    pending = [value]
    visited_ids = set()
    while pending:
        member = pending.pop()
        if id(member) in visited_ids or isinstance(member, _DATA_TYPES):
            continue
        visited_ids.add(id(member))
        package = str(getattr(member, "__module__", None)).partition(".")[0]
        if type(member) not in (tuple, list, dict) and package not in _TRUSTED_PACKAGES:
            return True
        if isinstance(member, tuple | list | dict):
            pending.extend(member.values() if isinstance(member, dict) else member)
        elif not isinstance(member, type):
            pending.extend(getattr(member, "__dict__", {}).values())
            pending.append(getattr(member, "__self__", None))
    return False


def _describe_leaf(leaf: PyTree) -> jax.ShapeDtypeStruct:
    """Drops the weak type, so that a Python float and a float32 array give one trace."""
    array_type = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(array_type.shape, array_type.dtype)
