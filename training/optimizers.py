"""The default optimizer, and the calling conventions of any other Optax transformation."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jmcts.training.config import Config
from jmcts.training.soap import scale_by_soap
from jmcts.utils.pytrees import PyTree
from jmcts.utils.validation import require_attributes

_WARMUP_UPDATES = 50


class UpdateContext(NamedTuple):
    """What an optimizer may need besides the gradients and the parameters.

    Attributes:
        loss: The loss of the current batch, shape [].
        loss_fn: Maps parameters to the loss of the current batch.
        progress: The completed fraction of the run, shape [].
    """

    loss: Array
    loss_fn: Callable[[PyTree], Array]
    progress: Array


class DefaultOptimizer:
    """AdamW with clipping, Muon or SOAP, with a linear warm-up and a linear decay over the run.

    Args:
        config: The kind of optimizer, its peak learning rate and its weight decay.
    """

    def __init__(self, config: Config) -> None:
        if config.optimizer == "adam":
            self._transformation = optax.chain(
                optax.clip_by_global_norm(1),
                optax.adamw(config.learning_rate, weight_decay=config.weight_decay),
            )
        elif config.optimizer == "soap":
            self._transformation = optax.chain(
                scale_by_soap(),
                optax.add_decayed_weights(config.weight_decay),
                optax.scale_by_learning_rate(config.learning_rate),
            )
        else:
            self._transformation = optax.contrib.muon(
                config.learning_rate, weight_decay=config.weight_decay, consistent_rms=0.2
            )

    def init_state(self, params: PyTree) -> optax.OptState:
        """Creates the optimizer's state.

        Args:
            params: The trainable parameters.

        Returns:
            The state.
        """
        return self._transformation.init(params)

    def apply_gradients(
        self, gradients: PyTree, state: optax.OptState, params: PyTree, context: UpdateContext
    ) -> tuple[PyTree, optax.OptState]:
        """Applies one update.

        Args:
            gradients: The gradients of the loss.
            state: The optimizer's state.
            params: The trainable parameters.
            context: The loss and the progress of the run.

        Returns:
            The new parameters and the new state.
        """
        # Optax raises floats to integer powers, which strict promotion would refuse.
        with jax.numpy_dtype_promotion("standard"):
            updates, state = self._transformation.update(gradients, state, params)
        _, update_count = optax.tree.get_all_with_path(state, "count")[0]
        warmup_factor = jnp.minimum(update_count.astype(jnp.float32) / _WARMUP_UPDATES, 1)
        decay_factor = jnp.clip(1 - context.progress, 0, 1)
        updates = optax.tree.scale(warmup_factor * decay_factor, updates)
        return optax.apply_updates(params, updates), state


class _LookaheadState(NamedTuple):
    """The state of `optax.lookahead`, with the slow parameters that it expects from its caller."""

    inner: optax.LookaheadState
    slow_params: PyTree


class CustomOptimizer:
    """An Optax transformation whose updates are applied unchanged.

    It gets those of Optax's extra arguments that it takes: `value`, `grad` and `value_fn`, and
    `obj_fn` for Sophia and `grad_fn` for SAM. With `optax.lookahead`, the network has the fast
    parameters.

    Args:
        transformation: Any object with Optax's `init` and `update`.

    Raises:
        TypeError: If `transformation` lacks either.
    """

    def __init__(self, transformation: optax.GradientTransformation) -> None:
        require_attributes("optimizer", transformation, ["init", "update"])
        self._transformation = transformation

    def init_state(self, params: PyTree) -> optax.OptState:
        """See `DefaultOptimizer.init_state`."""
        state = self._transformation.init(params)
        return _LookaheadState(state, params) if isinstance(state, optax.LookaheadState) else state

    def apply_gradients(
        self, gradients: PyTree, state: optax.OptState, params: PyTree, context: UpdateContext
    ) -> tuple[PyTree, optax.OptState]:
        """See `DefaultOptimizer.apply_gradients`."""
        if isinstance(state, _LookaheadState):
            both_params = optax.LookaheadParams(fast=params, slow=state.slow_params)
            both_params, inner = self.apply_gradients(gradients, state.inner, both_params, context)
            return both_params.fast, _LookaheadState(inner, both_params.slow)
        arguments = self._select_extra_arguments(gradients, state, context)
        updates, state = self._transformation.update(gradients, state, params, **arguments)
        return optax.apply_updates(params, updates), state

    def _select_extra_arguments(
        self, gradients: PyTree, state: optax.OptState, context: UpdateContext
    ) -> dict[str, object]:
        available = {
            "value": context.loss,
            "grad": gradients,
            "value_fn": context.loss_fn,
            "obj_fn": context.loss_fn,
            "grad_fn": lambda params, step_index: jax.grad(context.loss_fn)(params),
        }
        parameters = inspect.signature(self._transformation.update).parameters
        names = set(parameters)
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            # A chain hides its members' signatures, and line searches reject any other argument.
            names |= {"value", "grad", "value_fn"}
            if _contains_state(state, optax.contrib.HutchinsonState):
                names.add("obj_fn")
            if _contains_state(state, optax.contrib.SAMState):
                names.add("grad_fn")
        return {name: value for name, value in available.items() if name in names}


def _contains_state(state: optax.OptState, state_type: type) -> bool:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, state_type))
    return any(isinstance(node, state_type) for node in nodes)
