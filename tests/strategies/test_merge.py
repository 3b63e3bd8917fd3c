"""Merging the results of an ensemble's members."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jmcts import Result, Stream
from jmcts.core.tree import create_empty_tree
from jmcts.strategies.merge import MERGES, merge_results
from tests.games import make_keys

pytestmark = pytest.mark.compile_bound


def merge_repeatedly(merge, visits, q, samples_action=False):
    """Merges members that play their most visited action, with 4,000 different keys."""
    member_count, num_actions = visits.shape
    flags = dict.fromkeys(["has_chance", "has_solver", "has_workers", "averages_pending"], False)
    tree = create_empty_tree((), capacity=0, num_actions=num_actions, num_players=1, **flags)
    legal = np.ones((member_count, 1, num_actions), bool)
    members = Result(
        action=visits.argmax(1),
        policy=visits / visits.sum(1, keepdims=True),
        q=q,
        visits=visits,
        value=np.zeros((member_count, 1)),
        status=np.zeros(member_count, int),
        tree=tree._replace(nodes=tree.nodes._replace(legal=legal)),
    )

    def merge_batch(members, keys):
        rngs = Stream.of(keys)
        return jax.vmap(lambda rng: merge_results(members, merge, rng, samples_action))(rngs)

    return jax.device_get(jax.jit(merge_batch)(members, make_keys(4000)))


VISITS = np.array([[20, 0, 0, 0], [5, 6, 1, 8], [5, 9, 5, 1], [6, 10, 4, 0]])
Q = np.array([[0.1, 0, 0, 0], [0.1, 0.2, -0.6, 0.3], [0.1, 0.2, 0.6, 0.5], [0.1, 0.2, 0.6, 0]])


@pytest.mark.parametrize(
    ("merge", "action"), [("visits", 0), ("weighted-q", 2), ("mean-q", 3), ("vote", 1)]
)
def test_each_merge_strategy_on_a_worked_example(merge, action):
    results = merge_repeatedly(merge, VISITS, Q)
    assert (results.action == action).all()
    assert_allclose(results.policy[0], np.array([36, 25, 10, 9]) / 80, atol=1e-6)
    assert results.disagreement[0] == np.mean(np.array([0, 3, 1, 1]) != action)


def test_a_vote_of_sampled_actions_keeps_their_distribution():
    actions = merge_repeatedly("vote", VISITS, Q, samples_action=True).action
    assert_allclose(np.bincount(actions) / 4000, [0.25, 0.5, 0, 0.25], atol=0.03)


@pytest.mark.parametrize("merge", MERGES[1::2])
def test_ties_favor_no_index(merge):
    visits = np.array([[7, 1, 3], [3, 7, 1], [1, 3, 7]])
    actions = merge_repeatedly(merge, visits, np.full((3, 3), 0.3)).action
    assert_allclose(np.bincount(actions) / 4000, 1 / 3, atol=0.03)
