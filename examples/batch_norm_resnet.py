"""Trains a BatchNorm ResNet on pgx's Connect Four, with a head for who ends up owning each cell."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jmcts import envs, training

env = envs.from_pgx("connect_four")


class OwnershipResNet(nn.Module):
    width: int = 8
    num_blocks: int = 1

    @nn.compact
    def __call__(self, boards, train):
        def convolve(features):
            features = nn.Conv(self.width, (3, 3), use_bias=False)(features)
            return nn.BatchNorm(use_running_average=not train, momentum=0.9)(features)

        features = nn.relu(convolve(boards.astype(jnp.float32)))
        for _ in range(self.num_blocks):
            features = nn.relu(features + convolve(nn.relu(convolve(features))))
        flat_features = features.reshape(len(features), -1)
        logits = nn.Dense(env.num_actions)(flat_features)
        value = nn.Dense(1)(flat_features)[:, 0]
        return logits, value, {"ownership": nn.Dense(2)(features)}


def compute_ownership(trajectory):
    """Returns the final board of each step's episode, with that step's player first."""
    episode_ends = trajectory.find_episode_ends()
    final_states = jax.tree.map(lambda leaf: leaf[episode_ends], trajectory.next_state)
    boards = jax.vmap(env.observe)(final_states)
    is_same_player = jax.vmap(env.player)(final_states) == jax.vmap(env.player)(trajectory.state)
    return jnp.where(is_same_player[:, None, None, None], boards, boards[..., ::-1])


def compute_loss(outputs, batch):
    loss, metrics = training.compute_loss(outputs, batch)
    errors = optax.sigmoid_binary_cross_entropy(outputs.auxiliary["ownership"], batch.extras)
    return loss + errors.mean(), {**metrics, "ownership_loss": errors.mean()}


if __name__ == "__main__":
    num_iterations = 8
    sizes = {"num_games": 16, "num_simulations": 8, "batch_size": 32, "num_updates": 8}
    config = training.preset(env, max_episode_steps=42, learning_rate=0.02, **sizes)
    trainer = training.Trainer(
        env, config, network=OwnershipResNet(), loss=compute_loss, targets=compute_ownership
    )
    state = trainer.init(jax.random.key(0))
    for iteration in range(num_iterations):
        state, metrics = trainer.step(state, progress=iteration / num_iterations)
        if metrics["updates"]:
            print(f"Iteration {iteration}: ownership loss {metrics['ownership_loss']:.3f}")
