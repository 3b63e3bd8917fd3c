"""Proofs against exact solutions."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
import jmcts.backend
from jmcts import MCTS, envs
from tests import oracles
from tests.games import KEY, TableGame, make_tic_tac_toe_states, play_actions
from tests.searches import for_each_rule, get_used_nodes, search_without_trees

pytestmark = pytest.mark.compile_bound


@for_each_rule
def test_proofs_agree_with_minimax_on_tic_tac_toe(rule, backend_name):
    positions = oracles.list_tic_tac_toe_positions()
    if backend_name == "lockstep" and jmcts.backend.get_default_platform() == "cpu":
        positions = positions[::71]  # A CPU is slow in lockstep.
    mcts = MCTS(envs.TicTacToe(), rule=rule, num_simulations=300)
    result = search_without_trees(mcts, make_tic_tac_toe_states(positions))
    solutions = [oracles.solve_tic_tac_toe(*position) for position in positions]
    exact_q = np.array([[values.get(cell, -9) for cell in range(9)] for values in solutions])
    solved, proven, _ = result.proof
    assert solved.mean() > 0.7
    assert set(exact_q[proven]) == {-1, 0, 1}
    assert_array_equal(result.q[proven], exact_q[proven])
    is_optimal = exact_q == exact_q.max(1, keepdims=True)
    assert is_optimal[solved, result.action[solved]].all()
    assert not result.policy[solved][~is_optimal[solved]].any()
    players = np.array([len(opponent_cells) - len(cells) for cells, opponent_cells in positions])
    assert_array_equal(result.value[solved, players[solved]], exact_q.max(1)[solved])


def search_with_solver(game, **options):
    mcts = MCTS(game, evaluator=jmcts.Rollout(max_steps=1), solver=True, **options)
    return jax.device_get(mcts.search(KEY, 0))


@pytest.mark.parametrize(
    ("num_players", "options"), [(1, {}), (3, {"capacity": 60, "max_depth": 3})]
)
def test_proofs_include_intermediate_rewards_and_never_depend_on_estimates(num_players, options):
    num_proofs = 0
    for seed in range(12):
        game = TableGame.generate(seed, num_players=num_players, num_actions=3, num_layers=5)
        nodes = get_used_nodes(search_with_solver(game, **options).tree)
        exact_q = oracles.compute_exact_q(game)[nodes.state, :, nodes.player]
        proven = nodes.proof_length > 0
        assert_allclose(nodes.q[proven], exact_q[proven], atol=1e-4)
        num_proofs += proven.sum()
    assert num_proofs > 20


@pytest.mark.parametrize(
    ("final_rewards", "action", "length"),
    [
        *[((1, -1, 0), 0, 2), ((-2, -3, -3), 0, 2), ((-1, -1, -1), 0, 2), ((-1,), 0, 2)],
        *[((-1, 1, 0), 1, 4), ((2, 2, 3), 1, 4), ((0, 1, 0), 1, 4)],
    ],
)
def test_only_a_loss_to_another_player_is_delayed(final_rewards, action, length):
    """Player 0 makes every move. Action 0 advances two states, 1 advances one, and 4 ends."""
    game = TableGame.generate(0, num_players=len(final_rewards), num_actions=3, num_layers=5)
    states = np.arange(25, dtype=np.int32)
    successor = np.minimum(states[:, None, None] + np.int32([[2], [1], [1]]), 24)
    game = game.replace(
        successor=successor,
        reward=(successor >= 4)[..., None] * np.float32(final_rewards),
        discount=np.ones_like(game.discount),
        legal=np.broadcast_to([True, True, False], game.legal.shape),
        current_player=np.zeros_like(states),
        terminal=states >= 4,
    )
    options = {"capacity": 60, "max_depth": 4} if len(final_rewards) == 3 else {}
    result = search_with_solver(game, **options)
    assert result.proof.solved
    assert result.action == action
    assert result.proof.length[action] == length


@pytest.mark.parametrize("num_trees", [1, 2])
def test_a_proven_draw_is_preferred_to_an_unvisited_action(num_trees):
    env = envs.TicTacToe()
    logits = np.float32(30 * (np.arange(9) == 6))
    network = jmcts.Network(lambda _, board: (logits, 0.0))
    mcts = MCTS(env, rule=jmcts.PUCT(), evaluator=network, num_simulations=32)
    search = mcts if num_trees == 1 else jmcts.Ensemble(mcts, num_trees)
    result = jax.device_get(search.search(KEY, play_actions(env, 2, 0, 3, 1, 4, 5, 7)))
    assert (result.proof.proven[6], result.visits[8]) == (True, 0)
    assert result.action == result.policy.argmax() == 6


def test_the_solver_is_unavailable_in_a_stochastic_env():
    env = type("PigWithMaxReturn", (envs.Pig,), {"max_return": 1.0})(target=4)
    state = play_actions(env)
    assert jax.eval_shape(MCTS(env).search, KEY, state).proof is None
    with pytest.raises(ValueError, match="solver=True"):
        MCTS(env, solver=True).search(KEY, state)
