"""Loading the evaluator and the configuration of a saved run."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import jmcts
from jmcts.training import compatibility
from jmcts.training.adapters.network import Module, NetworkAdapter, NetworkEvaluator, Weights
from jmcts.training.checkpointing import serialization, store
from jmcts.training.config import Config, create_config
from jmcts.training.description import read_config, read_description
from jmcts.training.errors import RunError
from jmcts.utils.paths import validate_local_path


class RunReference(NamedTuple):
    """A run, or one of its checkpoints.

    Attributes:
        directory: The run directory.
        iteration: The checkpoint, or None for the latest that is not damaged.
    """

    directory: Path
    iteration: int | None


def load(
    run: str | os.PathLike[str],
    *,
    iteration: int | None = None,
    network: Module | None = None,
    env: jmcts.Env | None = None,
) -> NetworkEvaluator:
    """Loads the evaluator of a run. Loading executes no stored code, and imports no named module.

    Args:
        run: The run directory, or `DIRECTORY@ITERATION` for one of its checkpoints.
        iteration: The checkpoint to load. Defaults to the latest that is not damaged.
        network: The module, which is required if the run was trained with a custom one. It must
            compute what that one did.
        env: If given, the run must have been trained on an env with the same parameters and
            behaviour.

    Returns:
        An evaluator for `jmcts.MCTS`.

    Raises:
        ValueError: If `run` is a URL, or names another checkpoint than `iteration`.
        RunError: If `run` is not a valid run, the checkpoint is missing or damaged, `network` is
            required but not given, or `network` or `env` does not match.
    """
    reference = parse_run("run", run)
    if iteration is not None:
        if reference.iteration not in (None, iteration):
            raise ValueError(
                f"run={str(run)!r} names checkpoint {reference.iteration}, but {iteration=}"
            )
        reference = reference._replace(iteration=iteration)
    run_directory = reference.directory
    description = read_description(run_directory)
    if network is None and description["network"] is not None:
        raise compatibility.create_missing_network_error(run_directory, description["network"])
    if env is not None:
        compatibility.require_same_env(run_directory, description, env)
    create_model = functools.partial(
        NetworkAdapter.create,
        create_config(description["config"]),
        num_actions=description["env"]["num_actions"],
        num_players=description["env"]["num_players"],
        observation_shapes=tuple(map(tuple, description["observation_shapes"])),
    )
    model = create_model(network)
    _, weights = load_weights(reference)
    if network is not None:
        built_in_model = create_model(None) if description["network"] is None else None
        compatibility.require_same_network(
            run_directory, description, model, weights, built_in_model=built_in_model, env=env
        )
    return model.create_evaluator(weights)


def load_config(run: str | os.PathLike[str]) -> Config:
    """Loads the configuration of a run.

    Args:
        run: The run directory, or `DIRECTORY@ITERATION`.

    Returns:
        The configuration, which `dataclasses.replace` can change for `train(continue_from=run)`.

    Raises:
        ValueError: If `run` is a URL.
        RunError: If `run` is not a valid run.
    """
    return read_config(parse_run("run", run).directory)


def has_custom_network(run: str | os.PathLike[str]) -> bool:
    """Tests whether `load` needs `network` for a run.

    Args:
        run: The run directory, or `DIRECTORY@ITERATION`.

    Returns:
        Whether the run was trained with a custom network.

    Raises:
        RunError: If `run` is not a valid run.
    """
    return read_description(parse_run("run", run).directory)["network"] is not None


def parse_run(name: str, run: str | os.PathLike[str]) -> RunReference:
    """Splits off a suffix `@ITERATION`, unless it is part of an existing directory's name.

    Args:
        name: The parameter's name, for the error message.
        run: The run directory, or `DIRECTORY@ITERATION`.

    Returns:
        The directory and the iteration.

    Raises:
        TypeError: If `run` is not a path.
        ValueError: If `run` is a URL.
    """
    path = validate_local_path(name, run)
    directory, _, suffix = str(path).rpartition("@")
    if not directory or not suffix.isdecimal() or path.exists():
        return RunReference(path, None)
    return RunReference(Path(directory), int(suffix))


def load_weights(reference: RunReference) -> tuple[int, Weights]:
    """Loads the weights of a checkpoint, whatever network they are for.

    Args:
        reference: The checkpoint.

    Returns:
        Its iteration and its weights.

    Raises:
        RunError: If the checkpoint is missing or damaged.
    """
    run_directory, iteration = reference
    read_weights = functools.partial(serialization.read_weights, run_directory)
    if iteration is None:
        return store.load_latest_valid(run_directory, read_weights)
    saved_iterations = store.list_iterations(run_directory)
    if iteration not in saved_iterations:
        raise RunError(f"{run_directory} has no checkpoint {iteration}; it has {saved_iterations}")
    return iteration, read_weights(iteration)
