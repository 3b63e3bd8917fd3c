"""What the training loop needs from a trainer."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Protocol, TypeAlias

from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

import jmcts
from jmcts.training.adapters.network import NetworkAdapter, NetworkEvaluator
from jmcts.training.config import Config
from jmcts.utils.pytrees import PyTree

# Maps a state, which may be donated, and the completed fraction of the run to the next state and
# scalar metrics. It need not wait for the device.
Phase: TypeAlias = Callable[[PyTree, ArrayLike], tuple[PyTree, Mapping[str, Array]]]


class Trainable(Protocol):
    """A source of training iterations, such as `Trainer`.

    Its state is a named tuple of array pytrees, all of which are saved. Its field `weights` has
    the evaluator's `Weights`. A trainer that plays games also has `num_games`, from which the
    moves are counted.
    """

    @property
    def env(self) -> jmcts.Env:
        """The env."""

    @property
    def config(self) -> Config:
        """The settings."""

    @property
    def mesh(self) -> Mesh | None:
        """The devices, or None for the default device."""

    @property
    def model(self) -> NetworkAdapter:
        """The network."""

    def init(self, key: Array) -> PyTree:
        """Creates the initial state. It must work under `jax.eval_shape`.

        Args:
            key: A PRNG key.

        Returns:
            The state.
        """

    @property
    def phases(self) -> Mapping[str, Phase]:
        """The parts of an iteration in order, by name: `self_play` if any, and `learning`.

        Among their metrics, `updates` is required, and `episodes` and the names in
        `FAULT_MESSAGES` are optional counts. All others are logged if `updates` is not 0.
        """

    def start_compilation(self) -> list[Future]:
        """Traces `init` and the phases, and compiles them in parallel threads.

        Returns:
            The compilations.
        """

    def evaluator(self, state: PyTree) -> NetworkEvaluator:
        """Creates an evaluator that stays valid when `state` is donated.

        Args:
            state: The current state.

        Returns:
            The evaluator.
        """

    def shard_state(self, state: PyTree) -> PyTree:
        """Transfers a state to the trainer's devices.

        Args:
            state: A complete state of NumPy arrays.

        Returns:
            The state on the devices.
        """
