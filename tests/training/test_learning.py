"""The preset for a user's env learns ordinary envs on every seed."""

import jax
import numpy as np
import pytest

import jmcts
from jmcts import training
from tests.games import KEY
from tests.training.helpers import get_trainer
from tests.training.tasks import TASKS

NUM_ITERATIONS = 200
# Only sizes differ from the preset.
SIZES = {"width": 32, "num_games": 64, "num_simulations": 16, "batch_size": 128}
MAX_REGRET = 0.1  # as a share of random play's


def train_and_measure_regret(task_name, seed, head="policy"):
    env = TASKS[task_name]
    trainer = get_trainer(env, training.preset(env, head=head, replay_size=2**12, **SIZES))
    state = trainer.init(jax.random.key(seed))
    for iteration in range(NUM_ITERATIONS):
        state, _ = trainer.step(state, iteration / NUM_ITERATIONS)
    evaluator = trainer.evaluator(state)
    states = np.arange(len(env.successor), dtype=np.int32)
    if head == "policy":
        estimates = jax.jit(jax.vmap(lambda state: evaluator.evaluate(KEY, env, state)))(states)
        return env.measure_regret(np.argmax(estimates.logits, -1))
    search = jmcts.MCTS(env, rule=jmcts.Gumbel(), evaluator=evaluator, num_simulations=16)
    return env.measure_regret(np.asarray(search.search_batch(KEY, states).action))


def test_a_sparse_reward_is_learned():
    assert train_and_measure_regret("sparse", seed=0) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("task_name", TASKS)
def test_every_task_is_learned(task_name, seed):
    assert train_and_measure_regret(task_name, seed) < MAX_REGRET


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("head", ["q", "value"])
def test_a_sparse_reward_is_learned_with_no_policy_head(head, seed):
    assert train_and_measure_regret("sparse", seed, head) < MAX_REGRET
