"""A tree's public view of a node."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from tests import oracles
from tests.searches import (
    NUM_SIMULATIONS,
    index_pytree,
    make_deterministic_game,
    search_deterministic_game,
)


@pytest.mark.compile_bound
def test_edges_hold_a_nodes_statistics_for_its_current_player():
    game = make_deterministic_game(0)
    tree = index_pytree(search_deterministic_game(game, jmcts.UCT()).tree, 0)
    reference = oracles.ReferenceSearch(game, "UCT", NUM_SIMULATIONS).run()
    get_edges = jax.jit(jmcts.Tree.edges)
    for index, node in enumerate(reference.nodes):
        if game.terminal[node.state]:
            continue
        edges = jax.device_get(get_edges(tree, np.int32(index)))
        visits, q, prior = reference.compute_statistics(node)
        assert_array_equal(edges.visits, visits)
        assert_array_equal(edges.known, visits > 0)
        assert_array_equal(edges.legal, game.legal[node.state])
        assert_allclose(edges.q, q, atol=1e-4)
        assert_allclose(edges.prior, prior, atol=1e-5)
        assert edges.value == pytest.approx(reference.compute_value(node), abs=1e-4)
        assert edges.estimate == game.value[node.state, reference.get_player(node)]
    expected_spread = reference.compute_spread(reference.nodes[0], [])
    assert get_edges(tree, np.int32(0)).spread == pytest.approx(expected_spread, abs=1e-4)
