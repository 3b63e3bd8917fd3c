"""The interface that hides which library a module comes from, and what its adapters share."""

import inspect
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import jax
from flax import traverse_util
from jax import Array

from jmcts.utils.pytrees import PyTree

# A module's arrays, as nested dicts with string keys, so that a checkpoint can be read with no
# template. The top-level keys are collections, of which the optimizer trains only "params".
Variables: TypeAlias = dict[str, PyTree]

# The parameters by which a module is told its mode, and the value of each in training mode.
_TRAINING_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "inference": False,
    "use_running_average": False,
}


class ModuleAdapter(Protocol):
    """A module of a neural network library, as pure functions of its variables."""

    @property
    def module(self) -> object:
        """The module."""

    def init_variables(self, key: Array, observations: PyTree) -> Variables:
        """Creates the initial variables.

        Args:
            key: A PRNG key. It is unused if the module already has its weights.
            observations: A batch of inputs, for their shapes.

        Returns:
            The variables.
        """

    def extract_variables(self, source: object) -> Variables:
        """Converts weights from the library's own representation.

        Args:
            source: A module with weights, or a container of the library that holds weights.

        Returns:
            The collections that `source` has.
        """

    def apply(
        self, variables: Variables, observations: PyTree, key: Array | None
    ) -> tuple[PyTree, Variables]:
        """Applies the module.

        Args:
            variables: The module's variables.
            observations: A batch of inputs.
            key: A PRNG key for training mode, or None for inference mode.

        Returns:
            The module's output, and the variables with the state that it has updated.
        """


def get_mode_arguments(function: Callable[..., object], *, is_training: bool) -> dict[str, PyTree]:
    """Finds the keyword arguments that select a module's mode.

    Args:
        function: The module's `__call__`.
        is_training: Whether to select training mode, and not inference mode.

    Returns:
        A value for `train`, and for each parameter like it, if the signature has it.
    """
    parameters = inspect.signature(function).parameters
    return {
        name: value == is_training for name, value in _TRAINING_FLAGS.items() if name in parameters
    }


def convert_to_dicts(tree: PyTree) -> PyTree:
    """Converts any pytree to nested dicts with string keys. Empty containers are dropped.

    Args:
        tree: A container of arrays.

    Returns:
        The same leaves, each under the names along its path.
    """
    leaves = jax.tree.leaves_with_path(tree)
    return traverse_util.unflatten_dict({_format_path(path): leaf for path, leaf in leaves})


def restore_from_dicts(template: PyTree, dicts: PyTree) -> PyTree:
    """Inverts `convert_to_dicts`.

    Args:
        template: A pytree with the original structure.
        dicts: The result of `convert_to_dicts`, with any values.

    Returns:
        The leaves of `dicts` in the structure of `template`.
    """
    leaves = traverse_util.flatten_dict(dicts)
    return jax.tree.map_with_path(lambda path, _: leaves[_format_path(path)], template)


def _format_path(path: Sequence[object]) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((entry,), simple=True) for entry in path)
