"""Expert iteration with no `Trainer`: a search labels random positions for a `Learner` to fit."""

import jax
import jax.numpy as jnp

import jmcts
from jmcts import envs, training

NUM_ITERATIONS = 30
NUM_POSITIONS = 128
NUM_UPDATES = 8

env = envs.TicTacToe()
config = training.preset(env, width=32, num_blocks=0, learning_rate=0.02)
learner = training.Learner(env, config)


def label_positions(key, evaluator):
    """Returns random positions, with the policy and the value that a search finds for each."""
    opening_key, search_key = jax.random.split(key)
    states = training.openings(env, opening_key, NUM_POSITIONS, max_moves=8)
    search = jmcts.MCTS(env, rule=jmcts.Gumbel(), evaluator=evaluator, num_simulations=16)
    result = search.search_batch(search_key, states)
    return training.Batch(
        observation=jax.vmap(env.observe)(states),
        legal=jax.vmap(env.legal_actions)(states),
        policy=result.policy,
        value=result.q[jnp.arange(NUM_POSITIONS), result.action],
    )


@jax.jit
def run_iteration(key, state, progress):
    search_key, update_key = jax.random.split(key)
    batch = label_positions(search_key, learner.evaluator(state))

    def apply_update(state, key):
        symmetry_key, network_key = jax.random.split(key)
        return learner.update(network_key, state, batch.apply_symmetry(symmetry_key, env), progress)

    state, metrics = jax.lax.scan(apply_update, state, jax.random.split(update_key, NUM_UPDATES))
    return state, metrics["policy_loss"].mean()


@jmcts.part
class PolicyAgent:
    """Plays the network's most probable legal action, with no search."""

    evaluator: jmcts.Network

    def act(self, keys, env, states):
        logits = jax.vmap(lambda key, state: self.evaluator.evaluate(key, env, state).logits)
        return jnp.where(jax.vmap(env.legal_actions)(states), logits(keys, states), -1e9).argmax(1)


if __name__ == "__main__":
    key = jax.random.key(0)
    state = learner.init(key)
    for iteration in range(NUM_ITERATIONS):
        iteration_key = jax.random.fold_in(key, iteration)
        state, policy_loss = run_iteration(iteration_key, state, iteration / NUM_ITERATIONS)
    agent = PolicyAgent(learner.evaluator(state))
    result = training.match(key, env, agent, training.RandomAgent(), max_opening_moves=0)
    print(f"Policy loss {policy_loss:.2f}. With no search it scores {result.score:.2f} vs. random.")
