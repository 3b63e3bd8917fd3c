"""`run.json` and `probes.npz`: what a run was trained with. Reading migrates older formats."""

import dataclasses
import io
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

import jax
import numpy as np

from jmcts.training.config import Config, SettingValue, create_config
from jmcts.training.errors import RunError
from jmcts.training.identity.env_probes import Probes, record_env_probes
from jmcts.training.identity.network_probes import NetworkProbe, record_network_probe
from jmcts.training.identity.observations import (
    ObservationLeaf,
    describe_observation,
    trace_observation,
)
from jmcts.training.identity.parameters import Parameters, describe_parameters, describe_value
from jmcts.training.presets import get_default_names, get_env_name
from jmcts.training.run_directory import DESCRIPTION_FILE, PROBES_FILE, write_atomically
from jmcts.training.trainable import Trainable
from jmcts.utils.pytrees import PyTree

FORMAT_VERSION = 2

# The first runs of format version 1 lack these settings, and behaved as with these values.
_IMPLICIT_SETTINGS: dict[str, SettingValue] = {"num_workers": 1, "num_trees": 1}

_logger = logging.getLogger("jmcts")


class EnvDescription(TypedDict):
    """An env in `run.json`. Its behaviour is in `probes.npz`.

    Attributes:
        name: The result of `get_env_name`.
        num_actions: The env's number of actions.
        num_players: The env's number of players.
        parameters: The result of `describe_parameters`.
    """

    name: str
    num_actions: int
    num_players: int
    parameters: Parameters


class NetworkDescription(TypedDict):
    """A custom network in `run.json`.

    Attributes:
        name: Its class name.
        parameters: The result of `describe_parameters`, without arrays.
        probe: Its behaviour, or None in format version 1.
    """

    name: str
    parameters: Parameters
    probe: NetworkProbe | None


class RunDescription(TypedDict):
    """The content of `run.json`.

    Attributes:
        format_version: The version in which the file was written.
        env: The env.
        config: The fields of `Config`.
        preset_settings: The names of those that a preset chose, or None if the file lacks them.
        observation_shapes: The shape of each leaf of one observation.
        observation_leaves: The path and dtype of each, or None in format version 1.
        network: The custom network, or None for the one that `config` specifies.
        components: A JSON value for each other custom component, by its option's name.
        origin: The option that gave the initial weights and its source; empty if there was none.
    """

    format_version: int
    env: EnvDescription
    config: dict[str, SettingValue]
    preset_settings: list[str] | None
    observation_shapes: list[list[int]]
    observation_leaves: list[ObservationLeaf] | None
    network: NetworkDescription | None
    components: dict[str, object]
    origin: dict[str, str]


@dataclasses.dataclass(frozen=True)
class RunSetup:
    """What a call of `train` is about to train with.

    Attributes:
        trainer: Supplies the env, the configuration and the network.
        has_custom_network: Whether the caller supplied the network.
        components: As in `RunDescription`.
        origin: As in `RunDescription`.
    """

    trainer: Trainable
    has_custom_network: bool
    components: Mapping[str, object]
    origin: Mapping[str, str]


def write_description(run_directory: Path, setup: RunSetup) -> None:
    """Probes the env and the network, and writes `probes.npz` and then `run.json`.

    Args:
        run_directory: The locked run directory.
        setup: What the run is trained with.

    Raises:
        OSError: If writing fails.
    """
    trainer = setup.trainer
    env = trainer.env
    module = trainer.model.module
    observation = trace_observation(env)
    earlier_env_parameters = describe_parameters(env)
    probes = record_env_probes(env)
    network = None
    if setup.has_custom_network:
        earlier_network_parameters = describe_parameters(module, is_network=True)
        probe = record_network_probe(trainer.model, observation)
        network_parameters = describe_parameters(module, is_network=True)
        network = NetworkDescription(
            name=type(module).__name__,
            parameters=_select_unchanged(earlier_network_parameters, network_parameters),
            probe=probe,
        )
    description = RunDescription(
        format_version=FORMAT_VERSION,
        env=EnvDescription(
            name=get_env_name(env),
            num_actions=int(env.num_actions),
            num_players=int(env.num_players),
            parameters=_select_unchanged(earlier_env_parameters, describe_parameters(env)),
        ),
        config=dataclasses.asdict(trainer.config),
        preset_settings=sorted(get_default_names(trainer.config)),
        observation_shapes=[list(leaf.shape) for leaf in jax.tree.leaves(observation)],
        observation_leaves=describe_observation(observation),
        network=network,
        components=dict(setup.components),
        origin=dict(setup.origin),
    )
    archive = io.BytesIO()
    np.savez_compressed(archive, allow_pickle=False, **probes)
    write_atomically(run_directory / PROBES_FILE, archive.getvalue())
    content = json.dumps(description, indent=2) + "\n"
    write_atomically(run_directory / DESCRIPTION_FILE, content.encode())


