"""Continuing a search from an earlier tree."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jmcts
from jmcts import MCTS, Status, advance, envs, training
from jmcts.core.env import CheckedEnv
from jmcts.search.env_identity import compute_env_fingerprint
from jmcts.search.model_tracing import trace_step
from tests import oracles
from tests.games import KEY, Corridor, TableGame, get_type_name, make_keys, play_actions
from tests.searches import (
    BATCH_SIZE,
    get_used_nodes,
    index_pytree,
    make_deterministic_game,
    make_stochastic_game,
    search_deterministic_game,
    search_stochastic_game,
)


def describe_subtree(tree, root=0):
    """Maps the path to each node at or below `root` to its contents, free of node indices."""
    nodes = get_used_nodes(tree)
    paths = {root: ()}
    for index in range(root + 1, int(tree.size)):
        parent = int(nodes.parent[index])
        if parent in paths:
            paths[index] = (*paths[parent], (int(nodes.action[index]), int(nodes.state[index])))

    def get_paths(indices):
        return [paths.get(int(index)) for index in indices]

    def describe_node(index):
        node = index_pytree(nodes, index)
        siblings = get_paths(node.outcomes.siblings) if node.outcomes and index != root else None
        statistics = node._replace(parent=None, child=None, outcomes=None)
        if index == root:
            statistics = statistics._replace(action=None, reward=None, discount=None)
        values = [leaf.tolist() for leaf in jax.tree.leaves(statistics)]
        return values, get_paths(node.child), siblings

    return {path: describe_node(index) for index, path in paths.items()}


def build_tree_with_chance(seed):
    return search_stochastic_game(make_stochastic_game(seed), jmcts.UCT(), num_simulations=120).tree


def build_tree_with_proofs(seed):
    game = TableGame.generate(seed, num_players=3)
    return MCTS(game, num_simulations=120, solver=True).search(KEY, 0).tree


@pytest.mark.compile_bound
@pytest.mark.parametrize("build_tree", [build_tree_with_chance, build_tree_with_proofs])
def test_advance_preserves_the_subtree(build_tree):
    for seed in range(6):
        tree = jax.device_get(build_tree(seed))
        nodes = get_used_nodes(tree)
        children = np.flatnonzero(nodes.parent == 0)
        assert len(children) > 1
        for child in children:
            subtree = jax.device_get(advance(tree, nodes.action[child], nodes.state[child]))
            description = describe_subtree(subtree)
            assert description == describe_subtree(tree, child)
            assert subtree.size == len(description)
            assert not subtree.nodes.visits[subtree.size :].any()
            assert (subtree.nodes.child[subtree.size :] == -1).all()


@pytest.mark.compile_bound
def test_each_search_continues_its_own_tree_or_starts_a_new_one():
    game = make_deterministic_game(0)
    game = game.replace(legal=np.ones_like(game.legal))
    rule = jmcts.Gumbel()
    first_budgets = np.array([30, 2, *[30] * (BATCH_SIZE - 2)])
    first = search_deterministic_game(game, rule, num_simulations=first_budgets)

    # Only search 0 moves to a stored child, and only search 2 stays at its root.
    actions = first.action.copy()
    actions[1] = first.visits[1].argmin()
    states = game.successor[0, actions, 0]
    states[2] = 0
    states[3] = game.successor[states[3], 0, 0]
    actions[4:] = -1
    expected = search_deterministic_game(game, rule, roots=states, num_simulations=16)

    advanced_tree = jax.device_get(advance(first.tree, actions, states))
    for tree, continued_index in (advanced_tree, 0), (first.tree, 2):
        result = search_deterministic_game(game, rule, roots=states, num_simulations=16, tree=tree)
        is_new = np.arange(BATCH_SIZE) != continued_index
        assert_array_equal(result.q[is_new], expected.q[is_new])
        assert not result.status.any()
        old_visits = tree.nodes.visits[continued_index, 0]
        assert old_visits.any()
        # Sequential halving counts only the new visits.
        new_visits = result.visits[continued_index] - old_visits
        schedule = oracles.compute_halving_schedule(5, 16)
        assert sorted(schedule) == sorted(i for count in new_visits for i in range(count))


@pytest.mark.compile_bound
@pytest.mark.parametrize("env", [envs.Pig(target=30), envs.CartPole()], ids=get_type_name)
def test_trees_are_carried_through_scan_and_vmap_until_full(env):
    mcts = MCTS(env, num_simulations=60, capacity=70)

    def play_move(carry, key):
        state, tree = carry
        result = mcts.search(key, state, tree=tree)
        next_state = env.step(key, state, result.action).state
        return (next_state, advance(result.tree, result.action, next_state)), (result, tree)

    def play_episode(key):
        state = env.init(key)
        return jax.lax.scan(play_move, (state, mcts.empty_tree(state)), jax.random.split(key, 5))[1]

    result, input_tree = jax.device_get(jax.jit(jax.vmap(play_episode))(make_keys(8)))
    assert (input_tree.size[:, 1:] > 1).mean() > 0.8
    assert_array_equal(result.visits.sum(-1), input_tree.nodes.visits[:, :, 0].sum(-1) + 60)
    assert set(np.unique(result.status)) - {0} == {Status.TREE_FULL}
    assert (result.tree.size[result.status != 0] == 70).all()


@pytest.mark.slow
def test_reuse_wins_a_match():
    env = envs.ConnectFour()
    mcts = MCTS(env, num_simulations=400)
    assert training.match(KEY, env, jmcts.Reusing(mcts), mcts, num_games=3000).elo_interval[0] > 0


@pytest.mark.compile_bound
@pytest.mark.parametrize(
    ("table_name", "is_kept"), [("reward", False), ("discount", False), ("value", True)]
)
def test_a_tree_is_discarded_if_the_env_differs_but_not_if_the_evaluator_does(table_name, is_kept):
    game = make_deterministic_game(0)
    tree = search_deterministic_game(game, jmcts.UCT(), num_simulations=30).tree
    changed_game = game.replace(**{table_name: getattr(game, table_name) / 2})
    result = search_deterministic_game(changed_game, jmcts.UCT(), num_simulations=30, tree=tree)
    assert_array_equal(result.visits.sum(1), 60 if is_kept else 30)


def test_the_fingerprint_of_an_env_covers_its_code():
    def compute_fingerprint(env):
        functions = [trace_step(CheckedEnv(env), play_actions(env))]
        return compute_env_fingerprint(functions, None).tolist()

    assert compute_fingerprint(Corridor()) == compute_fingerprint(Corridor())
    assert compute_fingerprint(Corridor()) != compute_fingerprint(Corridor(reward=2.0))
