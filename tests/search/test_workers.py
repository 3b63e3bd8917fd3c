"""Searches with several pending simulations, against the reference."""

import jax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from jmcts import MCTS, LeafParallel, envs
from tests import oracles
from tests.games import KEY, TableGame, get_type_name, play_actions
from tests.searches import (
    SwitchedScheme,
    TieFreeUCT,
    for_each_backend_and_jax_version,
    get_used_nodes,
    make_deep_game,
    make_deterministic_game,
    make_schemes,
)

pytestmark = pytest.mark.compile_bound


@for_each_backend_and_jax_version
@pytest.mark.parametrize(
    ("rule", "window", "scheme_names"),
    [
        (TieFreeUCT(), False, ["TreeP", "hard", "soft", "WU-UCT", "BU-UCT"]),
        (jmcts.PUCT(), True, ["TreeP", "hard", "soft", "WU-UCT", "BU-UCT"]),
        # Without BU-UCT, the tree has no `mean_pending` table.
        (jmcts.Gumbel(), False, ["TreeP", "soft", "WU-UCT"]),
        (jmcts.Gumbel(), True, ["TreeP", "soft", "WU-UCT"]),
    ],
    ids=["UCT in rounds", "PUCT in a window", "Gumbel in rounds", "Gumbel in a window"],
)
def test_builds_the_same_tree_as_the_reference(rule, window, scheme_names, backend_name):
    schemes = tuple(make_schemes(5, window)[name] for name in scheme_names)
    games = [*map(make_deterministic_game, range(3)), make_deep_game(3)]
    for index, name in enumerate(scheme_names):
        scheme = SwitchedScheme(schemes, index)
        num_redirected = 0
        for game in games:
            mcts = MCTS(game, rule=rule, evaluator=game, num_simulations=63, parallel=scheme)
            tree = jax.device_get(mcts.search(KEY, 0).tree)
            reference = oracles.ReferenceSearch(
                game, get_type_name(rule), 63, num_workers=5, scheme=name, window=window
            ).run()
            oracles.assert_same_tree(tree, reference)
            nodes = get_used_nodes(tree)
            assert_array_equal(nodes.started, nodes.visits)
            num_redirected += reference.num_redirected
        assert (num_redirected > 0) == (name == "BU-UCT")


def test_leaf_parallel_builds_the_same_tree_as_the_reference(backend_name):
    game = TableGame.generate(4)

    class SlightlyNoisyEvaluator:
        def evaluate(self, key, env, state):
            estimate = game.evaluate(key, env, state)
            return estimate._replace(value=estimate.value + 1e-6 * jmcts.Stream.of(key).uniform())

    mcts = MCTS(
        game,
        rule=TieFreeUCT(),
        evaluator=SlightlyNoisyEvaluator(),
        num_simulations=62,
        parallel=LeafParallel(4),
    )
    reference = oracles.ReferenceSearch(game, "TieFreeUCT", 62, num_workers=4).run()
    oracles.assert_same_tree(jax.device_get(mcts.search(KEY, 0).tree), reference)


def test_leaf_parallel_workers_share_a_leaf_despite_ties_and_rollouts():
    env = envs.TicTacToe()
    mcts = MCTS(env, num_simulations=80, parallel=LeafParallel(4), solver=False)
    result = jax.device_get(mcts.search(KEY, play_actions(env)))
    assert result.tree.size == 21
    assert not (result.visits % 4).any()


def test_every_scheme_with_one_worker_is_sequential_search():
    game = TableGame.generate(0, num_outcomes=2)

    def search(scheme):
        mcts = MCTS(game, evaluator=game, num_simulations=80, parallel=scheme)
        return jax.device_get(mcts.search(KEY, 0))

    expected = search(None)
    schemes = (LeafParallel(1), *make_schemes(1, window=False).values())
    for index in range(len(schemes)):
        result = search(SwitchedScheme(schemes, index))
        assert_array_equal(get_used_nodes(result.tree).visits, get_used_nodes(expected.tree).visits)
        assert_allclose(result.q, expected.q, atol=1e-6)


@pytest.mark.parametrize("window", [False, True])
def test_bu_ucts_default_threshold_limits_the_best_actions_share(window):
    env = envs.Bandit([0.0, 0.0, 1.0], noise=0.01)
    schemes = (jmcts.WUUCT(16, window=window), jmcts.BUUCT(16, window=window))

    def compute_best_share(index):
        mcts = MCTS(env, num_simulations=2000, parallel=SwitchedScheme(schemes, index))
        return jax.device_get(mcts.search(KEY, play_actions(env)).policy)[2]

    assert compute_best_share(0) > 0.95
    assert 0.7 < compute_best_share(1) < 0.9
