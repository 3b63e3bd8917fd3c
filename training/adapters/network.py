"""The adapter from a module of any supported library to evaluators and to losses."""

import dataclasses
import sys
from typing import NamedTuple, Self, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jmcts
from jmcts.strategies.evaluators.network import parse_network_output
from jmcts.training.adapters.base import ModuleAdapter, Variables
from jmcts.training.adapters.linen import LinenAdapter
from jmcts.training.batch import Outputs
from jmcts.training.config import Config
from jmcts.training.networks import NetworkOutput, build_network
from jmcts.utils.pytrees import PyTree

# A Linen module, an NNX module, an Equinox module, or an Equinox module and its state. Naming
# their types would import the libraries.
Module: TypeAlias = object
NetworkEvaluator: TypeAlias = jmcts.Network | jmcts.ValueNetwork


class Weights(NamedTuple):
    """Everything that an evaluator needs from training. Checkpoints store the field names."""

    params: Variables  # all of the module's collections
    scale: Array  # [] the magnitude of returns, which keeps the module's raw values near 1


@dataclasses.dataclass(frozen=True)
class NetworkAdapter:
    """A network's `apply` function for an evaluator. Equal adapters share compiled programs.

    Attributes:
        module_adapter: The module, which gives raw values.
        bounded: Whether raw values become returns through tanh. Otherwise they are multiplied by
            `Weights.scale`.
        is_value_only: Whether the module's only head is a value.
        num_actions: A.
        num_players: P.
        observation_shapes: The shape of each leaf of one observation.
    """

    module_adapter: ModuleAdapter
    bounded: bool
    is_value_only: bool
    num_actions: int
    num_players: int
    observation_shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def create(
        cls,
        config: Config,
        network: Module | None,
        *,
        num_actions: int,
        num_players: int,
        observation_shapes: tuple[tuple[int, ...], ...],
    ) -> Self:
        """Creates the adapter from an env's sizes.

        Args:
            config: Supplies `bounded`, `head`, and the architecture of a built-in network.
            network: A custom network, or None for the built-in one that `config` specifies.
            num_actions: A.
            num_players: P.
            observation_shapes: The shape of each leaf of one observation.

        Returns:
            The adapter.

        Raises:
            TypeError: If `network` is not a module of a supported library.
        """
        if network is None:
            network = build_network(config, num_actions, num_players)
        return cls(
            module_adapter=_adapt_module(network),
            bounded=config.bounded,
            is_value_only=config.head == "value",
            num_actions=int(num_actions),
            num_players=int(num_players),
            observation_shapes=observation_shapes,
        )

    @classmethod
    def from_config(cls, env: jmcts.Env, config: Config, network: Module | None = None) -> Self:
        """Creates the adapter for an env.

        Args:
            env: Determines the sizes.
            config: As for `create`.
            network: As for `create`.

        Returns:
            The adapter.

        Raises:
            TypeError: If `network` is not a module of a supported library.
        """
        observation = jax.eval_shape(lambda: env.observe(env.init(jax.random.key(0))))
        return cls.create(
            config,
            network,
            num_actions=env.num_actions,
            num_players=env.num_players,
            observation_shapes=tuple(leaf.shape for leaf in jax.tree.leaves(observation)),
        )

    @property
    def module(self) -> PyTree:
        """The module."""
        return self.module_adapter.module

    def __call__(self, weights: Weights, observation: PyTree) -> NetworkOutput:
        """Applies the module to one observation in inference mode.

        Args:
            weights: The module's variables and the scale of returns.
            observation: One observation, with no batch axis.

        Returns:
            `(logits [A], value [P])`, `q [A, P]` or `value [P]`, in units of returns.

        Raises:
            ValueError: If the observation's shapes differ from `observation_shapes`.
        """
        batch = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], observation)
        outputs = self.apply_inference(weights, batch)
        values = self._convert_to_returns(outputs.raw_values[0], weights.scale)
        return values if outputs.logits is None else (outputs.logits[0], values)

    def init_weights(self, key: Array, observations: PyTree) -> Weights:
        """Creates the initial weights, with a scale of 1.

        Args:
            key: A PRNG key. An NNX or Equinox module keeps the weights that it has.
            observations: A batch of inputs, for their shapes.

        Returns:
            The weights.

        Raises:
            ValueError: If the module has no trainable parameter.
        """
        variables = self.module_adapter.init_variables(key, observations)
        if not jax.tree.leaves(variables.get("params")):
            raise ValueError(f"network {type(self.module).__name__} has no trainable parameter")
        return Weights(variables, jnp.float32(1))

    def convert_weights(self, source: object, expected: Weights) -> Weights:
        """Converts and validates the weights of a warm start.

        Args:
            source: An evaluator, its `params`, or weights in the form of the module's library.
            expected: The shapes and dtypes of the module's weights.

        Returns:
            A copy in host memory, with the collections that `source` has.

        Raises:
            TypeError: If `source` is none of these.
            ValueError: If a leaf is missing or unknown, or has the wrong shape.
        """
        if isinstance(source, jmcts.Network | jmcts.ValueNetwork):
            source = source.params
        if not isinstance(source, Weights):
            source = Weights(self.module_adapter.extract_variables(source), jnp.float32(1))
        collections = {"params", *source.params}
        expected_variables = {
            name: collection for name, collection in expected.params.items() if name in collections
        }
        _require_same_leaves("initial_weights", source.params, expected_variables)
        return jax.tree.map(
            lambda leaf, expected_leaf: np.array(leaf, expected_leaf.dtype),
            source._replace(scale=jnp.float32(1)) if self.bounded else source,
            expected._replace(params=expected_variables),
        )

    def apply_inference(self, weights: Weights, observations: PyTree) -> Outputs:
        """Applies the module to a batch in inference mode.

        Args:
            weights: The module's variables and the scale of returns.
            observations: A pytree of arrays of shape [B, ...].

        Returns:
            The validated outputs.

        Raises:
            TypeError: If the module's output has the wrong structure or dtype.
            ValueError: If an observation or an output has the wrong shape.
        """
        outputs, _ = self._apply(weights, observations, None)
        return outputs

    def apply_training(
        self, key: Array, weights: Weights, observations: PyTree
    ) -> tuple[Outputs, Variables]:
        """Applies the module to a batch in training mode.

        Args:
            key: The PRNG key of layers such as dropout.
            weights: The module's variables and the scale of returns.
            observations: A pytree of arrays of shape [B, ...].

        Returns:
            The validated outputs, and the variables with updated state such as batch statistics.

        Raises:
            TypeError: If the module's output has the wrong structure or dtype.
            ValueError: If an observation, an output or an updated variable has the wrong shape.
        """
        outputs, variables = self._apply(weights, observations, key)
        _require_same_leaves("the network's updated variables", variables, weights.params)
        return outputs, jax.tree.map(
            lambda leaf, previous: jnp.asarray(leaf, previous.dtype), variables, weights.params
        )

    def create_evaluator(self, weights: Weights) -> NetworkEvaluator:
        """Creates an evaluator for `jmcts.MCTS`.

        Args:
            weights: The module's variables and the scale of returns.

        Returns:
            The evaluator, with `weights` as its `params`.
        """
        if self.is_value_only:
            return jmcts.ValueNetwork(self, weights)
        return jmcts.Network(self, weights)

    def _apply(
        self, weights: Weights, observations: PyTree, key: Array | None
    ) -> tuple[Outputs, Variables]:
        self._require_observation_shapes(observations)
        output, variables = self.module_adapter.apply(weights.params, observations, key)
        heads, auxiliary = parse_network_output(
            output,
            jax.tree.leaves(observations)[0].shape[:1],
            num_actions=self.num_actions,
            num_players=self.num_players,
            is_value_only=self.is_value_only,
        )
        returns = self._convert_to_returns(heads.relative_values, weights.scale)
        outputs = Outputs(
            logits=heads.logits,
            value=returns if heads.q is None else None,
            q=None if heads.q is None else returns[..., 0],
            raw_values=heads.relative_values,
            scale=None if self.bounded else weights.scale,
            auxiliary=auxiliary,
        )
        return outputs, variables

    def _require_observation_shapes(self, observations: PyTree) -> None:
        leaves = jax.tree.leaves_with_path(observations)
        shapes = tuple(leaf.shape[1:] for _, leaf in leaves)
        if shapes != self.observation_shapes:
            names = ", ".join(f"observation{jax.tree_util.keystr(path)}" for path, _ in leaves)
            raise ValueError(
                f"the observation has shapes {shapes}, but the network was trained on "
                f"{self.observation_shapes}; the leaves are {names}"
            )

    def _convert_to_returns(self, raw_values: Array, scale: Array) -> Array:
        return jnp.tanh(raw_values) if self.bounded else raw_values * scale


