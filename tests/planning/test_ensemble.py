"""Root parallelism."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from jmcts import MCTS, Ensemble, Status, envs, training
from jmcts.search.rule_tracing import is_sampling_rule
from tests import oracles
from tests.games import KEY, TableGame, make_keys, play_actions, repeat_state
from tests.searches import (
    NUM_SIMULATIONS,
    make_deterministic_game,
    search_deterministic_game,
    search_without_trees,
)

pytestmark = pytest.mark.compile_bound


def test_members_equal_a_single_search_if_diversity_is_0():
    game = make_deterministic_game(1)
    mcts = MCTS(game, rule=jmcts.PUCT(), evaluator=game, num_simulations=NUM_SIMULATIONS)
    identical = Ensemble(mcts, 8, diversity=0).search(KEY, 0)
    expected = search_deterministic_game(game, jmcts.PUCT())
    assert_array_equal(identical.members.visits, expected.visits)


def test_each_member_has_its_own_weights_and_options():
    game = make_deterministic_game(2)
    members = [(jmcts.UCT(0.5), game), (jmcts.UCT(4.0), game.replace(value=-game.value))]
    searches = [
        MCTS(game, rule=rule, evaluator=evaluator, num_simulations=NUM_SIMULATIONS)
        for rule, evaluator in members
    ]
    result = jax.device_get(Ensemble(searches).search_batch(KEY, np.zeros(3, np.int32)))
    for index, (rule, evaluator) in enumerate(members):
        expected = search_deterministic_game(evaluator, rule)
        assert_allclose(result.members.q[2, index], expected.q[0], atol=1e-5)


def test_proofs_and_status_flags_reach_the_merged_result():
    game = TableGame.generate(3, num_actions=3, num_layers=4)
    ensemble = Ensemble(MCTS(game, num_simulations=200, solver=True), 3, merge="mean-q")
    result = jax.device_get(ensemble.search_batch(make_keys(2), np.int32([0, 19])))
    exact_q = oracles.compute_exact_q(game)[0, :, game.current_player[0]]
    assert result.proof.solved[0]
    assert_array_equal(result.action, [np.where(game.legal[0], exact_q, -np.inf).argmax(), -1])
    assert_array_equal(result.status, [0, Status.NO_ACTION])


def test_members_differ_with_a_deterministic_evaluator_and_continue_their_trees():
    game = make_deterministic_game(1)
    ensemble = Ensemble(MCTS(game, rule=jmcts.PUCT(), evaluator=game, num_simulations=100), 8)
    states = np.zeros(2, np.int32)
    tree = jax.jit(jax.vmap(ensemble.empty_tree))(states)
    first = jax.device_get(ensemble.search_batch(KEY, states, tree=tree))
    assert len(np.unique(first.tree.nodes.visits[0], axis=0)) == 8

    states = game.successor[0, first.action, 0]
    tree = jax.device_get(jmcts.advance(first.tree, first.action, states))
    assert (tree.size > 1).all()
    second = jax.device_get(ensemble.search_batch(KEY, states, tree=tree))
    assert_array_equal(second.visits.sum(1), tree.nodes.visits[:, :, 0].sum((1, 2)) + 800)


def test_an_ensemble_beats_a_random_agent():
    env = envs.TicTacToe()
    ensemble = Ensemble(MCTS(env, num_simulations=100, solver=False), 3)
    match = training.match(KEY, env, ensemble, training.RandomAgent(), num_games=60)
    assert match.score_interval[0] > 0.6


class SamplingRule:
    def score(self, edges):
        return -edges.visits

    def decide(self, key, rule_state, edges):
        return jax.random.gumbel(key, edges.q.shape), edges.prior


def test_rules_report_whether_they_sample():
    for rule in jmcts.PUCT(temperature=1), jmcts.Gumbel(noise=1), SamplingRule():
        assert is_sampling_rule(rule, 3)
    for rule in jmcts.UCT(), jmcts.PUCT(noise=0.25), jmcts.Gumbel():
        assert not is_sampling_rule(rule, 3)


def test_a_vote_keeps_the_distribution_that_its_members_sample():
    env = envs.Bandit([0, 0, 0], noise=0)
    prior = np.float32([0.6, 0.3, 0.1])
    network = jmcts.Network(lambda _, observation: (np.log(prior), 0))
    mcts = MCTS(env, rule=jmcts.Gumbel(noise=1), evaluator=network, num_simulations=3)
    ensemble = Ensemble(mcts, 8, merge="vote", diversity=0)
    actions = search_without_trees(ensemble, repeat_state(play_actions(env), 2000)).action
    assert_allclose(np.bincount(actions) / 2000, prior, atol=0.04)
