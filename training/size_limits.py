"""Refuses a configuration that is too large, before anything is compiled or written."""

from typing import NamedTuple

import jax

from jmcts.backend.config import get_default_platform
from jmcts.backend.memory import get_memory_limit
from jmcts.backend.tracing import get_array_type, iterate_equations
from jmcts.training.config import Config
from jmcts.training.identity.observations import trace_observation
from jmcts.training.trainable import Trainable
from jmcts.utils.pytrees import PyTree, count_bytes

# Above these, tracing or a single iteration takes too long, however much memory there is.
_MAX_SETTINGS = {
    "num_blocks": 256,
    "max_opening_moves": 100_000,
    "num_moves": 100_000,
    "num_updates": 1_000_000,
}
_LAYER_PRIMITIVES = ("dot_general", "conv_general_dilated")
_BYTES_PER_EDGE = 8  # a lower bound: the visit count and Q


class _Allocation(NamedTuple):
    """A lower bound on one use of memory."""

    description: str
    byte_count: float
    is_replicated: bool  # whether every device has all of it, instead of a share
    settings: tuple[str, ...]  # the fields of `Config` that determine it


def check_setting_limits(config: Config) -> None:
    """Checks the settings that must be bounded before a trainer is traced.

    Args:
        config: The settings.

    Raises:
        ValueError: If a setting exceeds its limit.
    """
    for name, maximum in _MAX_SETTINGS.items():
        if (value := getattr(config, name)) > maximum:
            raise ValueError(f"{name} must be at most {maximum:,}, got {value:,}")


def check_training_memory(trainer: Trainable, *, has_custom_network: bool) -> None:
    """Checks that a lower bound on the memory of training fits. It only traces the trainer.

    Args:
        trainer: The trainer.
        has_custom_network: Whether `width` and `num_blocks` have no effect.

    Raises:
        MemoryError: If it does not fit. The message names the settings of the largest allocation.
    """
    network_settings = () if has_custom_network else ("width", "num_blocks")
    allocations = _list_allocations(trainer, network_settings)
    mesh = trainer.mesh
    device = mesh.local_devices[0] if mesh else None
    is_cpu = (device.platform if device else get_default_platform()) == "cpu"
    device_count = mesh.size if mesh else 1
    # CPU devices share the host's memory.
    sharing_count = len(mesh.local_devices) if mesh and is_cpu else 1

    def count_local_bytes(allocation: _Allocation) -> float:
        shard_count = 1 if allocation.is_replicated else device_count
        return allocation.byte_count / shard_count * sharing_count

    required_bytes = sum(map(count_local_bytes, allocations))
    limit = get_memory_limit(device)
    if required_bytes <= limit:
        return
    largest = max(allocations, key=count_local_bytes)
    settings = ", ".join(f"{name}={getattr(trainer.config, name):,}" for name in largest.settings)
    raise MemoryError(
        f"training needs at least {required_bytes / 1e9:,.1f} GB of memory, and has "
        f"{limit / 1e9:,.1f} GB. The largest part is {count_local_bytes(largest) / 1e9:,.1f} GB "
        f"for {largest.description}" + (f", set by {settings}" if settings else "")
    )


def _list_allocations(trainer: Trainable, network_settings: tuple[str, ...]) -> list[_Allocation]:
    config = trainer.config
    env = trainer.env
    key = jax.random.key(0)
    state = jax.eval_shape(trainer.init, key)
    observation = trace_observation(env)
    activation_bytes = _count_activation_bytes(trainer, state.weights, observation)

    def count_field_bytes(*names: str) -> int:
        return count_bytes(jax.tree.leaves([getattr(state, name, None) for name in names]))

    allocations = [
        _Allocation(
            "the network's weights, gradients and optimizer state",
            count_field_bytes("weights", "weights", "optimizer_state"),
            is_replicated=True,
            settings=network_settings,
        ),
        _Allocation(
            "the activations of a batch",
            config.batch_size * activation_bytes,
            is_replicated=False,
            settings=("batch_size", *network_settings),
        ),
    ]
    if not hasattr(state, "games"):
        return allocations
    env_state_bytes = count_bytes(jax.tree.leaves(jax.eval_shape(env.init, key)))
    node_bytes = env_state_bytes + _BYTES_PER_EDGE * env.num_actions
    delay_settings = {"n-step": ("num_target_steps",), "search": ()}
    return [
        *allocations,
        _Allocation(
            "the replay buffer",
            count_field_bytes("replay"),
            is_replicated=False,
            settings=("replay_size",),
        ),
        _Allocation(
            "the moves that wait for their targets",
            # An iteration concatenates its own moves to a copy of the waiting ones.
            count_field_bytes("games", "waiting", "waiting")
            + config.num_games * config.num_moves * node_bytes,
            is_replicated=False,
            settings=(
                "num_games",
                "num_moves",
                *delay_settings.get(config.target, ("max_episode_steps",)),
            ),
        ),
        _Allocation(
            "the search trees",
            config.num_games * config.num_trees * (config.num_simulations + 1) * node_bytes,
            is_replicated=False,
            settings=("num_games", "num_trees", "num_simulations"),
        ),
    ]


def _count_activation_bytes(trainer: Trainable, weights: PyTree, observation: PyTree) -> int:
    """Returns the size of one observation and of each layer's output, which the gradient needs."""
    jaxpr = jax.make_jaxpr(trainer.model)(weights, observation).jaxpr
    layer_outputs = [
        get_array_type(variable)
        for equation in iterate_equations(jaxpr)
        if equation.primitive.name in _LAYER_PRIMITIVES
        for variable in equation.outvars
    ]
    return count_bytes([*jax.tree.leaves(observation), *layer_outputs])
