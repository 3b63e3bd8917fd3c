"""The parameters of an env or a network: the numbers, strings and arrays that it holds."""

import collections
import dataclasses
import enum
import functools
import inspect
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import jax
import numpy as np

from jmcts.training.identity.summaries import fold_columns

# JSON values by attribute path, such as `task.params.gravity`.
Parameters: TypeAlias = dict[str, object]

_MAX_VISITED_VALUES = 5000
_MAX_DEPTH = 8
_MAX_LISTED_ELEMENTS = 32
_MAX_STRING_LENGTH = 1000
_NUM_SUMS = 8
_RELATIVE_TOLERANCE = 1e-6  # a float may be stored in 32 or in 64 bits
# The internals of these packages change between versions.
_OPAQUE_PACKAGES = {"chex", "equinox", "flax", "jax", "jaxlib", "numpy", "optax"}
_IGNORED_ATTRIBUTES = {"_dtypes", "_flax_dataclass", "action_names", "name", "parent", "scope"}
_IGNORED_METHODS = {"__init__", "__post_init__", "__repr__", "__str__", "__eq__", "__hash__"}
_MODE_FLAGS = {"deterministic", "inference", "training", "use_running_average"}
_FUNCTION_PREFIX = "function "


def describe_parameters(
    root: object, *, is_network: bool = False, all_attributes: bool = False
) -> Parameters:
    """Describes the values that an object's behaviour may depend on.

    These are the attributes that its methods mention, class attributes included; whatever those
    contain, closures included; and the upper-case globals that its methods mention.

    Args:
        root: An env or a network.
        is_network: Whether to omit arrays, which are then weights, and the flags for its mode.
        all_attributes: Whether to include the attributes that no method mentions.

    Returns:
        The values by path, breadth first and up to a fixed count. A path has no leading
        underscores. A large value is replaced by a summary.
    """
    mentioned_names, constants = _scan_methods(type(root))
    attributes = {
        name: value
        for name, value in _list_children(root)
        if all_attributes or name in mentioned_names
    }
    queue: collections.deque[tuple[str, object, tuple[int, ...]]] = collections.deque(
        (name.lstrip("_"), value, (id(root),)) for name, value in (constants | attributes).items()
    )
    parameters: Parameters = {}
    for _ in range(_MAX_VISITED_VALUES):
        if not queue:
            break
        path, value, ancestor_ids = queue.popleft()
        is_mode_flag = path.rpartition(".")[2] in _MODE_FLAGS
        if id(value) in ancestor_ids or (is_network and (is_mode_flag or hasattr(value, "shape"))):
            continue
        description = describe_value(value)
        if description is not NotImplemented:
            parameters[path] = description
            continue
        if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
            parameters[path] = _FUNCTION_PREFIX + name
        if len(ancestor_ids) < _MAX_DEPTH:
            queue.extend(
                (f"{path}.{name.lstrip('_')}", child, (*ancestor_ids, id(value)))
                for name, child in _list_children(value)
            )
    return parameters


def describe_value(value: object) -> object:
    """Describes a number, a string or an array, whatever its container and dtype.

    Args:
        value: Any object.

    Returns:
        A JSON value, or `NotImplemented` for any other kind of object.
    """
    if isinstance(value, enum.Enum):
        return describe_value(value.value)
    if value is None or isinstance(value, bool | int):
        return value
    if isinstance(value, bytes):
        return describe_value(value.decode("latin-1"))
    if isinstance(value, str):
        if len(value) <= _MAX_STRING_LENGTH:
            return str(value)
        return {"length": len(value), "crc32": zlib.crc32(value.encode(errors="replace"))}
    if isinstance(value, set | frozenset) and all(map(_is_plain_data, value)):
        return describe_value(sorted(value, key=repr))
    if isinstance(value, range):
        return repr(value)
    if not _is_plain_data(value):
        return NotImplemented
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):  # rows of different lengths, a PRNG key, or a tracer
        return NotImplemented
    if array.dtype.kind in "USc":
        return describe_value(repr(array.tolist()))
    if array.dtype.kind == "O":
        return NotImplemented
    return _describe_array(array)


def compare_parameters(stored: Parameters, current: Parameters) -> tuple[list[str], list[str]]:
    """Compares the paths that both sides have. Any other may have been added or renamed.

    Args:
        stored: The parameters in `run.json`.
        current: Those of the object at hand.

    Returns:
        A message for each value that differs, and one for each function whose name differs. The
        latter may explain another difference, but are not one themselves.
    """
    differences: list[str] = []
    renamed_functions: list[str] = []
    for path, stored_value in stored.items():
        if path not in current or _are_close(stored_value, current[path]):
            continue
        values = (stored_value, current[path])
        is_function = any(str(value).startswith(_FUNCTION_PREFIX) for value in values)
        message = f"{path} is {stored_value!r:.200} in run.json, got {current[path]!r:.200}"
        if any(isinstance(value, dict) for value in values):  # a summary of a large value
            message = f"{path} is not the one in run.json"
        (renamed_functions if is_function else differences).append(message)
    return differences, renamed_functions


