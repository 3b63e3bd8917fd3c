"""Default settings, chosen for the env and scaled to the hardware."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
from jax.sharding import Mesh

import jmcts
from jmcts.training.config import MAX_REPLAY_SIZE, Config, SettingValue, create_config
from jmcts.training.hardware import Hardware
from jmcts.utils.pytrees import count_bytes

Settings = dict[str, SettingValue]

# The settings whose defaults may differ between machines and between releases. The others define
# the problem or the experiment.
TUNED_SETTINGS = frozenset(
    {
        *("network", "width", "num_blocks", "bfloat16"),
        *("num_simulations", "num_games", "num_moves", "max_opening_moves"),
        *("target", "target_lambda", "policy_temperature"),
        *("replay_size", "batch_size", "num_updates"),
        *("optimizer", "learning_rate", "weight_decay", "value_weight"),
    }
)

_ZERO_SUM_GAME: Settings = {"bounded": True, "zero_sum": True}
_SMALL_PROBLEM: Settings = {
    "width": 64,
    "num_simulations": 16,
    "num_games": 128,
    "batch_size": 256,
    "replay_size": 2**14,
}
# These are solved in seconds on any device, so they are not scaled to the hardware.
_SMALL_PROBLEM_PRESETS: dict[str, Settings] = {
    "Bandit": {"max_opening_moves": 0, "target": "outcome", "max_episode_steps": 1},
    "CartPole": {"head": "q", "max_opening_moves": 16},
    "GridWorld": {"max_opening_moves": 16, "max_episode_steps": 200},
    "Pig": {**_ZERO_SUM_GAME, "max_opening_moves": 32, "replay_size": 2**16},
    "TicTacToe": {
        **_ZERO_SUM_GAME,
        "line_length": 3,
        "max_opening_moves": 6,
        "max_episode_steps": 9,
    },
}
# For two-player games that end in a win, a draw or a loss. Chosen on Othello, on a CPU.
_BOARD_GAME: Settings = {
    "network": "gated-mlp",
    "width": 96,
    "num_blocks": 3,
    "num_simulations": 8,
    "num_games": 512,
    "target_lambda": 0.8,
    "policy_temperature": 1.7,
    "replay_size": 2**17,
    "batch_size": 1024,
    "num_updates": 8,
    "optimizer": "soap",
    "learning_rate": 4e-3,
    "weight_decay": 0.02,
    "value_weight": 1.5,
}
# On a CPU, even these convolutions cost 20 times as much as the dense network. That pays if the
# actions are the cells and a dense input layer would be large too: in Go, but not in Hex.
_CONVOLUTIONAL_GAME_ON_CPU: Settings = {
    "network": "pooled-resnet",
    "width": 16,
    "num_blocks": 2,
    "num_games": 128,
    "target": "corrected-lambda",
    "target_lambda": 0.85,
    "replay_size": 2**15,
    "batch_size": 256,
    "num_updates": 8,
}
_MIN_CONVOLUTIONAL_OBSERVATION_SIZE = 1024
_CONNECT_FOUR: Settings = {
    "line_length": 4,
    "num_simulations": 12,
    "max_opening_moves": 12,
    "max_episode_steps": 42,
    "target": "corrected-lambda",
    "target_lambda": 0.85,
    "replay_size": 2**18,
    "batch_size": 2048,
    "num_updates": 5,
}

_TUNED_CPU_COUNT = 2
_MAX_CPU_BATCH_FACTOR = 4
_MAX_CPU_REPLAY_BYTES = 2**28  # for each `_TUNED_CPU_COUNT` devices
_MIN_GAMES_PER_DEVICE = 32
_MIN_BATCH_SIZE = 256
_MIN_REPLAY_ITERATIONS = 8
# Checkpoints contain the replay buffer, and the host makes a copy of it for each.
_MAX_REPLAY_MEMORY_SHARE = 1 / 32

# A simulation launches about 100 kernels, in 0.5 ms. With these sizes the network takes longer.
_GAMES_PER_ACCELERATOR = 4096
_BATCH_SIZE_PER_ACCELERATOR = 4096
_MAX_ACCELERATOR_BATCH_SIZE = 16_384
_ACCELERATOR_REPLAY_ITERATIONS = 16
_ACCELERATOR_SAMPLES_PER_MOVE = 4
_MIN_ACCELERATOR_SIMULATIONS = 16
# The largest network that one accelerator could evaluate this often at its peak is chosen.
_PEAK_EVALUATIONS_PER_SECOND = 6e6
_CONVOLUTIONAL_SIZES = ((32, 3), (64, 3), (64, 6), (128, 4), (128, 6), (128, 8))  # (width, blocks)
_DENSE_SIZES = ((128, 2), (256, 3), (512, 4))
_MIN_BOARD_SIDE = 3


class _EnvSizes(NamedTuple):
    """What the settings depend on, apart from the kind of problem."""

    example_bytes: int  # of one position in the replay buffer
    cell_count: int  # of the observation, or 0 if that is not a board
    observation_size: int  # its number of values, or 0 if it is not a board


def preset(env: jmcts.Env, *, mesh: Mesh | None = None, **changes: SettingValue) -> Config:
    """Returns the default configuration for an env on the given devices.

    The network, its dtype, and the sizes of self-play, of a batch and of the replay buffer follow
    the kind, the number and the memory of the devices. `train` resumes a run with the stored values
    of these, so the same program continues it on other hardware.

    For an env that is not built in, nothing is assumed about its returns.

    Args:
        env: The env to train on.
        mesh: The devices to train on. Defaults to the default device alone.
        **changes: `Config` fields that override the defaults.

    Returns:
        The configuration.

    Raises:
        TypeError: If a name in `changes` is not a `Config` field, or its value has the wrong type.
        ValueError: If a value in `changes` is out of range.
    """
    return create_preset(env, Hardware.from_mesh(mesh), changes)


def create_preset(
    env: jmcts.Env, hardware: Hardware, changes: Mapping[str, SettingValue]
) -> Config:
    """Implements `preset` for any hardware, which need not be present.

    Args:
        env: The env to train on.
        hardware: The devices to train on.
        changes: `Config` fields that override the defaults.

    Returns:
        The configuration.

    Raises:
        TypeError: As in `preset`.
        ValueError: As in `preset`.
    """
    built_in_name = get_env_name(env) if _is_built_in(env) else None
    if built_in_name in _SMALL_PROBLEM_PRESETS:
        defaults = create_config(_SMALL_PROBLEM | _SMALL_PROBLEM_PRESETS[built_in_name])
    else:
        sizes = _measure_env(env)
        defaults = create_config(
            _choose_problem_settings(env, built_in_name, sizes, hardware, changes)
        )
        if hardware.is_accelerator:
            defaults = _scale_to_accelerators(defaults, hardware, sizes)
        else:
            defaults = _scale_to_cpus(defaults, hardware.device_count)
        defaults = _limit_memory(defaults, hardware, sizes)

    settings = dataclasses.asdict(defaults) | dict(changes)
    if "replay_size" not in changes:
        # The other settings are validated first, with the largest buffer.
        validated = create_config(settings | {"replay_size": MAX_REPLAY_SIZE})
        settings["replay_size"] = max(defaults.replay_size, validated.moves_per_iteration)
    return _mark_defaults(create_config(settings), TUNED_SETTINGS - changes.keys())


def get_default_names(config: Config) -> frozenset[str]:
    """Returns the tuned settings of a configuration that a preset chose, and not its caller.

    Args:
        config: Any configuration.

    Returns:
        The names. There are none unless `config` itself is the result of `preset`.
    """
    return getattr(config, "_default_names", frozenset())


def restore_defaults(
    config: Config, stored: Mapping[str, SettingValue], stored_default_names: Collection[str] | None
) -> Config:
    """Replaces what a preset chose now by what one chose when a run started.

    Args:
        config: The configuration with which the run is to be resumed.
        stored: The run's settings.
        stored_default_names: Those that a preset chose, or None if the run does not record them.

    Returns:
        The run's configuration, unless a setting that either caller gave differs.
    """
    names = get_default_names(config)
    if stored_default_names is not None:
        names = names.intersection(stored_default_names)
    try:
        restored = create_config(
            dataclasses.asdict(config) | {name: stored[name] for name in names}
        )
    except ValueError:  # A setting that was given differs from the run's, which `train` reports.
        return config
    return _mark_defaults(restored, names)


def get_env_name(env: jmcts.Env) -> str:
    """Returns the name that identifies an env in presets and in `run.json`.

    Args:
        env: Any env.

    Returns:
        The name of the wrapped game or task for a pgx or gymnax adapter, else the class name.
    """
    class_name = type(env).__name__
    return getattr(env, "name", class_name) if _is_built_in(env) else class_name


def _is_built_in(env: jmcts.Env) -> bool:
    return type(env).__module__.startswith("jmcts.envs.")


def _mark_defaults(config: Config, names: frozenset[str]) -> Config:
    # It is not a field, so it affects no comparison, and `dataclasses.replace` drops it.
    object.__setattr__(config, "_default_names", names)
    return config


def _measure_env(env: jmcts.Env) -> _EnvSizes:
    state = jax.eval_shape(env.init, jax.random.key(0))
    example_bytes = 4 * env.num_actions + count_bytes(jax.tree.leaves(state))
    observation = jax.eval_shape(env.observe, state) if hasattr(env, "observe") else None
    shape = getattr(observation, "shape", ())
    if len(shape) not in (2, 3) or min(shape[:2]) < _MIN_BOARD_SIDE:
        return _EnvSizes(example_bytes, cell_count=0, observation_size=0)
    return _EnvSizes(example_bytes, math.prod(shape[:2]), math.prod(shape))


def _choose_problem_settings(
    env: jmcts.Env,
    built_in_name: str | None,
    sizes: _EnvSizes,
    hardware: Hardware,
    changes: Mapping[str, SettingValue],
) -> Settings:
    """Returns what differs from the defaults of `Config`, with the sizes for two CPU cores."""
    is_win_loss_game = built_in_name is not None and getattr(env, "max_return", None) == 1
    settings = dict(_ZERO_SUM_GAME) if is_win_loss_game else {}
    declared = settings | dict(changes)
    if env.num_players == 2 and declared.get("bounded") and declared.get("zero_sum"):
        settings |= _BOARD_GAME
        has_cell_actions = env.num_actions - sizes.cell_count in (0, 1)
        is_large = sizes.observation_size >= _MIN_CONVOLUTIONAL_OBSERVATION_SIZE
        if has_cell_actions and is_large and not hardware.is_accelerator:
            settings |= _CONVOLUTIONAL_GAME_ON_CPU
    if built_in_name == "ConnectFour":
        settings |= _CONNECT_FOUR
    return settings


def _scale_to_cpus(config: Config, device_count: int) -> Config:
    """Gives each core as many games as in tuning, and learns from each position as often."""
    factor = max(device_count // _TUNED_CPU_COUNT, 1)
    batch_factor = min(factor, _MAX_CPU_BATCH_FACTOR)
    return dataclasses.replace(
        config,
        num_games=config.num_games * factor,
        replay_size=config.replay_size * factor,
        batch_size=config.batch_size * batch_factor,
        num_updates=config.num_updates * factor // batch_factor,
    )


def _scale_to_accelerators(config: Config, hardware: Hardware, sizes: _EnvSizes) -> Config:
    num_games = _GAMES_PER_ACCELERATOR * hardware.device_count
    moves_per_iteration = num_games * config.num_moves
    batch_size = min(
        _BATCH_SIZE_PER_ACCELERATOR * hardware.device_count, _MAX_ACCELERATOR_BATCH_SIZE
    )
    width, num_blocks = _choose_network_size(hardware.peak_flops, sizes.cell_count)
    return dataclasses.replace(
        config,
        network="pooled-resnet" if sizes.cell_count else "gated-mlp",
        width=width,
        num_blocks=num_blocks,
        bfloat16=hardware.has_bfloat16,
        num_simulations=max(config.num_simulations, _MIN_ACCELERATOR_SIMULATIONS),
        num_games=num_games,
        replay_size=_ACCELERATOR_REPLAY_ITERATIONS * moves_per_iteration,
        batch_size=batch_size,
        num_updates=_ACCELERATOR_SAMPLES_PER_MOVE * moves_per_iteration // batch_size,
        # Muon has only matrix products, whereas SOAP's QR decompositions are library calls.
        optimizer="muon",
        learning_rate=2e-3,
    )


def _choose_network_size(peak_flops: float, cell_count: int) -> tuple[int, int]:
    """Returns the largest width and number of blocks that the FLOP budget allows, or the least."""
    candidates = _CONVOLUTIONAL_SIZES if cell_count else _DENSE_SIZES
    # A block has two convolutions of 3 by 3 for each cell, or three dense layers.
    matrices_per_block = 18 * cell_count if cell_count else 3
    affordable = [
        (width, num_blocks)
        for width, num_blocks in candidates
        if 2 * num_blocks * matrices_per_block * width**2
        <= peak_flops / _PEAK_EVALUATIONS_PER_SECOND
    ]
    return affordable[-1] if affordable else candidates[0]


def _limit_memory(config: Config, hardware: Hardware, sizes: _EnvSizes) -> Config:
    """Shrinks the replay buffer to its memory budget, and then the iteration to fit the buffer."""
    max_bytes = _MAX_REPLAY_MEMORY_SHARE * hardware.memory_bytes
    if hardware.is_accelerator:
        max_bytes *= hardware.device_count
    else:
        cpu_factor = max(hardware.device_count // _TUNED_CPU_COUNT, 1)
        max_bytes = min(max_bytes, _MAX_CPU_REPLAY_BYTES * cpu_factor)
    # A power of 2 is the same on hosts whose memory differs slightly.
    capacity = 2 ** int(math.log2(max(max_bytes / sizes.example_bytes, 1)))
    while (
        capacity < _MIN_REPLAY_ITERATIONS * config.moves_per_iteration
        and config.num_games >= 2 * _MIN_GAMES_PER_DEVICE * hardware.device_count
    ):
        config = dataclasses.replace(config, num_games=config.num_games // 2)
        if config.batch_size >= 2 * _MIN_BATCH_SIZE:
            config = dataclasses.replace(config, batch_size=config.batch_size // 2)
        else:
            config = dataclasses.replace(config, num_updates=max(config.num_updates // 2, 1))
    replay_size = max(min(config.replay_size, capacity), config.moves_per_iteration)
    return dataclasses.replace(config, replay_size=replay_size)
