"""The measures of parallel search, where their exact values are known."""

import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jmcts
from jmcts import envs
from jmcts.studies import measures
from tests.games import KEY, make_keys, play_actions, repeat_state

pytestmark = pytest.mark.compile_bound

ENV = envs.Bandit([0.0, 1.0], noise=0)
VIRTUAL_LOSS = 0.25
SEARCH = jmcts.MCTS(
    ENV, num_simulations=12, parallel=jmcts.VirtualLoss(4, hard=True, loss=VIRTUAL_LOSS)
)


def search_bandit(state_count, budgets):
    states = repeat_state(play_actions(ENV), state_count)
    return measures.answers(SEARCH, make_keys(state_count), states, budgets).result


def test_answers_gives_each_state_its_budget_across_batches():
    budgets = np.arange(20) % 13
    assert_array_equal(search_bandit(20, budgets).visits.sum(1), budgets)


def test_regret_counts_the_simulations_of_the_worse_arm():
    result = search_bandit(1, 12)
    worse_arm_visits = result.visits[0, 0]
    assert measures.cumulative_regret(result, 1) == worse_arm_visits > 0
    optimal = result._replace(visits=np.array([[0, 12]]))
    assert measures.excess_regret(result, optimal) == worse_arm_visits
    with pytest.raises(ValueError, match="same number of simulations"):
        measures.excess_regret(result, search_bandit(1, 8))


def test_gap_is_the_virtual_loss_of_the_last_round():
    visits = search_bandit(64, 12).visits
    pending = visits - search_bandit(64, 8).visits
    expected_gap = np.average(VIRTUAL_LOSS * pending, weights=visits)
    gap = measures.action_value_gap(KEY, SEARCH, repeat_state(play_actions(ENV), 1), num_repeats=64)
    assert gap == pytest.approx(expected_gap, abs=0.15)
    assert expected_gap > 0.3


def test_speed_up_is_sequential_time_over_parallel_time_without_compilation(monkeypatch):
    clock = types.SimpleNamespace(seconds=0.0, perf_counter=lambda: clock.seconds)
    compiled_schemes = set()

    def advance_clock(search, key, state):
        clock.seconds += 6 if search.parallel is None else 2
        clock.seconds += 0 if type(search.parallel) in compiled_schemes else 100
        compiled_schemes.add(type(search.parallel))

    monkeypatch.setattr(measures, "time", clock)
    monkeypatch.setattr(jmcts.MCTS, "search", advance_clock)
    assert_array_equal(measures.speed_up(KEY, SEARCH, None, num_repeats=2), [3, 3])


def test_sequential_equivalent_of_an_ensemble_has_its_total_budget():
    sequential = measures.make_sequential_search(jmcts.Ensemble(SEARCH, 3))
    assert (sequential.num_simulations, sequential.parallel) == (36, None)