def _is_plain_data(value: object) -> bool:
    if isinstance(value, list | tuple):
        return not hasattr(value, "_fields") and all(map(_is_plain_data, value))
    return isinstance(value, str | int | float | np.generic | np.ndarray | jax.Array)


def _describe_array(array: np.ndarray) -> object:
    if array.dtype.kind not in "biu":
        # JSON has neither NaN nor infinity.
        array = np.nan_to_num(array.astype(np.float64), nan=-1e299, posinf=1e300, neginf=-1e300)
    if array.size <= _MAX_LISTED_ELEMENTS:
        return array.tolist()
    values = array.astype(np.float64).reshape(1, -1)
    if np.array_equal(values, np.round(values)):
        return {"shape": list(array.shape), "crc32": zlib.crc32((values + 0).astype("<f8").data)}
    # The sums of each sign have no cancellation, so a relative tolerance suits them.
    signed_parts = np.concatenate([np.maximum(values, 0), np.maximum(-values, 0)])
    return {"shape": list(array.shape), "sums": fold_columns(signed_parts, _NUM_SUMS).tolist()}


def _are_close(stored: object, current: object) -> bool:
    if isinstance(stored, dict) and isinstance(current, dict):
        return stored.keys() == current.keys() and all(
            _are_close(stored[key], current[key]) for key in stored
        )
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(_are_close, stored, current))
    if isinstance(stored, float) and isinstance(current, float):
        return abs(stored - current) <= _RELATIVE_TOLERANCE * abs(stored)
    return stored == current


def _list_children(value: object) -> list[tuple[str, object]]:
    """Returns the named values that a container, a function or another object holds."""
    children: list[tuple[str, object]] = []
    if isinstance(value, Mapping):
        keys = [key for key in value if _is_plain_data(key) or isinstance(key, enum.Enum)]
        return [(str(key), value[key]) for key in keys[:_MAX_VISITED_VALUES]]
    if isinstance(value, list | tuple):
        names = getattr(value, "_fields", map(str, range(_MAX_VISITED_VALUES)))
        return list(zip(names, value, strict=False))
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), *value.keywords.items()]
    if inspect.ismethod(value):
        return [("self", value.__self__)]
    if inspect.isfunction(function := _unwrap_function(value)):
        if not _is_opaque(function):
            children = list(_iterate_captured_values(function))
    elif not isinstance(value, type) and not _is_opaque(type(value)):
        children = list(_iterate_attributes(value))
    return [
        (name, child)
        for name, child in children
        if name not in _IGNORED_ATTRIBUTES and not name.startswith("__") and "cache" not in name
    ]


def _iterate_captured_values(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # A variable that has not been assigned has an empty cell.
            yield name, cell.cell_contents
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is not parameter.empty:
            yield name, parameter.default


def _iterate_attributes(value: object) -> Iterator[tuple[str, object]]:
    attributes: dict[str, object] = {}
    for owner in reversed(type(value).__mro__):
        if _is_opaque(owner) or _is_built_in(owner):
            continue
        for name, attribute in vars(owner).items():
            if inspect.ismemberdescriptor(attribute):  # a slot
                attributes[name] = getattr(value, name, None)
            elif not hasattr(attribute, "__get__") and not name.startswith("_abc"):
                attributes[name] = attribute
    attributes |= getattr(value, "__dict__", {})
    for name, attribute in attributes.items():
        # What jmcts derives from the parameters of its envs may change between releases.
        is_derived = not dataclasses.is_dataclass(value) and isinstance(attribute, bool)
        if not (is_derived and _is_built_in(type(value))):
            yield name, attribute


def _scan_methods(root_class: type) -> tuple[set[str], dict[str, object]]:
    """Returns the names and the global constants in a class's methods and in what they call."""
    functions = [
        _unwrap_function(member)
        for owner in root_class.__mro__
        if not _is_opaque(owner)
        for name, member in vars(owner).items()
        if name not in _IGNORED_METHODS and name != "render"
    ]
    names: set[str] = set()
    constants: dict[str, object] = {}
    scanned_functions = set()
    while functions:
        function = functions.pop()
        if not inspect.isfunction(function) or function in scanned_functions:
            continue
        scanned_functions.add(function)
        if _is_opaque(function):
            continue
        function_names = set(_iterate_names(function.__code__))
        names |= function_names
        if _is_built_in(function):
            continue
        for name in sorted(function_names & function.__globals__.keys()):
            if name.isupper():
                constants[name] = function.__globals__[name]
            functions.append(_unwrap_function(function.__globals__[name]))
    return names, constants


def _iterate_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_names(constant)
        elif isinstance(constant, str):  # perhaps an argument of `getattr`
            yield constant


def _unwrap_function(member: object) -> object:
    """Returns the function inside a property or a decorator such as `jax.jit`."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property):
        member = member.func
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if callable(member) and "__wrapped__" in getattr(member, "__dict__", {}):
        return inspect.unwrap(member)
    return member


def _get_package(definition: object) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def _is_opaque(definition: object) -> bool:
    package = _get_package(definition)
    is_standard = package in sys.stdlib_module_names and definition is not types.SimpleNamespace
    return is_standard or package in _OPAQUE_PACKAGES


def _is_built_in(definition: object) -> bool:
    return _get_package(definition) == "jmcts"
