"""Sequential search against the reference, and its handling of degenerate input."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from jmcts import MCTS, Status
from tests import oracles
from tests.games import KEY, TableGame, get_type_name, make_corridor, make_keys, play_actions
from tests.searches import (
    BATCH_SIZE,
    NUM_SIMULATIONS,
    for_each_backend_and_jax_version,
    for_each_rule,
    index_pytree,
    make_deep_game,
    make_deterministic_game,
    search_deterministic_game,
)

pytestmark = pytest.mark.compile_bound


def compute_depth(reference):
    depths = [0]
    for node in reference.nodes[1:]:
        depths.append(depths[node.parent] + 1)
    return max(depths)


@for_each_backend_and_jax_version
@for_each_rule
def test_builds_the_same_trees_as_the_reference(rule, backend_name):
    roots = np.arange(BATCH_SIZE)
    budgets = np.array([90, 90, 90, 90, 61, 33, 8, 1])
    max_depth = 0
    for game in make_deterministic_game(0), make_deep_game(1):
        result = search_deterministic_game(game, rule, roots=roots, num_simulations=budgets)
        for root, budget in zip(roots, budgets, strict=True):
            reference = oracles.ReferenceSearch(game, get_type_name(rule), budget, root_state=root)
            oracles.assert_same_tree(index_pytree(result.tree, root), reference.run())
            max_depth = max(max_depth, compute_depth(reference))
    assert max_depth > 34


@for_each_backend_and_jax_version
@for_each_rule
def test_builds_the_reference_tree_with_many_actions_and_a_depth_limit(rule, backend_name):
    for seed in range(6):
        game = TableGame.generate(seed, num_players=1, num_actions=40)
        mcts = MCTS(game, rule=rule, evaluator=game, num_simulations=90, max_depth=3)
        reference = oracles.ReferenceSearch(game, get_type_name(rule), 90, max_depth=3)
        oracles.assert_same_tree(jax.device_get(mcts.search(KEY, 0).tree), reference.run())


@pytest.mark.parametrize("rule", [jmcts.UCT(), jmcts.PUCT()], ids=get_type_name)
def test_a_search_in_stages_builds_the_reference_tree(rule, backend_name):
    for game in make_deterministic_game(3), make_deep_game(4):
        tree = None
        for budget in 1, 50, 39:
            tree = search_deterministic_game(game, rule, num_simulations=budget, tree=tree).tree
        reference = oracles.ReferenceSearch(game, get_type_name(rule), NUM_SIMULATIONS)
        oracles.assert_same_tree(index_pytree(tree, 0), reference.run(stage_starts=(1, 51)))


@for_each_rule
def test_ties_are_broken_without_bias(rule):
    game = make_deterministic_game(0)
    legal = np.array([True, False, True, True, True])
    game = game.replace(
        legal=np.broadcast_to(legal, game.legal.shape),
        reward=0 * game.reward,
        value=0 * game.value,
        logits=0 * game.logits,
    )
    actions = [
        search_deterministic_game(game, rule, num_simulations=3, key=key).action
        for key in make_keys(150)
    ]
    assert_allclose(np.bincount(np.ravel(actions)) / np.size(actions), legal / 4, atol=0.05)


@for_each_rule
def test_visits_do_not_depend_on_the_reward_scale(rule):
    game = make_deterministic_game(1)
    expected = search_deterministic_game(game, rule).visits
    for scale in 2.0**20, 2.0**-20:
        scaled_game = game.replace(reward=game.reward * scale, value=game.value * scale)
        assert_array_equal(search_deterministic_game(scaled_game, rule).visits, expected)


@for_each_rule
def test_a_root_with_no_action_sets_no_action(rule):
    game = make_deterministic_game(0)
    legal = game.legal.copy()
    legal[1] = False
    roots = [game.terminal.argmax(), 1, *[0] * (BATCH_SIZE - 2)]
    result = search_deterministic_game(game.replace(legal=legal), rule, roots=roots)
    assert_array_equal(result.status[:3], [Status.NO_ACTION, Status.NO_ACTION, 0])
    assert_array_equal(result.action[:2], -1)
    assert_array_equal(result.tree.size[:2], 1)
    assert not np.any([result.policy[:2], result.visits[:2], result.q[:2]])


@for_each_rule
@pytest.mark.parametrize("table_name", ["value", "reward", "logits"])
def test_nan_and_infinity_affect_only_their_own_search(rule, table_name):
    game = make_deterministic_game(0)
    second_layer = slice(5, 10)
    legal = game.legal.copy()
    legal[second_layer] = True
    game = game.replace(legal=legal)
    roots = [0, *[20 + np.argmin(game.terminal[20:])] * (BATCH_SIZE - 1)]
    expected = search_deterministic_game(game, rule, roots=roots)
    for non_finite in np.nan, np.inf:
        table = getattr(game, table_name).copy()
        table[second_layer] = non_finite
        result = search_deterministic_game(game.replace(**{table_name: table}), rule, roots=roots)
        assert_array_equal(result.status[:2], [Status.NOT_FINITE, 0])
        assert result.action[0] == -1
        assert np.isnan(result.policy[0]).all()
        assert_array_equal(result.policy[1:], expected.policy[1:])


@for_each_rule
def test_logits_of_illegal_actions_have_no_effect(rule):
    game = make_deterministic_game(2)
    roots = np.arange(BATCH_SIZE)

    def compute_policy(legal_logits, illegal_logits):
        logits = np.where(game.legal, legal_logits, illegal_logits).astype(np.float32)
        return search_deterministic_game(game.replace(logits=logits), rule, roots=roots).policy

    assert not game.legal[roots].all()
    assert_array_equal(compute_policy(game.logits, np.nan), compute_policy(game.logits, 0))
    assert_array_equal(compute_policy(-np.inf, 5), compute_policy(0, 0))


def test_a_visit_count_stops_before_it_overflows_and_sets_tree_full():
    game = make_deterministic_game(0)
    tree = search_deterministic_game(game, jmcts.UCT(), num_simulations=10).tree
    samples = tree.nodes.samples.copy()
    samples[:, 0] = 2**30 - 4
    tree = tree._replace(nodes=tree.nodes._replace(samples=samples))
    result = search_deterministic_game(game, jmcts.UCT(), num_simulations=10, tree=tree)
    assert_array_equal(result.visits.sum(1), 14)
    assert_array_equal(result.status, Status.TREE_FULL)


def test_evaluations_of_a_leaf_at_the_depth_limit_are_averaged():
    class NoisyEvaluator:
        def evaluate(self, key, env, state):
            return jmcts.Estimate(jmcts.Stream.of(key).uniform((1,)) * 2 - 1)

    env = make_corridor()
    mcts = MCTS(env, evaluator=NoisyEvaluator(), num_simulations=4000, max_depth=1)
    result = jax.device_get(mcts.search(KEY, play_actions(env)))
    nodes = result.tree.nodes
    assert result.tree.size == 3
    assert result.q[1] == pytest.approx(1, abs=0.05)
    assert nodes.value[nodes.child[0, 1], 0] == pytest.approx(0, abs=0.05)


def test_a_full_tree_keeps_searching_and_sets_tree_full():
    env = make_corridor(8)
    mcts = MCTS(env, num_simulations=500, capacity=4)
    result = jax.device_get(mcts.search(KEY, play_actions(env)))
    assert (result.status, result.tree.size, result.visits.sum()) == (Status.TREE_FULL, 4, 500)
    assert result.action == 1
