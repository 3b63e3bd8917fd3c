"""Dataclasses that are pytrees: floats and weights are leaves, and sizes and code are static."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, NamedTuple, TypedDict, TypeVar, Unpack, dataclass_transform

import jax
from jax.tree_util import GetAttrKey, PyTreeDef

from jmcts.utils.cache_keys import make_cache_key
from jmcts.utils.pytrees import PyTree

T = TypeVar("T")

_PART_TYPES: set[type] = set()


class FieldOptions(TypedDict, Generic[T], total=False):
    """The keyword arguments of `dataclasses.field`, except `metadata`."""

    default: T
    default_factory: Callable[[], T]
    init: bool
    repr: bool
    hash: bool | None
    compare: bool
    kw_only: bool


def static(**options: Unpack[FieldOptions[T]]) -> T:
    """Declares a field of a `part` that is a compile-time constant, such as a size.

    Args:
        **options: Passed to `dataclasses.field`.

    Returns:
        The field specifier.
    """
    return _make_field({"static": True}, options)


def plugin(method: str, **options: Unpack[FieldOptions[T]]) -> T:
    """Declares a field of a `part` that holds a user's object: a pytree or a plain instance.

    The object's arrays and floats are leaves if it is a pytree. Its ints, strings and functions
    are static, and so is a plain instance.

    Args:
        method: The name of a method that identifies the object, such as `"step"` for an env.
        **options: Passed to `dataclasses.field`.

    Returns:
        The field specifier.
    """
    return _make_field({"method": method}, options)


def _make_field(metadata: dict[str, object], options: FieldOptions[T]) -> T:
    make_field: Callable[..., T] = dataclasses.field
    return make_field(metadata=metadata, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, plugin, dataclasses.field))
def part(cls: type[T]) -> type[T]:
    """Makes a class a frozen dataclass and a pytree, whose leaves change without recompilation.

    `__post_init__` runs when a user constructs an instance, and not when JAX unflattens one.

    >>> @part
    ... class Sampler:
    ...     temperature: float = 1.0
    ...     max_steps: int = static(default=5)
    >>> jax.tree.leaves(Sampler())
    [1.0]

    Args:
        cls: A class with annotated fields. Each is a pytree child unless declared with `static`.

    Returns:
        The same class, registered as a pytree.
    """
    cls = dataclasses.dataclass(frozen=True)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    static_names = [field.name for field in fields if field.metadata.get("static")]
    child_fields = [field for field in fields if field.name not in static_names]
    child_names = [field.name for field in child_fields]
    child_methods = [field.metadata.get("method") for field in child_fields]
    child_keys = [GetAttrKey(name) for name in child_names]

    def flatten(instance: T) -> tuple[list[PyTree], _AuxiliaryData]:
        children = []
        plugin_structures = []
        for name, method in zip(child_names, child_methods, strict=True):
            child, plugin_structure = _split_field(getattr(instance, name), method)
            children.append(child)
            plugin_structures.append(plugin_structure)
        static_values = tuple(getattr(instance, name) for name in static_names)
        return children, (static_values, tuple(plugin_structures))

    def flatten_with_keys(instance: T) -> tuple[list[tuple[GetAttrKey, PyTree]], _AuxiliaryData]:
        children, auxiliary_data = flatten(instance)
        return list(zip(child_keys, children, strict=True)), auxiliary_data

    def unflatten(auxiliary_data: _AuxiliaryData, children: Iterable[PyTree]) -> T:
        static_values, plugin_structures = auxiliary_data
        child_values = map(_join_field, children, plugin_structures)
        instance = object.__new__(cls)
        vars(instance).update(zip(static_names, static_values, strict=True))
        vars(instance).update(zip(child_names, child_values, strict=True))
        return instance

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    _PART_TYPES.add(cls)
    return cls


class _Snapshot:
    """A hashable copy of an object: equal objects compile once, and a mutated one recompiles."""

    def __init__(self, value: object) -> None:
        self._is_opaque = callable(value) or not hasattr(value, "__dict__")
        if self._is_opaque:
            self._value = value
            self._key: object = make_cache_key(value)
            return
        self._value = copy.copy(value)
        self._key = (type(value), _make_content_key(vars(value)))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Snapshot) and self._key == other._key

    def restore_value(self) -> object:
        """Returns a fresh copy, so that the caller cannot mutate the snapshot."""
        return self._value if self._is_opaque else copy.copy(self._value)


def _make_content_key(value: object) -> Hashable:
    """Keeps the order of a dictionary, whose keys JAX would sort or refuse to sort."""
    if isinstance(value, dict):
        return tuple((key, _make_content_key(item)) for key, item in value.items())
    leaves, treedef = jax.tree.flatten(value, is_leaf=lambda node: isinstance(node, dict))
    return treedef, tuple(
        _make_content_key(leaf) if isinstance(leaf, dict) else make_cache_key(leaf)
        for leaf in leaves
    )


class _PluginStructure(NamedTuple):
    """The static half of a `plugin` field."""

    treedef: PyTreeDef
    snapshots: tuple[_Snapshot | None, ...]  # for each leaf; None if the leaf is dynamic


# The values of the static fields, and the static half of each other field.
_AuxiliaryData = tuple[tuple[Hashable, ...], tuple[_PluginStructure | None, ...]]


def _split_field(value: PyTree, method: str | None) -> tuple[PyTree, _PluginStructure | None]:
    """Splits a field's value into its dynamic half and, if it has one, its static half."""
    if method is None or value is None or type(value) in _PART_TYPES:
        return value, None
    leaves, treedef = jax.tree.flatten(value)
    snapshots = tuple(_Snapshot(leaf) if _is_static(leaf, method) else None for leaf in leaves)
    if not any(snapshots):
        return value, None
    dynamic_leaves = [
        leaf for leaf, snapshot in zip(leaves, snapshots, strict=True) if snapshot is None
    ]
    return dynamic_leaves, _PluginStructure(treedef, snapshots)


def _is_static(leaf: object, method: str) -> bool:
    return isinstance(leaf, int | str) or callable(leaf) or hasattr(leaf, method)


def _join_field(child: PyTree, structure: _PluginStructure | None) -> PyTree:
    """Inverts `_split_field`."""
    if structure is None:
        return child
    dynamic_leaves = iter(child)
    return structure.treedef.unflatten(
        next(dynamic_leaves) if snapshot is None else snapshot.restore_value()
        for snapshot in structure.snapshots
    )