def _adapt_module(network: Module) -> ModuleAdapter:
    if isinstance(network, nn.Module):
        return LinenAdapter(network)
    # A library that has not been imported cannot have created the module.
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(network, nnx.Module):
        from jmcts.training.adapters.nnx import NNXAdapter

        return NNXAdapter(network)
    equinox = sys.modules.get("equinox")
    module = network[0] if isinstance(network, tuple) and len(network) == 2 else network
    if equinox and isinstance(module, equinox.Module):
        from jmcts.training.adapters.equinox import EquinoxAdapter

        return EquinoxAdapter(network)
    if isinstance(network, type):
        raise TypeError(f"network is the class {network.__name__}; pass an instance of it")
    raise TypeError(
        f"network must be a Flax Linen, Flax NNX or Equinox module, got a {type(network).__name__}"
    )


def _require_same_leaves(name: str, variables: Variables, expected: Variables) -> None:
    """Raises a `ValueError` that names the first leaf that differs."""

    def list_shapes(tree: PyTree) -> dict[str, tuple[int, ...]]:
        leaves = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(path): np.shape(leaf) for path, leaf in leaves}

    shapes = list_shapes(variables)
    expected_shapes = list_shapes(expected)
    for path, expected_shape in expected_shapes.items():
        if path not in shapes:
            raise ValueError(f"{name}{path} is missing, expected shape {expected_shape}")
        if shapes[path] != expected_shape:
            raise ValueError(f"{name}{path} has shape {shapes[path]}, expected {expected_shape}")
    for path, shape in shapes.items():
        if path not in expected_shapes:
            raise ValueError(f"{name}{path} has shape {shape}, but the network has no such leaf")
