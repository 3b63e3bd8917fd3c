"""Fits a value network to positions from rollout search, and searches with it instead."""

import tempfile

import jax

import jmcts
from jmcts import envs, training

NUM_POSITIONS = 4000
NUM_SIMULATIONS = 16
NUM_ITERATIONS = 10

env = envs.ConnectFour()
dataset_key, match_key = jax.random.split(jax.random.key(0))

# Self-play from random openings. Each value target mixes the searches' values with the outcome.
rollout_search = jmcts.MCTS(env, num_simulations=NUM_SIMULATIONS)
dataset = training.generate_dataset(dataset_key, rollout_search, num_positions=NUM_POSITIONS)
print(f"{len(dataset):,} positions from {dataset.episode[-1] + 1:,} games")
print(f"Observations {dataset.observation.shape}, values {dataset.value.shape}")


def print_losses(metrics, evaluator):
    """Shows overfitting: no position of a held-out game is ever trained on."""
    if metrics["iteration"] in (1, NUM_ITERATIONS // 2, NUM_ITERATIONS):
        print(
            f"Iteration {metrics['iteration']:2}: loss {metrics['value_loss']:.3f}, "
            f"held-out loss {metrics['held_out_value_loss']:.3f}"
        )


# An iteration is `num_updates` batches, so this is about three passes over the data.
config = training.preset(
    env, head="value", width=32, num_blocks=0, optimizer="adam", batch_size=64, num_updates=16
)
with tempfile.TemporaryDirectory() as run_directory:
    value_network = training.train(
        env,
        run_directory,
        config,
        dataset=dataset,
        held_out_fraction=0.1,
        iterations=NUM_ITERATIONS,
        callbacks=print_losses,
        opponents=(),
    )

# The same search, with the network's value in place of each rollout.
network_search = jmcts.MCTS(env, evaluator=value_network, num_simulations=NUM_SIMULATIONS)
result = training.match(match_key, env, network_search, rollout_search, num_games=60)
low, high = result.score_interval
print(f"Score against rollouts: {result.score:.0%} (95% interval {low:.0%} to {high:.0%})")
