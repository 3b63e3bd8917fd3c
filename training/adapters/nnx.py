"""The adapter for Flax NNX modules. It is imported only if the user passes one."""

import inspect
from collections.abc import Mapping

import jax
from flax import nnx
from jax import Array

from jmcts.training.adapters.base import (
    Variables,
    convert_to_dicts,
    get_mode_arguments,
    restore_from_dicts,
)
from jmcts.utils.pytrees import PyTree

# Sown values are not state, and each update reseeds the random streams, so neither is stored.
_UNSTORED = nnx.Any(nnx.RngState, nnx.Intermediate)


class NNXAdapter:
    """A `ModuleAdapter` for an NNX module, which it never modifies.

    The collection "params" has the module's `nnx.Param`s, and "state" its other variables.

    Args:
        module: Maps a batch of observations to its outputs.

    Attributes:
        module: The module.
    """

    def __init__(self, module: nnx.Module) -> None:
        self.module = module
        self._graph, all_state = nnx.split(nnx.clone(module))
        self._params, self._unstored, self._state = _split_state(all_state)

    def init_variables(self, key: Array, observations: PyTree) -> Variables:
        """See `ModuleAdapter.init_variables`."""
        return _convert_to_variables(self._params, self._state)

    def extract_variables(self, source: object) -> Variables:
        """See `ModuleAdapter.extract_variables`."""
        if isinstance(source, nnx.Module | nnx.State):
            all_state = nnx.state(source) if isinstance(source, nnx.Module) else source
            params, _, state = _split_state(all_state)
            return _convert_to_variables(params, state)
        if isinstance(source, Mapping):
            return convert_to_dicts(source if "params" in source else {"params": source})
        raise TypeError(
            "initial_weights must be an evaluator from training, an NNX module or its state, "
            f"got a {type(source).__name__}"
        )

    def apply(
        self, variables: Variables, observations: PyTree, key: Array | None
    ) -> tuple[PyTree, Variables]:
        """See `ModuleAdapter.apply`."""
        # Every variable is rebuilt, because NNX lets only the trace that created one modify it.
        module = nnx.merge(
            self._graph,
            _restore_state(self._params, variables.get("params", {})),
            _restore_state(self._state, variables.get("state", {})),
            _copy_state(self._unstored),
        )
        arguments = get_mode_arguments(module.__call__, is_training=key is not None)
        if key is None:
            module.eval()
        else:
            module.train()
            _reseed_streams(module, key)
        if "rngs" in inspect.signature(module.__call__).parameters:
            arguments["rngs"] = nnx.Rngs(jax.random.key(0) if key is None else key)
        output = module(observations, **arguments)
        if key is None:
            return output, variables
        return output, self.extract_variables(module) | {"params": variables["params"]}


def _split_state(state: nnx.State) -> tuple[nnx.State, ...]:
    """Returns the parameters, the variables that are not stored, and all others."""
    return nnx.split_state(state, nnx.Param, _UNSTORED, ...)


def _convert_to_variables(params: nnx.State, state: nnx.State) -> Variables:
    return convert_to_dicts({"params": nnx.to_pure_dict(params), "state": nnx.to_pure_dict(state)})


def _copy_state(state: nnx.State) -> nnx.State:
    return jax.tree.map(lambda leaf: leaf, state)


def _restore_state(template: nnx.State, dicts: PyTree) -> nnx.State:
    state = _copy_state(template)
    nnx.replace_by_pure_dict(state, restore_from_dicts(nnx.to_pure_dict(template), dicts))
    return state


def _reseed_streams(module: nnx.Module, key: Array) -> None:
    stream_keys = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngKey)]
    for index, stream_key in enumerate(stream_keys):
        stream_key[...] = jax.random.split(jax.random.fold_in(key, index), stream_key.shape)
