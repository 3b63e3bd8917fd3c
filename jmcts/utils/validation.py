"""Argument checks. Each error names the parameter, the actual value and the expected one."""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from jmcts.utils.pytrees import PyTree, Shaped

MAX_SIMULATIONS = 2**24  # in one call
MAX_VISITS = 2**30  # to a root, over all the searches that continue its tree

# For each target dtype of `validate_array`: its description, and the dtypes that may be cast to it.
_CASTABLE_DTYPES: dict[DTypeLike, tuple[str, tuple[DTypeLike, ...]]] = {
    jnp.bool_: ("bool", (jnp.bool_,)),
    jnp.int32: ("an integer", (jnp.integer,)),
    jnp.float32: ("a real number", (jnp.floating, jnp.integer, jnp.bool_)),
}


def validate_int(name: str, value: object, *, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
    """Checks an integer that must be known before tracing.

    Args:
        name: The parameter's name, for the error message.
        value: A Python or NumPy integer, or a concrete integer array of shape [].
        minimum: The inclusive lower bound.
        maximum: The inclusive upper bound.

    Returns:
        `value` as a Python int.

    Raises:
        TypeError: If `value` is not an integer, or is a bool or a tracer.
        ValueError: If `value` is out of bounds.
    """
    if isinstance(value, np.ndarray | Array) and not isinstance(value, jax.core.Tracer):
        value = value.tolist()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python int, got {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {value}")
    return int(value)


@overload
def validate_float(
    name: str, value: float, *, minimum: float = ..., above: float = ..., maximum: float = ...
) -> float: ...


@overload
def validate_float(
    name: str, value: object, *, minimum: float = ..., above: float = ..., maximum: float = ...
) -> float | Array: ...


def validate_float(
    name: str,
    value: object,
    *,
    minimum: float = -math.inf,
    above: float = -math.inf,
    maximum: float = math.inf,
) -> float | Array:
    """Checks a finite real number, or an array of them. The bounds of a tracer are not checked.

    Args:
        name: The parameter's name, for the error message.
        value: A number, an array or a tracer.
        minimum: The inclusive lower bound.
        above: The exclusive lower bound.
        maximum: The inclusive upper bound.

    Returns:
        A Python float if `value` is a concrete scalar, and otherwise a float32 array.

    Raises:
        TypeError: If `value` is neither a number nor an array, or is a bool.
        ValueError: If an element is not finite or is out of bounds.
    """
    if isinstance(value, jax.core.Tracer):
        return jnp.asarray(value, jnp.float32)
    if isinstance(value, bool) or not isinstance(value, numbers.Real | np.ndarray | Array):
        raise TypeError(f"{name} must be a number, got {value!r}")
    values = np.asarray(value, np.float64)
    for is_satisfied, requirement in (
        (np.isfinite(values), "finite"),
        (values >= minimum, f"at least {minimum:g}"),
        (values > above, f"above {above:g}"),
        (values <= maximum, f"at most {maximum:g}"),
    ):
        if not is_satisfied.all():
            raise ValueError(f"{name} must be {requirement}, got {value}")
    return jnp.asarray(value, jnp.float32) if values.ndim else float(values)


def validate_field(
    instance: object, validator: Callable[..., object], name: str, **bounds: float
) -> None:
    """Replaces a field of a frozen dataclass by its validated value.

    Args:
        instance: The dataclass instance, during its `__post_init__`.
        validator: `validate_int` or `validate_float`.
        name: The field's name.
        **bounds: Passed to `validator`.

    Raises:
        TypeError: If `validator` rejects the field's type.
        ValueError: If `validator` rejects the field's value.
    """
    object.__setattr__(instance, name, validator(name, getattr(instance, name), **bounds))


def require_attributes(name: str, value: object, required: Iterable[str]) -> None:
    """Checks that an object implements a protocol.

    Args:
        name: The parameter's name, for the error message.
        value: The object.
        required: The names of the attributes that it must have.

    Raises:
        TypeError: If `value` is a class and not an instance, or lacks an attribute.
    """
    if isinstance(value, type):
        raise TypeError(f"{name} is the class {value.__name__}; pass {value.__name__}() instead")
    missing = [attribute for attribute in required if not hasattr(value, attribute)]
    if missing:
        raise TypeError(f"{name} is a {type(value).__name__}, which lacks {', '.join(missing)}")


def validate_array(name: str, value: object, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Checks an array's shape and kind of dtype, and casts it.

    Args:
        name: The parameter's name, for the error message.
        value: Anything that `jnp.asarray` accepts.
        shape: The expected shape.
        dtype: `jnp.bool_`, which accepts bools; `jnp.int32`, which accepts integers; or
            `jnp.float32`, which accepts floats, integers and bools.

    Returns:
        `value` as an array of `dtype`.

    Raises:
        TypeError: If `value` is not an array, or `dtype` does not accept its dtype.
        ValueError: If `value` has another shape.
    """
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is a {type(value).__name__}, expected shape {shape}") from None
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    description, castable_dtypes = _CASTABLE_DTYPES[dtype]
    if not any(jnp.issubdtype(array.dtype, castable) for castable in castable_dtypes):
        raise TypeError(f"{name} has dtype {array.dtype}, expected {description}")
    return jax.lax.convert_element_type(array, dtype)


def require_same_shapes(name: str, value: PyTree, example: PyTree, *, hint: str = "") -> None:
    """Checks that a pytree has the structure and the shapes of another.

    Args:
        name: The parameter's name, for the error message.
        value: The pytree to check.
        example: A pytree of arrays, or of descriptions of arrays.
        hint: Text to append to the error message.

    Raises:
        TypeError: If the structures differ.
        ValueError: If a leaf's shape differs.
    """
    structure: object = jax.tree.structure(value)
    expected_structure = jax.tree.structure(example)
    if structure != expected_structure:
        raise TypeError(
            f"{name} has the structure {structure}, expected {expected_structure}{hint}"
        )
    leaves = jax.tree.leaves_with_path(value)
    for (path, leaf), example_leaf in zip(leaves, jax.tree.leaves(example), strict=True):
        if np.shape(leaf) != np.shape(example_leaf):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has shape {np.shape(leaf)}, "
                f"expected {np.shape(example_leaf)}{hint}"
            )


def cast_like(name: str, value: PyTree, example: PyTree) -> PyTree:
    """Checks that a pytree has the structure, shapes and dtypes of another.

    Python numbers and the 64-bit defaults of `jax_enable_x64` are cast, because the user did not
    choose their dtype. No float is cast to an integer, and nothing is cast to bool.

    Args:
        name: The parameter's name, for the error message.
        value: The pytree to check.
        example: A pytree of arrays, or of descriptions of arrays.

    Returns:
        `value`, with the dtypes of `example`.

    Raises:
        TypeError: If the structures differ, or a leaf's dtype differs and may not be cast.
        ValueError: If a leaf's shape differs.
    """
    require_same_shapes(name, value, example)

    def cast_leaf(path: KeyPath, leaf: object, example_leaf: Shaped) -> Array:
        array = jnp.asarray(leaf)
        expected_dtype = example_leaf.dtype
        if array.dtype == expected_dtype:
            return array
        has_default_dtype = jax.typeof(array).weak_type or array.dtype in (np.int64, np.float64)
        is_float = jnp.issubdtype(array.dtype, jnp.floating)
        would_truncate = is_float and not jnp.issubdtype(expected_dtype, jnp.floating)
        if not has_default_dtype or would_truncate or expected_dtype == jnp.bool_:
            leaf_name = name + jax.tree_util.keystr(path)
            raise TypeError(f"{leaf_name} has dtype {array.dtype}, expected {expected_dtype}")
        return array.astype(expected_dtype)

    return jax.tree.map_with_path(cast_leaf, value, example)


def validate_key(name: str, value: Array) -> Array:
    """Checks a PRNG key, or an array of keys.

    Args:
        name: The parameter's name, for the error message.
        value: Typed keys from `jax.random.key`, or raw keys from `jax.random.PRNGKey`.

    Returns:
        Typed keys.

    Raises:
        TypeError: If `value` is neither.
    """
    dtype = getattr(value, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return value
    if dtype == np.uint32 and value.ndim:
        return jax.random.wrap_key_data(value)
    raise TypeError(f"{name} must come from jax.random.key, got {type(value).__name__} {dtype}")
