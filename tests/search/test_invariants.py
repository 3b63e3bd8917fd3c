"""Invariants of every tree, on random games and across combinations of components."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from jmcts import BUUCT, PUCT, UCT, WUUCT, Gumbel, LeafParallel, TreeParallel, VirtualLoss
from tests import oracles
from tests.games import KEY, TableGame, get_type_name
from tests.searches import (
    SwitchedScheme,
    get_used_nodes,
    make_stochastic_game,
    search_stochastic_game,
)

pytestmark = pytest.mark.compile_bound

NUM_SIMULATIONS = 61


def compute_return_bounds(game):
    """Returns the minimum and the maximum return of any trajectory, each with shape [S, P]."""
    minimum, maximum = np.zeros((2, *game.value.shape))
    for state in reversed(np.flatnonzero(~game.terminal)):
        edges = (state, game.legal[state])
        for table, reduce in (minimum, np.min), (maximum, np.max):
            next_returns = game.discount[edges][..., None] * table[game.successor[edges]]
            table[state] = reduce(game.reward[edges] + next_returns, axis=(0, 1))
    return minimum - 1e-4, maximum + 1e-4


def assert_invariants(game, result):
    nodes = get_used_nodes(result.tree)
    states = nodes.state
    parents = nodes.parent[1:]
    actions = nodes.action[1:]
    assert result.status == 0
    assert game.legal[states[0], result.action]
    assert result.policy[game.legal[states[0]]].sum() == pytest.approx(1, abs=1e-5)

    assert not nodes.visits[~game.legal[states]].any()
    assert not game.terminal[states[parents]].any()
    assert (parents < np.arange(1, len(states))).all()
    assert (game.successor[states[parents], actions] == states[1:, None]).any(1).all()
    assert len({*zip(nodes.parent, nodes.action, states, strict=True)}) == len(states)

    # Each visit reaches a child, unless its chance outcome is not stored.
    child_samples = np.zeros_like(nodes.visits)
    np.add.at(child_samples, (parents, actions), nodes.samples[1:])
    assert (child_samples <= nodes.visits).all()
    assert (nodes.samples > nodes.visits.sum(1)).all()
    if nodes.outcomes is None:
        assert_array_equal(child_samples, nodes.visits)
    if nodes.started is not None:
        assert_array_equal(nodes.started, nodes.visits)
    elif nodes.solved is None:
        assert_array_equal((nodes.samples - 1 - nodes.visits.sum(1))[~nodes.terminal], 0)

    minimum, maximum = compute_return_bounds(game)
    assert ((minimum[states] <= nodes.value) & (nodes.value <= maximum[states])).all()
    if nodes.solved is not None:
        exact_q = oracles.compute_exact_q(game)[states, :, nodes.player]
        proven = nodes.proof_length > 0
        assert_allclose(nodes.q[proven], exact_q[proven], atol=1e-4)


def check_episodes(games, search, *, solver):
    """Plays each game with `search(game, state, tree)`, reusing and checking every tree."""
    num_reused_visits = 0
    num_solved_roots = 0
    for seed, game in enumerate(games):
        rng = np.random.default_rng(seed)
        state = np.int32(0)
        tree = None
        while not game.terminal[state]:
            reused_visits = 0 if tree is None else np.asarray(tree.nodes.visits)[0].sum()
            result = search(game, state, tree)
            assert result.visits.sum() == reused_visits + NUM_SIMULATIONS
            assert_invariants(game, result)
            num_reused_visits += reused_visits
            num_solved_roots += solver and result.proof.solved
            state = rng.choice(game.successor[state, result.action])
            tree = jmcts.advance(result.tree, result.action, state)
    assert num_reused_visits > 0
    assert (num_solved_roots > 0) == solver


def check_scheme(rule, scheme, num_players, *, solver):
    """Checks episodes of deterministic games with the solver, or else of stochastic games."""

    def search(game, state, tree):
        mcts = jmcts.MCTS(
            game,
            rule=rule,
            parallel=scheme,
            solver=solver,
            num_simulations=NUM_SIMULATIONS,
            capacity=5 * NUM_SIMULATIONS,
        )
        tree = mcts.empty_tree(state) if tree is None else tree
        return jax.device_get(mcts.search(KEY, state, tree=tree))

    games = [
        TableGame.generate(seed, num_players=num_players, num_outcomes=1 if solver else 3)
        for seed in range(8)
    ]
    check_episodes(games, search, solver=solver)


@pytest.mark.parametrize("rule", [UCT(), PUCT(noise=0.3), Gumbel(noise=1)], ids=get_type_name)
def test_sequential_search_with_chance(rule):
    def search(game, state, tree):
        return search_stochastic_game(
            game, rule, root=state, tree=tree, num_simulations=NUM_SIMULATIONS
        )

    check_episodes(map(make_stochastic_game, range(10)), search, solver=False)


def test_sequential_search_with_the_solver():
    check_scheme(PUCT(noise=0.3), None, num_players=2, solver=True)


@pytest.mark.parametrize(
    ("rule", "solver"), [(Gumbel(), False), (PUCT(), True)], ids=["chance", "solver"]
)
def test_leaf_parallel_search(rule, solver):
    check_scheme(rule, LeafParallel(4), num_players=2, solver=solver)


@pytest.mark.parametrize(
    ("rule", "num_workers", "window", "num_players", "solver"),
    [
        (PUCT(), 7, False, 2, False),
        (Gumbel(noise=1), 16, True, 1, False),
        (UCT(), 16, False, 2, True),
        (Gumbel(), 5, True, 3, True),
    ],
    ids=["chance in rounds", "chance in a window", "solver in rounds", "solver in a window"],
)
def test_tree_parallel_search(rule, num_workers, window, num_players, solver):
    schemes = (
        TreeParallel(num_workers, window=window),
        VirtualLoss(num_workers, window=window, hard=True),
        VirtualLoss(num_workers, window=window, virtual_visits=3),
        WUUCT(num_workers, window=window),
        BUUCT(num_workers, window=window),
    )
    for index in range(len(schemes)):
        check_scheme(rule, SwitchedScheme(schemes, index), num_players, solver=solver)
