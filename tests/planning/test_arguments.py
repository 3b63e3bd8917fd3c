"""Invalid arguments raise the right type of error, which names the parameter and its value."""

import numpy as np
import pytest

import jmcts
from jmcts import MCTS, Ensemble, LeafParallel, envs
from tests.games import KEY, Corridor, TableGame, make_keys, play_actions, repeat_state

pytestmark = pytest.mark.compile_bound

ENV = Corridor()
STATE = {"position": np.int32(0)}
STATES = {"position": np.zeros(3, np.int32)}
SEARCH = MCTS(ENV, num_simulations=10)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"num_simulations": 0}, ValueError, r"num_simulations .* 1, got 0"),
        ({"num_simulations": -1}, ValueError, r"num_simulations .* 1, got -1"),
        ({"num_simulations": 8.0}, TypeError, r"num_simulations .*int, got 8\.0"),
        ({"num_simulations": 2**24 + 1}, ValueError, r"num_simulations .* 16,777,216"),
        ({"max_depth": 0}, ValueError, r"max_depth .* 1, got 0"),
        ({"capacity": 0}, ValueError, r"capacity .* 1, got 0"),
        ({"solver": "yes"}, TypeError, r"solver .*'yes'"),
        ({"rule": jmcts.UCT}, TypeError, r"rule .*UCT\(\)"),
        ({"evaluator": len}, TypeError, r"evaluator .*\bevaluate\b"),
        ({"env": object()}, TypeError, r"env .*num_actions"),
        ({"parallel": 4}, TypeError, r"parallel .*\bint\b.*num_workers, view"),
        ({"parallel": LeafParallel(4, window=True)}, ValueError, r"window"),
    ],
)
def test_invalid_options_of_mcts(options, error_type, message):
    with pytest.raises(error_type, match=message):
        MCTS(**{"env": ENV, **options})


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"key": 0}, TypeError, r"key .*jax\.random\.key"),
        ({"key": make_keys(2)}, ValueError, r"key .*\(2,\)"),
        ({"state": STATES}, ValueError, r"state\['position'\] .*\(3,\)"),
        ({"num_simulations": 11}, ValueError, r"num_simulations .* 10, got 11"),
        ({"num_simulations": 0}, ValueError, r"num_simulations .* 1, got 0"),
        ({"seconds": 0}, ValueError, r"seconds .*got 0"),
        ({"tree": STATE}, TypeError, r"tree .*\bdict\b"),
    ],
)
def test_invalid_arguments_of_search(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        SEARCH.search(**{"key": KEY, "state": STATE, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key": make_keys(2)}, r"key .*\(2,\).*\b3\b"),
        ({"states": STATE}, r"states.* batch axis"),
        ({"states": {"position": np.zeros(0, np.int32)}}, r"states .*(empty|\b0\b)"),
    ],
)
def test_invalid_arguments_of_search_batch(arguments, message):
    with pytest.raises(ValueError, match=message):
        SEARCH.search_batch(**{"key": KEY, "states": STATES, **arguments})


def test_a_tree_of_another_search_or_shape_is_rejected():
    env = envs.TicTacToe()
    state = play_actions(env)
    tree = MCTS(env, num_simulations=10, solver=False).empty_tree(state)
    mcts = MCTS(env, num_simulations=10)
    with pytest.raises(TypeError, match=r"(?s)tree.*solver"):
        mcts.search(KEY, state, tree=tree)
    with pytest.raises(ValueError, match=r"tree\.size .*\(\).*\(2,\)"):
        mcts.search_batch(KEY, repeat_state(state, 2), tree=tree)
    with pytest.raises(TypeError, match=r"state .*TicTacToeState"):
        jmcts.advance(tree, 0, 0)


def test_leaf_parallel_is_rejected_if_evaluation_is_deterministic():
    game = TableGame.generate(0)
    with pytest.raises(ValueError, match=r"LeafParallel.*\b4\b"):
        MCTS(game, evaluator=game, parallel=LeafParallel(4)).search(KEY, 0)


def test_an_ensembles_members_may_differ_only_in_their_leaves():
    with pytest.raises(TypeError, match="members"):
        Ensemble([SEARCH, MCTS(ENV, num_simulations=20)])


def test_an_ensembles_total_visit_count_must_fit_in_int32():
    with pytest.raises(ValueError, match=r"num_trees .*num_simulations"):
        Ensemble(MCTS(ENV, num_simulations=2**24), 128)
