"""The presets learn their envs, and `Trainer` composes with JAX transformations."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jmcts
from jmcts import MCTS, envs, training
from jmcts.envs.grid_world import GridState
from tests import oracles
from tests.compilation import record_compilations
from tests.games import KEY, make_corridor, make_tic_tac_toe_states
from tests.training.helpers import evaluate_state, get_trainer

# Compilation dominates these tests, and its time grows with the number of layers.
SMALL_SIZES = {"width": 32, "num_blocks": 0, "num_games": 64, "batch_size": 128}


def train_evaluator(env, num_iterations, *, network=None, optimizer=None, **changes):
    config = training.preset(env, **changes)
    trainer = training.Trainer(env, config, network=network, optimizer=optimizer)
    state = trainer.init(KEY)
    for iteration in range(num_iterations):
        state, metrics = trainer.step(state, iteration / num_iterations)
    assert not metrics["broken_searches"]
    return trainer.evaluator(state)


def test_the_tic_tac_toe_agent_loses_to_no_sequence_of_moves():
    """Checks both players, against every reply, optimal or not."""
    env = envs.TicTacToe()
    positions = oracles.list_tic_tac_toe_positions()
    search = MCTS(env, rule=jmcts.PUCT(), evaluator=train_evaluator(env, 150), num_simulations=32)
    result = search.search_batch(KEY, make_tic_tac_toe_states(positions))
    actions = dict(zip(positions, result.action.tolist(), strict=True))

    empty = frozenset()
    stack = [(empty, empty), *((empty, frozenset({cell})) for cell in range(9))]
    while stack:
        position = stack.pop()
        assert oracles.solve_tic_tac_toe(*position)[actions[position]] >= 0
        agent_cells = position[0] | {actions[position]}
        opponent_cells = position[1]
        for reply in oracles.solve_tic_tac_toe(opponent_cells, agent_cells):
            next_position = (agent_cells, opponent_cells | {reply})
            if next_position in actions:
                stack.append(next_position)


@pytest.mark.compile_bound
@pytest.mark.parametrize(("head", "tolerance"), [("policy", 0.05), ("q", 0.1)])
def test_grid_world_values_are_learned(head, tolerance):
    env = envs.GridWorld()
    evaluator = train_evaluator(
        env, 80, head=head, replay_size=2**12, learning_rate=6e-3, **SMALL_SIZES
    )
    exact_values = {8: 0.490684, 4: 0.566314, 0: 0.644969, 1: 0.744380, 2: 0.847766, 3: 1}
    states = GridState(np.array(list(exact_values), np.int32), np.zeros(len(exact_values), bool))
    values = jax.jit(jax.vmap(lambda state: evaluator.evaluate(KEY, env, state).value[0]))(states)
    assert_allclose(values, list(exact_values.values()), atol=tolerance)


@pytest.mark.compile_bound
def test_the_three_player_pig_agent_beats_rollout_uct():
    env = envs.Pig(3, target=30)
    evaluator = train_evaluator(env, 60, learning_rate=6e-3, **SMALL_SIZES)
    agent = MCTS(env, rule=jmcts.PUCT(), evaluator=evaluator, num_simulations=8)
    assert training.match(KEY, env, agent, MCTS(env, num_simulations=8), num_games=900).score > 0.65


@pytest.mark.compile_bound
def test_the_connect_four_agent_beats_rollout_uct():
    env = envs.ConnectFour()
    evaluator = train_evaluator(env, 30, num_simulations=8, num_updates=16, **SMALL_SIZES)
    agent = MCTS(env, rule=jmcts.Gumbel(), evaluator=evaluator, num_simulations=16)
    assert training.match(KEY, env, agent, MCTS(env, num_simulations=16), num_games=100).score > 0.8


@pytest.mark.compile_bound
def test_an_ensemble_with_workers_learns_the_best_bandit_arm():
    env = envs.Bandit()
    evaluator = train_evaluator(
        env, 30, rule="puct", num_trees=2, num_workers=2, num_simulations=8, **SMALL_SIZES
    )
    assert np.argmax(evaluate_state(evaluator, env, env.init(KEY)).logits) == 4


class LinearNetwork(nn.Module):
    @nn.compact
    def __call__(self, observations):
        outputs = nn.Dense(3)(nn.one_hot(observations[:, 0].astype(int), 2))
        return outputs[:, :2], outputs[:, 2]


@pytest.mark.compile_bound
def test_a_custom_network_and_optimizer_learn_large_returns_from_truncated_episodes():
    """An endless reward of 1e6 at discount 0.8 returns 5e6. Two steps alone return 1.8e6."""
    env = make_corridor(
        step=lambda self, key, state, action: jmcts.Step(state, jnp.full(1, 1e6), 0.8)
    )
    evaluator = train_evaluator(
        env,
        60,
        network=LinearNetwork(),
        optimizer=optax.sgd(0.1),
        num_games=16,
        num_simulations=4,
        batch_size=32,
        replay_size=256,
        target="outcome",
        max_episode_steps=2,
    )
    assert evaluate_state(evaluator, env, env.init(KEY)).value[0] == pytest.approx(5e6, rel=0.05)


@pytest.mark.compile_bound
def test_init_and_step_compile_once():
    trainer = get_trainer()
    other_key = jax.random.key(1)
    trainer.step(trainer.init(KEY), 0.0)
    with record_compilations() as compilations:
        state, first_metrics = trainer.step(trainer.init(other_key), 0.5)
        _, second_metrics = trainer.step(state, 0.75)
    assert not compilations
    # The targets of the first iteration's moves depend on those of the second.
    assert first_metrics["updates"] == 0
    assert second_metrics["updates"] == trainer.config.num_updates


@pytest.mark.compile_bound
def test_a_step_runs_inside_scan_and_lowers_for_accelerators():
    trainer = get_trainer()

    @jax.jit
    def count_iterations(key):
        state, _ = jax.lax.scan(trainer.step, trainer.init(key), jnp.zeros(3))
        return state.iteration

    exported = jax.export.export(count_iterations, platforms=["cuda", "tpu"])(KEY)
    assert exported.out_avals[0].shape == ()


@pytest.mark.compile_bound
def test_updates_in_separate_calls_equal_those_in_one_loop():
    env = make_corridor()
    config = training.Config(
        network="resnet", width=2, num_blocks=0, num_games=4, num_simulations=2, num_updates=3
    )
    separate_trainer = training.Trainer(env, config)
    looping_trainer = training.Trainer(env, config)
    assert separate_trainer.learner.has_convolutions()
    assert not training.Learner(env, training.Config()).has_convolutions()
    separate_trainer._updates_per_call = 1
    looping_trainer._updates_per_call = 3
    state = separate_trainer.init(KEY)
    update_counts = []
    for _ in range(3):
        expected_state, expected_metrics = looping_trainer.phases["learning"](state, 0.5)
        state, metrics = separate_trainer.phases["learning"](state, 0.5)
        jax.tree.map(
            lambda a, b: assert_allclose(a, b, rtol=1e-3, atol=1e-6),
            (state._replace(key=None), metrics),
            (expected_state._replace(key=None), expected_metrics),
        )
        update_counts.append(metrics["updates"])
        state, _ = separate_trainer.phases["self_play"](state, 0.5)
    assert (update_counts[0], update_counts[-1], state.iteration) == (0, 3, 3)
