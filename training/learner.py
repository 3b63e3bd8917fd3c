"""The learning half of training: a network, a loss and an optimizer, with no self-play."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

import jmcts
from jmcts.backend.tracing import iterate_equations
from jmcts.core.env import CheckedEnv
from jmcts.training.adapters.base import Variables
from jmcts.training.adapters.network import Module, NetworkAdapter, NetworkEvaluator, Weights
from jmcts.training.batch import Batch, Outputs, validate_batch
from jmcts.training.config import Config
from jmcts.training.losses import Loss, compute_loss
from jmcts.training.optimizers import CustomOptimizer, DefaultOptimizer, UpdateContext
from jmcts.training.return_scale import compute_root_mean_square
from jmcts.utils.pytrees import PyTree
from jmcts.utils.validation import require_attributes, validate_array, validate_key


class LearnerState(NamedTuple):
    """What a `Learner` has learned.

    Attributes:
        weights: The network's variables and the scale of returns.
        optimizer_state: The optimizer's state.
    """

    weights: Weights
    optimizer_state: optax.OptState


class Learner:
    """Fits a network to batches, as pure and compiled functions of a `LearnerState`.

    To use several devices, shard the batch. The module and the loss still see all of it.

    Args:
        env: The env, for its sizes and the shapes of its observations.
        config: Supplies `bounded`, `head`, and the defaults of the other arguments.
        network: A Flax Linen, Flax NNX or Equinox module that maps a batch of observations to
            outputs shaped as for `jmcts.Network`, or for `jmcts.ValueNetwork` if `config.head` is
            "value". Its values are raw: the learner applies tanh or a scale.
        optimizer: Any Optax transformation. Its updates are applied unchanged, whereas those of
            the default optimizer are warmed up and decayed.
        loss: Maps `Outputs` and a `Batch` to a scalar and a dict of scalar metrics.
        initial_weights: The weights to start from: an evaluator from training, Linen variables, or
            an NNX or Equinox module. They are copied.

    Attributes:
        model: The network, as an `apply` function for an evaluator.
        has_q_head: Whether the network outputs Q. For a custom network, its output decides.

    Raises:
        TypeError: If an argument or an output of `network` has the wrong type.
        ValueError: If an output of `network` or a leaf of `initial_weights` has the wrong shape.
    """

    def __init__(
        self,
        env: jmcts.Env,
        config: Config,
        *,
        network: Module | None = None,
        optimizer: optax.GradientTransformation | None = None,
        loss: Loss | None = None,
        initial_weights: object = None,
    ) -> None:
        require_attributes("env", CheckedEnv(env).env, ["observe"])
        if loss is not None and not callable(loss):
            raise TypeError(f"loss must be a function, got a {type(loss).__name__}")
        self.model = NetworkAdapter.from_config(env, config, network)
        self._env = env
        self._loss = loss or functools.partial(compute_loss, value_weight=config.value_weight)
        self._optimizer = (
            DefaultOptimizer(config) if optimizer is None else CustomOptimizer(optimizer)
        )
        self._initial_weights: Weights | None = None
        self._compiled_init = jax.jit(self._create_state)
        self._compiled_update = jax.jit(self._apply_update)
        self._compiled_metrics = jax.jit(self._compute_metrics)

        self.has_q_head = config.head == "q"
        if network is not None or initial_weights is not None:
            weights = jax.eval_shape(self._create_weights, jax.random.key(0))
            observations = jax.eval_shape(lambda: self._create_observations(config.batch_size))
            outputs = jax.eval_shape(
                lambda *inputs: self.model.apply_inference(*inputs), weights, observations
            )
            self.has_q_head = outputs.q is not None
            if initial_weights is not None:
                self._initial_weights = self.model.convert_weights(initial_weights, weights)

    def init(self, key: Array) -> LearnerState:
        """Creates the initial state.

        Args:
            key: The PRNG key of a Linen module's initial weights.

        Returns:
            The state.

        Raises:
            TypeError: If `key` is not a PRNG key.
        """
        return self._compiled_init(validate_key("key", key), self._initial_weights)

    def update(
        self, key: Array, state: LearnerState, batch: Batch, progress: ArrayLike = 0.0
    ) -> tuple[LearnerState, dict[str, Array]]:
        """Applies one update, with the network in training mode.

        Args:
            key: The PRNG key of layers such as dropout.
            state: The current state, which stays valid.
            batch: The observations and the targets.
            progress: The completed fraction of the run, from 0 to 1. The updates of the default
                optimizer are multiplied by `1 - progress`.

        Returns:
            The next state, and the scalar metrics from before the update: `loss`, and those that
            the loss function returned.

        Raises:
            TypeError: If the batch or a result of the loss function has the wrong type.
            ValueError: If one of their leaves has the wrong shape.
        """
        return self._compiled_update(
            validate_key("key", key), state, batch, convert_progress(progress)
        )

    def compute_metrics(self, state: LearnerState, batch: Batch) -> dict[str, Array]:
        """Computes the loss with the network in inference mode, as for held-out data.

        Args:
            state: The current state.
            batch: The observations and the targets.

        Returns:
            The metrics of `update`.

        Raises:
            TypeError: As in `update`.
            ValueError: As in `update`.
        """
        return self._compiled_metrics(state.weights, batch)

    def check_batch(self, batch: Batch) -> list[str]:
        """Traces an update, and so raises its errors without compiling or computing anything.

        Args:
            batch: A batch of arrays or of `jax.ShapeDtypeStruct`s.

        Returns:
            The names of the metrics.

        Raises:
            TypeError: As in `update`.
            ValueError: As in `update`.
        """
        key = jax.random.key(0)
        _, metrics = jax.eval_shape(self.update, key, jax.eval_shape(self.init, key), batch)
        return list(metrics)

    def has_convolutions(self) -> bool:
        """Traces the network.

        Returns:
            Whether it contains a convolution.
        """
        weights = jax.eval_shape(lambda: self._create_weights(jax.random.key(0)))
        observations = jax.eval_shape(lambda: self._create_observations(1))
        jaxpr = jax.make_jaxpr(lambda *inputs: self.model.apply_inference(*inputs))(
            weights, observations
        ).jaxpr
        return any(
            equation.primitive is jax.lax.conv_general_dilated_p
            for equation in iterate_equations(jaxpr)
        )

    def fit_scale(self, state: LearnerState, returns: ArrayLike) -> LearnerState:
        """Sets the scale of returns, so that the module's raw values can stay near 1.

        Args:
            state: The state before the first update.
            returns: A sample of the value or Q targets, of any shape.

        Returns:
            The state with their root mean square as its scale. It is unchanged if that is 0, or
            if `config.bounded` is set.
        """
        if self.model.bounded:
            return state
        magnitude = compute_root_mean_square(jnp.asarray(returns, jnp.float32))
        scale = jnp.where(magnitude > 0, magnitude, state.weights.scale)
        return state._replace(weights=state.weights._replace(scale=scale))

    def evaluator(self, state: LearnerState) -> NetworkEvaluator:
        """Creates an evaluator for `jmcts.MCTS`, with the network in inference mode.

        Args:
            state: The current state.

        Returns:
            A `jmcts.ValueNetwork` if `config.head` is "value", and otherwise a `jmcts.Network`.
        """
        return self.model.create_evaluator(state.weights)

    def _create_observations(self, batch_size: int) -> PyTree:
        keys = jax.random.split(jax.random.key(0), batch_size)
        return jax.vmap(lambda key: self._env.observe(self._env.init(key)))(keys)

    def _create_weights(self, key: Array) -> Weights:
        return self.model.init_weights(key, self._create_observations(1))

    def _create_state(self, key: Array, initial_weights: Weights | None) -> LearnerState:
        weights = self._create_weights(key)
        if initial_weights is not None:
            weights = Weights(weights.params | initial_weights.params, initial_weights.scale)
        return LearnerState(weights, self._optimizer.init_state(_get_trainable(weights.params)))

    def _apply_update(
        self, key: Array, state: LearnerState, batch: Batch, progress: Array
    ) -> tuple[LearnerState, dict[str, Array]]:
        batch = self._validate_batch(batch)
        weights = state.weights

        def run_forward(params: PyTree) -> tuple[Array, tuple[dict[str, Array], Variables]]:
            outputs, variables = self.model.apply_training(
                key, weights._replace(params=weights.params | params), batch.observation
            )
            metrics = self._evaluate_loss(outputs, batch)
            return metrics["loss"], (metrics, variables)

        params = _get_trainable(weights.params)
        gradients, (metrics, variables) = jax.grad(run_forward, has_aux=True)(params)
        context = UpdateContext(metrics["loss"], lambda params: run_forward(params)[0], progress)
        params, optimizer_state = self._optimizer.apply_gradients(
            gradients, state.optimizer_state, params, context
        )
        return LearnerState(weights._replace(params=variables | params), optimizer_state), metrics

    def _compute_metrics(self, weights: Weights, batch: Batch) -> dict[str, Array]:
        batch = self._validate_batch(batch)
        return self._evaluate_loss(self.model.apply_inference(weights, batch.observation), batch)

    def _validate_batch(self, batch: Batch) -> Batch:
        return validate_batch(
            batch, num_actions=self.model.num_actions, num_players=self.model.num_players
        )

    def _evaluate_loss(self, outputs: Outputs, batch: Batch) -> dict[str, Array]:
        """Returns the loss function's validated metrics, with its scalar under "loss"."""
        result: object = self._loss(outputs, batch)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError(
                f"loss returned {jax.tree.structure(result)}, expected (scalar, {{name: scalar}})"
            )
        metrics = {
            name: validate_array(f"the loss's metric {name!r}", value, (), jnp.float32)
            for name, value in result[1].items()
        }
        return metrics | {"loss": validate_array("the loss", result[0], (), jnp.float32)}


def convert_progress(progress: ArrayLike) -> Array:
    """Converts a run's progress to a device array, in a way that a transfer guard allows.

    Args:
        progress: The completed fraction of the run.

    Returns:
        A float32 array, shape [].
    """
    if isinstance(progress, Array):
        return jnp.asarray(progress, jnp.float32)
    return jax.device_put(np.asarray(progress, np.float32))


def _get_trainable(variables: Variables) -> Variables:
    """Returns what the optimizer sees. The stored names of its state include the outer key."""
    return {"params": variables["params"]}
