"""The adapter for Equinox modules. It is imported only if the user passes one."""

import inspect
from collections.abc import Callable, Hashable, Mapping

import equinox as eqx
import jax
from jax import Array

from jmcts.training.adapters.base import (
    Variables,
    convert_to_dicts,
    get_mode_arguments,
    restore_from_dicts,
)
from jmcts.utils.pytrees import PyTree, get_batch_size

# A prime that no layer is likely to have as a size, so that a batch axis fits no other axis.
_PROBE_BATCH_SIZE = 1009


class EquinoxAdapter:
    """A `ModuleAdapter` for an Equinox module, written for one observation or for a batch.

    The collection "params" has the module's floating-point arrays, and "state" the content of its
    `eqx.nn.State`. A stateful module takes the state as its second argument, and returns the new
    state last. A module gets `key=` if its signature has it.

    Args:
        network: A module, or the pair `(module, state)` from `eqx.nn.make_with_state`.

    Attributes:
        module: The module.
    """

    def __init__(self, network: PyTree) -> None:
        self.module, self._state = _split_state(network)
        self._params, self._static = eqx.partition(
            eqx.nn.delete_init_state(self.module), eqx.is_inexact_array
        )

    def init_variables(self, key: Array, observations: PyTree) -> Variables:
        """See `ModuleAdapter.init_variables`."""
        return _convert_to_variables(self._params, self._state)

    def extract_variables(self, source: object) -> Variables:
        """See `ModuleAdapter.extract_variables`."""
        if isinstance(source, Mapping):
            return convert_to_dicts(source if "params" in source else {"params": source})
        if not isinstance(source, eqx.Module | tuple):
            raise TypeError(
                "initial_weights must be an evaluator from training, an Equinox module or "
                f"(module, state), got a {type(source).__name__}"
            )
        module, state = _split_state(source)
        params = eqx.filter(eqx.nn.delete_init_state(module), eqx.is_inexact_array)
        return _convert_to_variables(params, state)

    def apply(
        self, variables: Variables, observations: PyTree, key: Array | None
    ) -> tuple[PyTree, Variables]:
        """See `ModuleAdapter.apply`."""
        params = restore_from_dicts(self._params, variables.get("params", {}))
        module = eqx.nn.inference_mode(eqx.combine(params, self._static), value=key is None)
        arguments = get_mode_arguments(module.__call__, is_training=key is not None)
        takes_key = "key" in inspect.signature(module.__call__).parameters
        state_leaves, state_structure = jax.tree.flatten(self._state)
        state_leaves = restore_from_dicts(state_leaves, variables.get("state", {}))

        def call_module(inputs: PyTree, key: Array | None) -> tuple[PyTree, list[Array]]:
            key_argument = {"key": key} if takes_key else {}
            if not state_leaves:
                return module(inputs, **arguments, **key_argument), []
            state = jax.tree.unflatten(state_structure, state_leaves)
            *outputs, state = module(inputs, state, **arguments, **key_argument)
            if not isinstance(state, eqx.nn.State):
                raise TypeError(
                    "a stateful Equinox module must return its eqx.nn.State last, got a "
                    f"{type(state).__name__}"
                )
            return outputs[0] if len(outputs) == 1 else tuple(outputs), jax.tree.leaves(state)

        if _accepts_batch(call_module, observations, key):
            output, new_leaves = call_module(observations, key)
        else:
            keys = None if key is None else jax.random.split(key, get_batch_size(observations))
            axis_name = _find_batch_axis_name(module)
            output, new_leaves = jax.vmap(call_module, out_axes=(0, None), axis_name=axis_name)(
                observations, keys
            )
        return output, variables | convert_to_dicts({"state": new_leaves})


def _accepts_batch(
    call_module: Callable[..., PyTree], observations: PyTree, key: Array | None
) -> bool:
    """Returns whether the module runs on a batch, and its first output has the batch axis."""
    probe = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((_PROBE_BATCH_SIZE, *leaf.shape[1:]), leaf.dtype),
        observations,
    )
    try:
        output, _ = jax.eval_shape(call_module, probe, key)
    except Exception:  # a module for one observation can fail on a batch in any way
        return False
    return jax.tree.leaves(output)[0].shape[:1] == (_PROBE_BATCH_SIZE,)


def _split_state(network: PyTree) -> tuple[eqx.Module, eqx.nn.State]:
    if isinstance(network, tuple):
        return network
    try:
        return network, eqx.nn.State(network)
    except ValueError:
        raise TypeError(
            f"{type(network).__name__} comes from eqx.nn.make_with_state; pass (module, state)"
        ) from None


def _convert_to_variables(params: PyTree, state: eqx.nn.State) -> Variables:
    # The keys of a state may be object identities, so its arrays are stored by position.
    return convert_to_dicts({"params": params, "state": jax.tree.leaves(state)})


def _find_batch_axis_name(module: eqx.Module) -> Hashable:
    """Returns the name of the `vmap` axis that the module's `BatchNorm` layers average over."""

    def is_batch_norm(node: object) -> bool:
        return isinstance(node, eqx.nn.BatchNorm)

    layers = filter(is_batch_norm, jax.tree.leaves(module, is_leaf=is_batch_norm))
    names = {name for layer in layers for name in jax.tree.leaves(layer.axis_name)}
    if len(names) > 1:
        raise ValueError(f"the BatchNorm layers must have one axis_name, got {sorted(names)}")
    return names.pop() if names else "batch"
