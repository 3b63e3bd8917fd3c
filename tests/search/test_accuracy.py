"""Millions of simulations against exact answers. These tests need optimised code."""

import csv
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jmcts
from jmcts import MCTS, envs
from jmcts.studies import measures
from tests import oracles
from tests.games import KEY, make_corridor, make_tic_tac_toe_states, play_actions, repeat_state
from tests.searches import SwitchedScheme, index_pytree, search_without_trees


@pytest.fixture
def solved_positions(solved_positions_path):
    """Connect Four states [B], each action's outcome [B, A] (NaN if illegal), and the set names."""
    rows = list(csv.DictReader(solved_positions_path.read_text().splitlines()))
    scores = [[float(row[f"c{column}"] or "nan") for column in range(1, 8)] for row in rows]
    actions = np.array([[int(digit) - 1 for digit in row["moves"].ljust(42, "0")] for row in rows])
    env = envs.ConnectFour()

    def play_action(state, action):
        next_state = env.step(KEY, state, action).state
        return jax.tree.map(lambda *both: jnp.where(action >= 0, *both), next_state, state), None

    replay = jax.vmap(lambda actions: jax.lax.scan(play_action, env.init(KEY), actions)[0])
    states = jax.device_get(jax.jit(replay)(actions))
    return states, np.sign(scores), np.array([row["set"] for row in rows])


def test_makes_no_mistake_on_any_tic_tac_toe_position():
    positions = oracles.list_tic_tac_toe_positions()
    assert len(positions) == 5478 - 958
    mcts = MCTS(envs.TicTacToe(), num_simulations=5000, solver=False)
    # With five or more stones, the whole game tree has at most 65 nodes.
    stone_counts = np.array([len(cells | opponent_cells) for cells, opponent_cells in positions])
    budgets = np.where(stone_counts < 5, 5000, 500)
    result = search_without_trees(mcts, make_tic_tac_toe_states(positions), budgets)
    for position, action in zip(positions, result.action.tolist(), strict=True):
        values = oracles.solve_tic_tac_toe(*position)
        assert values[action] == max(values.values()), position


def test_proofs_agree_with_the_solved_connect_four_positions(solved_positions):
    states, outcomes, set_names = index_pytree(solved_positions, slice(None, None, 4))
    is_endgame = np.char.endswith(set_names, "L3_R1")
    mcts = MCTS(envs.ConnectFour(), num_simulations=10_000)
    result = search_without_trees(mcts, states, np.where(is_endgame, 10_000, 1000))
    assert result.proof.solved.mean() > 0.25
    assert_array_equal(result.q[result.proof.proven], outcomes[result.proof.proven])
    is_optimal = outcomes[np.arange(len(outcomes)), result.action] == np.nanmax(outcomes, 1)
    assert is_endgame.sum() == 250
    assert is_optimal[is_endgame].all()


def test_sixteen_workers_make_under_a_point_more_mistakes_than_one(solved_positions):
    states, outcomes, _ = solved_positions

    def compute_mistake_rate(scheme):
        mcts = MCTS(envs.ConnectFour(), num_simulations=512, parallel=scheme)
        actions = search_without_trees(mcts, states).action
        return np.mean(outcomes[np.arange(len(outcomes)), actions] < np.nanmax(outcomes, 1))

    sequential_rate = compute_mistake_rate(None)
    schemes = (jmcts.WUUCT(16), jmcts.BUUCT(16))
    for index in range(len(schemes)):
        assert compute_mistake_rate(SwitchedScheme(schemes, index)) < sequential_rate + 0.01


@jmcts.part
class UCB1:
    """The rule for which Liu et al., 2020 prove their Theorem 2."""

    def score(self, edges):
        bonus = jnp.sqrt(2 * jnp.log(jnp.maximum(edges.visits.sum(), 1)) / edges.visits)
        return jnp.where(edges.visits > 0, edges.q + bonus, jnp.inf)


def test_wu_uct_regret_is_under_the_published_bound_and_its_excess_decreases():
    env = envs.Bandit([0.0, 0.25, 0.5, 1.0])
    num_workers = 16
    states = repeat_state(play_actions(env), 256)
    gaps = 1 - np.asarray(env.means[:-1])

    def search(scheme, budget):
        mcts = MCTS(env, rule=UCB1(), num_simulations=4096, capacity=8, parallel=scheme)
        return search_without_trees(mcts, states, budget)

    excess_regrets = []
    for budget in 64, 512, 4096:
        parallel = search(jmcts.WUUCT(num_workers, window=True), budget)
        sequential = search(None, budget)
        log_budget = math.log(budget)
        sequential_bound = (8 / gaps + 2 * gaps) * log_budget + gaps
        bound = np.sum(sequential_bound + 4 * num_workers * gaps**2 / math.sqrt(log_budget))
        assert 0 < measures.cumulative_regret(parallel, 1, env.means).mean() < bound
        excess_regret = measures.excess_regret(parallel, sequential, env.means).mean()
        excess_regrets.append(excess_regret / budget)
    assert excess_regrets[0] > 2 * max(np.abs(excess_regrets[1:]))
    assert abs(excess_regrets[2]) < excess_regrets[0] / 10


@pytest.mark.usefixtures("cpu_device")
def test_counts_and_means_stay_accurate_beyond_2_to_the_24_visits():
    def step(self, key, state, action):
        reward = jmcts.Stream.of(key).uniform((1,)) < 0.3
        return jmcts.Step({"position": state["position"] + 1}, reward, 1)

    env = make_corridor(1, step=step, legal_actions=lambda self, state: jnp.array([True, False]))
    state = play_actions(env)
    budget = 2**23 + 1
    mcts = MCTS(env, evaluator=jmcts.Rollout(max_steps=0), num_simulations=budget, capacity=4)
    tree = mcts.empty_tree(state)
    for seed in range(3):
        result = jax.device_get(mcts.search(jax.random.key(seed), state, tree=tree))
        tree = result.tree
    assert result.visits[0] == 3 * budget
    assert [result.q[0], result.value[0]] == pytest.approx([0.3, 0.3], abs=1e-3)
