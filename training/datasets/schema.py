"""The names, shapes and dtypes that a dataset's columns must have for an env."""

import json
from collections.abc import Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jmcts
from jmcts.training.datasets.dataset import flatten_columns, format_env_description
from jmcts.training.identity.observations import trace_observation
from jmcts.training.identity.parameters import compare_parameters
from jmcts.utils.pytrees import PyTree, Shaped

# The shape and dtype of one row of each column.
RowTypes: TypeAlias = dict[str, jax.ShapeDtypeStruct]

_UNUSED_COLUMNS = ("player",)
_DTYPE_KINDS: tuple[DTypeLike, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


class Schema:
    """The columns that an env's datasets may have.

    Args:
        env: The env, which must have `observe`.

    Attributes:
        observation_structure: The structure of an observation.
        observation_names: The column of each of its leaves.
    """

    def __init__(self, env: jmcts.Env) -> None:
        observation = trace_observation(env)
        observation_types = flatten_columns({"observation": observation})
        self.observation_structure: PyTree = jax.tree.structure(observation)
        self.observation_names = list(observation_types)
        self._env_description = format_env_description(env)
        self._num_players = int(env.num_players)
        action_shape = (int(env.num_actions),)
        self._row_types: RowTypes = observation_types | {
            "legal": jax.ShapeDtypeStruct(action_shape, np.bool_),
            "value": jax.ShapeDtypeStruct((self._num_players,), np.float32),
            "policy": jax.ShapeDtypeStruct(action_shape, np.float32),
            "q": jax.ShapeDtypeStruct(action_shape, np.float32),
            "visited": jax.ShapeDtypeStruct(action_shape, np.bool_),
            "action": jax.ShapeDtypeStruct((), np.int32),
            "episode": jax.ShapeDtypeStruct((), np.int64),
        }

    def check_env(self, origin: str, env_description: str | None) -> None:
        """Checks that positions are from this env, if their env is known.

        Args:
            origin: The name of their file or argument, for the error message.
            env_description: The result of `format_env_description` for their env, or None.

        Raises:
            ValueError: If the env has another name or size, or a parameter with another value.
        """
        if env_description in (None, self._env_description):
            return
        expected = json.loads(self._env_description)
        try:
            stored = dict(json.loads(str(env_description)))
        except (ValueError, TypeError):
            raise ValueError(f"{origin} is damaged: its env is {env_description!r:.200}") from None
        for name, value in stored.items():
            differences, _ = compare_parameters({name: value}, expected)
            if differences:
                raise ValueError(
                    f"{origin} is from another env: its {name} is {value!r:.200}, "
                    f"expected {expected[name]!r:.200}"
                )

    def infer_row_types(self, origin: str, arrays: Mapping[str, Shaped]) -> RowTypes:
        """Determines a dataset's columns from its first part.

        Args:
            origin: The name of the file or argument, for the error message.
            arrays: Its arrays, or descriptions of them.

        Returns:
            The types in which the columns are read.

        Raises:
            ValueError: If an array is unknown, or a leaf of the observation is missing.
        """
        for name in self.observation_names:
            _require_column(origin, arrays, name, self._row_types[name])
        row_types = {name: value for name, value in self._row_types.items() if name in arrays}
        for name, array in arrays.items():
            if is_extra(name):
                # A dtype that is no number is left for `count_rows` to reject.
                dtype = array.dtype if _get_kind(array.dtype) else np.dtype(np.float32)
                dtype = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
                row_types[name] = jax.ShapeDtypeStruct(array.shape[1:], dtype)
            elif name not in (*row_types, *_UNUSED_COLUMNS):
                raise ValueError(
                    f"{origin} has the unknown array {name!r}, expected only "
                    f"{', '.join([*self._row_types, *_UNUSED_COLUMNS])} and extras"
                )
        if "value" in arrays and len(arrays["value"].shape) == 1 and self._num_players <= 2:
            row_types["value"] = jax.ShapeDtypeStruct((), np.float32)
        return row_types


def is_extra(name: str) -> bool:
    """Tests whether a column is one of the user's own targets.

    Args:
        name: The column's name.

    Returns:
        Whether it is a leaf of `extras`.
    """
    return name.partition("/")[0] == "extras"


def count_rows(origin: str, arrays: Mapping[str, Shaped], row_types: RowTypes) -> int:
    """Checks that a part of a dataset has the expected columns, with one number of rows.

    Args:
        origin: The name of the file or argument, for the error message.
        arrays: Its arrays, or descriptions of them.
        row_types: The dataset's columns.

    Returns:
        The number of rows.

    Raises:
        TypeError: If an array's dtype cannot be converted to its column's.
        ValueError: If an array is missing or unexpected, or has the wrong shape.
    """
    if unexpected_names := sorted(arrays.keys() - row_types.keys() - set(_UNUSED_COLUMNS)):
        raise ValueError(
            f"{origin} has {unexpected_names[0]}, which the dataset's first part lacks"
        )
    row_count = None
    for name, row_type in row_types.items():
        array = _require_column(origin, arrays, name, row_type)
        shape = tuple(array.shape)
        if row_count is None:
            row_count = shape[0] if shape else 1
        if shape != (expected_shape := (row_count, *row_type.shape)):
            raise ValueError(f"{origin}: {name} has shape {shape}, expected {expected_shape}")
        if not 0 < _get_kind(array.dtype) <= _get_kind(row_type.dtype):
            raise TypeError(f"{origin}: {name} has dtype {array.dtype}, expected {row_type.dtype}")
    return row_count or 0


def _require_column(
    origin: str, arrays: Mapping[str, Shaped], name: str, row_type: Shaped
) -> Shaped:
    if name not in arrays:
        shape = ", ".join(map(str, ("N", *row_type.shape)))
        names = list(arrays)
        found = ", ".join(names[:12]) + (", ..." if names[12:] else "")
        raise ValueError(f"{origin} lacks {name}, of shape ({shape}); it has {found or 'no array'}")
    return arrays[name]


def _get_kind(dtype: np.dtype) -> int:
    """Ranks dtypes so that each converts to those of its own or a higher rank. 0 is no number."""
    for rank, kind in enumerate(_DTYPE_KINDS, 1):
        if jnp.issubdtype(dtype, kind):
            return rank
    return 0