def read_description(run_directory: Path) -> RunDescription:
    """Reads `run.json`.

    Args:
        run_directory: The run directory.

    Returns:
        The description, with the keys of the current format.

    Raises:
        RunError: If the file is missing or damaged, or has an unknown format version.
    """
    path = run_directory / DESCRIPTION_FILE
    if not path.is_file():
        raise RunError(f"{run_directory} is not a jmcts run: it has no {DESCRIPTION_FILE}")
    try:
        description = json.loads(path.read_bytes())
        version = description["format_version"]
        if version == 1:
            description = _migrate_version_1(description)
        if version in (1, FORMAT_VERSION):
            description.setdefault("preset_settings", None)
            _require_keys(description, RunDescription)
            _require_keys(description["env"], EnvDescription)
            if description["network"] is not None:
                _require_keys(description["network"], NetworkDescription)
            description["config"] = dataclasses.asdict(create_config(description["config"]))
            return description
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunError(f"{path} is damaged, or is not from jmcts: {error!r}") from None
    raise RunError(
        f"{run_directory} has format version {version}, expected at most {FORMAT_VERSION}"
    )


def read_config(run_directory: Path) -> Config:
    """Reads the configuration in `run.json`.

    Args:
        run_directory: The run directory.

    Returns:
        The configuration.

    Raises:
        RunError: As in `read_description`.
    """
    return create_config(read_description(run_directory)["config"])


def read_env_probes(run_directory: Path, description: RunDescription) -> Probes | None:
    """Reads `probes.npz`. The weights do not depend on it, so damage gives only a warning.

    Args:
        run_directory: The run directory.
        description: The content of `run.json`.

    Returns:
        The probes, or None if they are damaged or the format has none.
    """
    if description["format_version"] == 1:
        return None
    path = run_directory / PROBES_FILE
    try:
        with path.open("rb") as file:
            return dict(np.load(file, allow_pickle=False))
    except Exception as error:  # NumPy, zipfile and zlib raise many types for a damaged file
        _logger.warning("%s is damaged, so the env's behaviour is not compared: %s", path, error)
        return None


def _migrate_version_1(description: PyTree) -> RunDescription:
    env = description["env"]
    network = None
    if network_name := description.get("own_network"):
        network = NetworkDescription(name=network_name, parameters={}, probe=None)
    return RunDescription(
        format_version=1,
        env=EnvDescription(
            name=env["name"],
            num_actions=env["num_actions"],
            num_players=env["num_players"],
            parameters={name: describe_value(value) for name, value in env["settings"].items()},
        ),
        config=_IMPLICIT_SETTINGS | description["config"],
        preset_settings=None,
        observation_shapes=description["observation_shapes"],
        observation_leaves=None,
        network=network,
        components={"optimizer": "custom"} if description.get("own_optimizer") else {},
        origin={},
    )


def _require_keys(content: Mapping[str, object], description_class: type) -> None:
    if missing_keys := description_class.__annotations__.keys() - content.keys():
        raise KeyError(min(missing_keys))


def _select_unchanged(earlier: Parameters, later: Parameters) -> Parameters:
    """Drops what probing has changed, such as a call counter, as it is not a parameter."""
    return {path: value for path, value in later.items() if earlier.get(path, ...) == value}
