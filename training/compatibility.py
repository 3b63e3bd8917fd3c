"""Refuses to use a run with another env, network or configuration, and names what differs."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

import jax

import jmcts
from jmcts.training.adapters.network import NetworkAdapter, Weights
from jmcts.training.checkpointing.serialization import list_shape_differences
from jmcts.training.description import (
    NetworkDescription,
    RunDescription,
    RunSetup,
    read_env_probes,
)
from jmcts.training.errors import RunError
from jmcts.training.identity.env_probes import compare_env_probes
from jmcts.training.identity.network_probes import (
    compare_network_probes,
    record_network_probe,
    trace_weights,
)
from jmcts.training.identity.observations import rebuild_observation, trace_observation
from jmcts.training.identity.parameters import compare_parameters, describe_parameters
from jmcts.training.presets import get_env_name
from jmcts.training.run_directory import DESCRIPTION_FILE
from jmcts.utils.pytrees import PyTree

_MAX_LISTED_DIFFERENCES = 8
_TRANSFER_HINT = "To start a new run from its weights, use initial_weights= (--initial-weights)"


def require_same_run(run_directory: Path, stored: RunDescription, setup: RunSetup) -> None:
    """Checks that a call of `train` may resume a run.

    Args:
        run_directory: The run directory.
        stored: The content of its `run.json`.
        setup: What the call would train with.

    Raises:
        RunError: If anything differs. The origin of the initial weights may be omitted.
    """
    trainer = setup.trainer
    require_same_env(run_directory, stored, trainer.env)
    differences = [
        *_compare_values(stored["config"], dataclasses.asdict(trainer.config)),
        *_compare_values(stored["components"], setup.components),
        *_compare_values(stored["origin"], setup.origin or stored["origin"]),
    ]
    if differences:
        raise RunError(
            f"{run_directory} contains a run with another configuration: {_join(differences)}. To "
            "continue it in a new directory, use continue_from= (--continue-from)"
        )
    network = stored["network"]
    if network is None and setup.has_custom_network:
        name = type(trainer.model.module).__name__
        raise RunError(f"{run_directory} was trained with the built-in network, got a {name}")
    if network is not None:
        if not setup.has_custom_network:
            raise create_missing_network_error(run_directory, network)
        observation = trace_observation(trainer.env)
        differences = _compare_networks(network, trainer.model, observation, is_training=True)
        _raise_differences(f"{run_directory} was trained with another network", differences)


def require_same_env(run_directory: Path, stored: RunDescription, env: jmcts.Env) -> None:
    """Checks that a run was trained on an env.

    Args:
        run_directory: The run directory.
        stored: The content of its `run.json`.
        env: The env.

    Raises:
        RunError: If the env's sizes, parameters or behaviour differ. Its name counts only where
            its behaviour cannot be compared.
    """
    stored_env = stored["env"]
    observation = trace_observation(env) if hasattr(env, "observe") else None
    differences = _compare_values(
        {
            "num_actions": stored_env["num_actions"],
            "num_players": stored_env["num_players"],
            "observation_shapes": stored["observation_shapes"],
        },
        {
            "num_actions": int(env.num_actions),
            "num_players": int(env.num_players),
            "observation_shapes": [leaf.shape for leaf in jax.tree.leaves(observation)],
        },
    )
    # Format version 1 has no private or nested attributes, so any public one may stand for them.
    parameters = describe_parameters(env, all_attributes=stored["format_version"] == 1)
    parameter_differences, renamed_functions = compare_parameters(
        stored_env["parameters"], parameters
    )
    differences = list(dict.fromkeys(parameter_differences + differences))
    is_behaviour_compared = False
    if not differences and (probes := read_env_probes(run_directory, stored)) is not None:
        differences, is_behaviour_compared = compare_env_probes(env, probes)
    if differences or not is_behaviour_compared:
        names = _compare_values({"name": stored_env["name"]}, {"name": get_env_name(env)})
        differences = names + differences
    if differences:
        differences += renamed_functions
    _raise_differences(f"{run_directory} was trained on another env", differences)


def require_same_network(
    run_directory: Path,
    stored: RunDescription,
    model: NetworkAdapter,
    weights: Weights,
    *,
    built_in_model: NetworkAdapter | None,
    env: jmcts.Env | None,
) -> None:
    """Checks that a network computes what a run's network did in inference mode.

    Args:
        run_directory: The run directory.
        stored: The content of its `run.json`.
        model: The network.
        weights: The run's weights.
        built_in_model: The run's network, unless that was a custom one.
        env: Supplies the structure of observations. Without it, the stored one is used.

    Raises:
        RunError: If the weights do not fit the network, or its outputs differ. Its name counts
            only where its outputs cannot be compared.
    """
    observation = trace_observation(env) if env is not None else _guess_observation(stored)
    try:
        differences = list_shape_differences(
            "the weight", weights.params, trace_weights(model, observation).params
        )
    except Exception:
        if env is not None:
            raise
        # The network needs more than the run records, such as the methods of an observation.
        observation = None
        differences = []
    if not differences:
        network = stored["network"]
        if network is None:
            assert built_in_model is not None
            probe = None
            if observation is not None:
                probe = record_network_probe(built_in_model, observation)
            name = type(built_in_model.module).__name__
            network = NetworkDescription(name=name, parameters={}, probe=probe)
        differences = _compare_networks(network, model, observation, is_training=False)
    _raise_differences(f"{run_directory} was trained with another network", differences)


def create_missing_network_error(run_directory: Path, network: NetworkDescription) -> RunError:
    """Creates the error for a run whose custom network was not passed.

    Args:
        run_directory: The run directory.
        network: The run's network.

    Returns:
        The error.
    """
    return RunError(
        f"{run_directory} was trained with a {network['name']}; pass it as network= "
        "(--network MODULE:NAME)"
    )


def _compare_networks(
    stored: NetworkDescription, model: NetworkAdapter, observation: PyTree, *, is_training: bool
) -> list[str]:
    names = _compare_values({"name": stored["name"]}, {"name": type(model.module).__name__})
    parameter_differences, renamed_functions = compare_parameters(
        stored["parameters"], describe_parameters(model.module, is_network=True)
    )
    if stored["probe"] is None or observation is None:
        return names + parameter_differences + renamed_functions
    differences = compare_network_probes(stored["probe"], record_network_probe(model, observation))
    # A parameter such as a dropout rate matters only in training mode, which is not probed.
    if differences or (is_training and parameter_differences):
        return names + parameter_differences + renamed_functions + differences
    return []


def _guess_observation(stored: RunDescription) -> PyTree:
    shapes = stored["observation_shapes"]
    if stored["observation_leaves"] is not None:
        return rebuild_observation(stored["observation_leaves"], shapes)
    leaves = tuple(jax.ShapeDtypeStruct(tuple(shape), "float32") for shape in shapes)
    return leaves[0] if len(leaves) == 1 else leaves


def _compare_values(stored: Mapping[str, object], requested: Mapping[str, object]) -> list[str]:
    # The round trip gives both sides the same types, such as lists for tuples.
    requested = json.loads(json.dumps(dict(requested)))
    return [
        f"{name} is {stored.get(name)!r} in {DESCRIPTION_FILE}, got {requested.get(name)!r}"
        for name in sorted(stored.keys() | requested.keys())
        if stored.get(name) != requested.get(name)
    ]


def _join(differences: list[str]) -> str:
    text = "; ".join(differences[:_MAX_LISTED_DIFFERENCES])
    omitted_count = len(differences) - _MAX_LISTED_DIFFERENCES
    return f"{text}; and {omitted_count} more" if omitted_count > 0 else text


def _raise_differences(summary: str, differences: list[str]) -> None:
    if differences:
        raise RunError(f"{summary}: {_join(differences)}. {_TRANSFER_HINT}")
