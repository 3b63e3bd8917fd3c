"""The adapter for Flax Linen modules."""

import dataclasses
import functools
from collections.abc import Mapping

import flax.linen as nn
import jax
from flax.core import unfreeze
from jax import Array

from jmcts.training.adapters.base import Variables, get_mode_arguments
from jmcts.utils.pytrees import PyTree


@dataclasses.dataclass(frozen=True)
class LinenAdapter:
    """A `ModuleAdapter` for a Linen module with any variable collections.

    Attributes:
        module: Maps a batch of observations to its outputs.
    """

    module: nn.Module

    def init_variables(self, key: Array, observations: PyTree) -> Variables:
        """See `ModuleAdapter.init_variables`."""

        def initialize(*, is_training: bool) -> Variables:
            arguments = get_mode_arguments(self.module.__call__, is_training=is_training)
            variables = self.module.init(key, observations, **arguments)
            return _drop_sown_collections(unfreeze(nn.meta.unbox(variables)))

        def count_variables(*, is_training: bool) -> int:
            shapes = jax.eval_shape(functools.partial(initialize, is_training=is_training))
            return len(jax.tree.leaves(shapes))

        # Inference mode leaves the state untouched, but some layers may exist only in training.
        has_mode = bool(get_mode_arguments(self.module.__call__, is_training=True))
        return initialize(
            is_training=has_mode
            and count_variables(is_training=True) > count_variables(is_training=False)
        )

    def extract_variables(self, source: object) -> Variables:
        """See `ModuleAdapter.extract_variables`."""
        if not isinstance(source, Mapping):
            raise TypeError(
                "initial_weights must be an evaluator from training or the variables of a Linen "
                f"module, got a {type(source).__name__}"
            )
        variables = unfreeze(nn.meta.unbox(dict(source)))
        return _drop_sown_collections(variables) if "params" in variables else {"params": variables}

    def apply(
        self, variables: Variables, observations: PyTree, key: Array | None
    ) -> tuple[PyTree, Variables]:
        """See `ModuleAdapter.apply`."""
        arguments = get_mode_arguments(self.module.__call__, is_training=key is not None)
        apply_module = functools.partial(self.module.apply, variables, observations, **arguments)
        if key is None:
            return apply_module(), variables
        # Linen derives a stream of any other name from that of "params".
        dropout_key, fallback_key = jax.random.split(key)
        output, state = apply_module(
            rngs={"dropout": dropout_key, "params": fallback_key},
            mutable=[name for name in variables if name != "params"],
        )
        return output, variables | unfreeze(nn.meta.unbox(state))


def _drop_sown_collections(variables: Variables) -> Variables:
    """Removes the collections of `Module.sow`, whose tuples would grow with every call."""

    def is_sown(collection: PyTree) -> bool:
        leaves = jax.tree.leaves(collection, is_leaf=lambda node: type(node) is tuple)
        return all(type(leaf) is tuple for leaf in leaves)

    return {
        name: collection
        for name, collection in variables.items()
        if name == "params" or not is_sown(collection)
    }
