"""Cache keys for arbitrary objects."""

import dataclasses
from collections.abc import Hashable

import jax
import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class _IdentityKey:
    """Compares by identity. It references `target`, so the id is not reused while it is cached."""

    target: object

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and self.target is other.target


def make_cache_key(value: object) -> Hashable:
    """Makes a cache key for any object, hashable or not.

    Args:
        value: The object.

    Returns:
        A key that compares by content for NumPy arrays, sets and hashable objects, and by
        identity for JAX arrays and other unhashable objects.
    """
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, jax.Array):
        return _IdentityKey(value)
    try:
        hash(value)
    except TypeError:
        return _IdentityKey(value)
    return type(value), value
