"""The selection rules, and rules that users write."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from jmcts import MCTS, envs
from jmcts.strategies.rules.gumbel import HalvingSchedule, compute_mixed_value
from tests import oracles
from tests.games import KEY, TableGame, make_keys, play_actions, repeat_state

pytestmark = pytest.mark.compile_bound


def make_edges(prior, visits, q, value=0.0):
    prior = np.float32(prior)
    visits = np.int32(visits)
    return jmcts.Edges(
        q=np.float32(q),
        visits=visits,
        known=visits > 0,
        prior=prior,
        legal=prior > 0,
        value=np.float32(value),
        estimate=np.float32(value),
        spread=np.float32(1),
    )


def test_completed_q_matches_a_worked_example():
    edges = make_edges([0.5, 0.3, 0.2], [2, 1, 0], [0.4, -0.2, 0], value=0.1)
    assert jax.jit(compute_mixed_value)(edges) == pytest.approx(0.15625)
    assert_allclose(jax.jit(jmcts.CompletedQ().__call__)(edges), [5.2, 0, 3.0875], rtol=1e-5)


@pytest.mark.parametrize("max_considered", [1, 2, 3, 6, 7, 16, 31])
def test_sequential_halving_follows_the_published_schedule(max_considered):
    @jax.jit
    def compute_schedule(num_considered, budget):
        schedule = HalvingSchedule.create(num_considered, budget, max_considered)
        return jax.vmap(schedule.get_required_visits)(jnp.arange(200))

    for num_considered in range(1, max_considered + 1):
        for budget in 1, 5, 10, 16, 33, 200:
            expected = oracles.compute_halving_schedule(num_considered, budget)
            assert compute_schedule(num_considered, budget).tolist()[:budget] == expected


@jax.jit
def sample_root_priors(rule, edges):
    return jax.vmap(lambda key: rule.begin(key, edges, 1))(make_keys(20_000))


@pytest.mark.parametrize("alpha", [0.03, 0.3, 10])
def test_root_noise_is_dirichlet_over_the_legal_actions(alpha):
    edges = make_edges(0.5 * np.isin(np.arange(64), [3, 40]), np.zeros(64), np.zeros(64))
    priors = np.array(sample_root_priors(jmcts.PUCT(noise=1, noise_alpha=alpha), edges))
    assert_allclose(priors[:, 3] + priors[:, 40], 1, rtol=1e-5)
    assert priors[:, 3].mean() == pytest.approx(0.5, abs=0.015)
    assert priors[:, 3].var() == pytest.approx(1 / (4 * (2 * alpha + 1)), rel=0.04)


@jax.jit
def sample_actions(rule, edges):
    return jax.vmap(lambda key: rule.decide(key, None, edges)[0].argmax())(make_keys(10_000))


@pytest.mark.parametrize(("temperature", "probability"), [(0, 1), (0.5, 0.9), (1, 0.75)])
def test_temperature_samples_a_power_of_the_visits(temperature, probability):
    edges = make_edges([0.4, 0.4, 0.2], [3, 1, 0], np.zeros(3))
    actions = sample_actions(jmcts.PUCT(temperature=temperature), edges)
    frequencies = np.bincount(actions, minlength=3) / 10_000
    assert_allclose(frequencies, [probability, 1 - probability, 0], atol=0.02)


def test_gumbel_noise_samples_the_prior_and_is_not_stored():
    env = envs.Bandit([0, 0, 0], noise=0)
    prior = np.float32([0.6, 0.3, 0.1])
    network = jmcts.Network(lambda _, observation: (np.log(prior), 0))
    mcts = MCTS(env, rule=jmcts.Gumbel(noise=1), evaluator=network, num_simulations=3)
    result = jax.device_get(mcts.search_batch(KEY, repeat_state(play_actions(env), 10_000)))
    assert_allclose(np.bincount(result.action) / 10_000, prior, atol=0.02)
    assert_allclose(result.tree.nodes.prior[0, 0], prior, rtol=1e-5)


@jmcts.part
class LeastVisited:
    """A rule with nothing but `score`."""

    weight: float = 1.0

    def score(self, edges):
        return -self.weight * edges.visits


def search_with_two_legal_actions(rule):
    game = TableGame.generate(0, num_players=1)
    legal = np.broadcast_to([False, True, True, False], game.legal.shape)
    reward = np.zeros_like(game.reward)
    reward[0, 2] = 1
    game = game.replace(legal=legal, reward=reward, value=0 * game.value)
    return jax.device_get(MCTS(game, rule=rule, evaluator=game, num_simulations=40).search(KEY, 0))


def test_a_custom_rule_needs_only_score():
    result = search_with_two_legal_actions(LeastVisited())
    assert_array_equal(result.visits, [0, 20, 20, 0])
    assert result.action == 2


def test_a_rule_that_scores_nan_selects_only_legal_actions():
    result = search_with_two_legal_actions(LeastVisited(np.nan))
    assert result.status == 0
    assert result.visits[1:3].sum() == 40
