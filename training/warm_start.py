"""Starting a run from the weights of another, or from its whole training state."""

import dataclasses
import logging
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import jmcts
from jmcts.training import compatibility
from jmcts.training.adapters.network import Module, NetworkAdapter, Weights
from jmcts.training.checkpointing import serialization, store
from jmcts.training.config import Config, SettingValue, create_config
from jmcts.training.description import RunSetup, read_config, read_description
from jmcts.training.distributed import ProcessGroup
from jmcts.training.errors import RunError
from jmcts.training.hardware import Hardware
from jmcts.training.identity.network_probes import trace_weights
from jmcts.training.identity.observations import trace_observation
from jmcts.training.loading import RunReference, load_weights, parse_run
from jmcts.training.presets import create_preset
from jmcts.training.run_directory import DESCRIPTION_FILE
from jmcts.utils.pytrees import PyTree

# The settings that determine the shapes of a built-in network's weights.
_ARCHITECTURE_SETTINGS = ("network", "head", "width", "num_blocks", "line_length", "zero_sum")
_OPTIMIZER_PREFIX = "optimizer_state"

_logger = logging.getLogger("jmcts")


@dataclasses.dataclass
class WarmStart:
    """The options `initial_weights` and `continue_from` of `train`.

    Attributes:
        origin: The given option and a description of its value, for `run.json`.
        parameters: The value of `initial_weights`, unless that is a run.
        source: The run that either option names, or None.
    """

    origin: dict[str, str]
    parameters: object = None
    source: RunReference | None = None

    @classmethod
    def from_options(
        cls, initial_weights: object, continue_from: str | os.PathLike[str] | None
    ) -> Self:
        """Validates the options, without reading any run.

        Args:
            initial_weights: A run, any weights that `Trainer` takes, or None.
            continue_from: A run, or None.

        Returns:
            The warm start, whose `origin` is empty if both are None.

        Raises:
            ValueError: If both are given, or one is a URL.
        """
        if continue_from is not None:
            if initial_weights is not None:
                raise ValueError("give either initial_weights or continue_from, got both")
            source = parse_run("continue_from", continue_from)
            return cls({"continue_from": str(Path(continue_from))}, source=source)
        if isinstance(initial_weights, str | os.PathLike):
            source = parse_run("initial_weights", initial_weights)
            return cls({"initial_weights": str(Path(initial_weights))}, source=source)
        if initial_weights is None:
            return cls({})
        checksum = _compute_checksum(initial_weights)
        return cls({"initial_weights": f"arrays with CRC-32 {checksum:08x}"}, initial_weights)

    def create_config(
        self,
        env: jmcts.Env,
        run_directory: Path,
        changes: Mapping[str, SettingValue],
        mesh: Mesh | None = None,
    ) -> Config:
        """Creates the default configuration, which depends on the source run if there is one.

        Args:
            env: The env.
            run_directory: The directory of the new run.
            changes: `Config` fields that override the defaults.
            mesh: The devices to train on, or None for the default device.

        Returns:
            The env's preset, with the source's architecture for `initial_weights`, or the source's
            whole configuration for `continue_from`.

        Raises:
            RunError: If the source is not a valid run.
        """
        hardware = Hardware.from_mesh(mesh)
        if self.source is None:
            return create_preset(env, hardware, changes)
        # The same call must resume the run even if its source has since been deleted.
        is_resumed = (run_directory / DESCRIPTION_FILE).is_file()
        inherited = dataclasses.asdict(
            read_config(run_directory if is_resumed else self.source.directory)
        )
        if "continue_from" in self.origin:
            return create_config(inherited | dict(changes))
        architecture = {name: inherited[name] for name in _ARCHITECTURE_SETTINGS}
        return create_preset(env, hardware, architecture | dict(changes))

    def load_initial_weights(self, env: jmcts.Env, network: Module | None) -> object:
        """Loads the weights for `Trainer`, and fixes which checkpoint of the source is used.

        Args:
            env: The env of the new run.
            network: Its custom network, or None.

        Returns:
            The weights, or None if there is no warm start.

        Raises:
            RunError: If the source cannot be read, needs `network`, or is to be continued on
                another env.
        """
        if self.source is None:
            return self.parameters
        description = read_description(self.source.directory)
        if network is None and (stored_network := description["network"]) is not None:
            raise compatibility.create_missing_network_error(self.source.directory, stored_network)
        if "continue_from" in self.origin:
            compatibility.require_same_env(self.source.directory, description, env)
        iteration, weights = load_weights(self.source)
        self.source = self.source._replace(iteration=iteration)
        return weights

    def create_state(self, setup: RunSetup, processes: ProcessGroup) -> PyTree:
        """Creates the first state of a run. Every process must call this.

        With `continue_from`, the optimizer's state and the self-play data are each kept if the new
        settings leave their meaning and shapes unchanged.

        Args:
            setup: The new run, whose trainer has the result of `load_initial_weights`.
            processes: The processes of the run.

        Returns:
            The state, on the trainer's devices.
        """
        trainer = setup.trainer
        state = trainer.init(jax.random.key(trainer.config.seed))
        if self.source is None or "continue_from" not in self.origin:
            return state
        directory, iteration = self.source
        assert iteration is not None
        try:
            stored = store.read_item(directory, iteration, store.STATE_ITEM).arrays
        except RunError:
            _logger.warning(
                "checkpoint %d of %s has no training state, so only its weights are kept",
                iteration,
                directory,
            )
            return state
        host_state = serialization.gather_host_state(processes, state)
        expected = serialization.flatten_state(host_state)
        stored = serialization.adapt_arrays(stored, expected)
        components = read_description(directory)["components"]
        kept_arrays: dict[str, np.ndarray] = {}
        for part, is_optimizer, is_reusable in (
            # A custom optimizer's state may hold the hyperparameters that were meant to change.
            ("the optimizer's state", True, "optimizer" not in {*components, *setup.components}),
            ("the games and the replay buffer", False, "targets" not in setup.components),
        ):
            arrays = _select_part(stored, is_optimizer=is_optimizer)
            expected_arrays = _select_part(expected, is_optimizer=is_optimizer)
            differences = serialization.list_shape_differences(part, arrays, expected_arrays)
            if is_reusable and not differences:
                kept_arrays |= arrays
            else:
                _logger.warning("the new settings cannot reuse %s of %s", part, directory)
        host_state = serialization.replace_arrays(host_state, kept_arrays)
        return serialization.shard_host_state(trainer, host_state)


def create_placeholder_weights(env: jmcts.Env, config: Config, network: Module | None) -> Weights:
    """Creates weights that tell a trainer of a warm start, for a checkpoint to replace.

    Args:
        env: The env.
        config: The settings.
        network: The custom network, or None.

    Returns:
        Zeros in the shapes of the network's weights.
    """
    shapes = trace_weights(NetworkAdapter.from_config(env, config, network), trace_observation(env))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def _select_part(arrays: Mapping[str, np.ndarray], *, is_optimizer: bool) -> dict[str, np.ndarray]:
    """Returns the optimizer's arrays, or all others except the key, which the new seed gives."""
    return {
        name: array
        for name, array in arrays.items()
        if name.startswith(_OPTIMIZER_PREFIX) == is_optimizer and name != "key"
    }


def _compute_checksum(weights: object) -> int:
    checksum = 0
    for leaf in jax.tree.leaves(weights):
        if hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating):
            checksum = zlib.crc32(np.asarray(leaf).tobytes(), checksum)
    return checksum
