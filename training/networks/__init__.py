"""The built-in Flax networks.

Each takes a batch of observations, and gives values from the current player's point of view.
"""

import flax.linen as nn
import jax.numpy as jnp

from jmcts.training.config import Config
from jmcts.training.networks.base import NetworkOutput
from jmcts.training.networks.convolutional import PooledResNet, ResNet
from jmcts.training.networks.dense import MLP, GatedMLP

__all__ = ["MLP", "GatedMLP", "NetworkOutput", "PooledResNet", "ResNet", "build_network"]

_NETWORK_CLASSES = {
    "mlp": MLP,
    "gated-mlp": GatedMLP,
    "resnet": ResNet,
    "pooled-resnet": PooledResNet,
}


def build_network(config: Config, num_actions: int, num_players: int) -> nn.Module:
    """Builds the built-in network that a configuration specifies.

    Args:
        config: The architecture, head and sizes.
        num_actions: The env's number of actions.
        num_players: The env's number of players.

    Returns:
        The module.
    """
    return _NETWORK_CLASSES[config.network](
        num_actions=num_actions,
        num_values=1 if config.zero_sum and num_players == 2 else num_players,
        width=config.width,
        num_blocks=config.num_blocks,
        q_head=config.head == "q",
        line_length=config.line_length,
        dtype=jnp.bfloat16 if config.bfloat16 else jnp.float32,
        value_only=config.head == "value",
    )
