import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jmcts
from jmcts import envs, training
from jmcts.training.networks.lines import compute_open_line_features
from tests import oracles
from tests.games import KEY, get_type_name

pytestmark = pytest.mark.compile_bound


def test_open_line_features_mark_exactly_the_winning_cells():
    positions = oracles.list_tic_tac_toe_positions()
    boards = np.zeros((len(positions), 9, 2), np.float32)
    expected = np.zeros(boards.shape, bool)
    for position_index, position in enumerate(positions):
        empty_cells = set(range(9)).difference(*position)
        for player_index, cells in enumerate(position):
            boards[position_index, list(cells), player_index] = 1
            for cell in empty_cells:
                expected[position_index, cell, player_index] = oracles.has_line(cells | {cell})
    features = jax.jit(compute_open_line_features, static_argnums=1)(boards.reshape(-1, 3, 3, 2), 3)
    assert_array_equal(np.asarray(features).reshape(boards.shape) == 2, expected)


@pytest.mark.parametrize(
    "network_class", [training.MLP, training.GatedMLP, training.ResNet, training.PooledResNet]
)
@pytest.mark.parametrize("q_head", [False, True])
@pytest.mark.parametrize("env", [envs.ConnectFour(), envs.Pig(3)], ids=get_type_name)
def test_networks_accept_any_observation_and_player_count(network_class, q_head, env):
    module = network_class(
        env.num_actions, env.num_players, width=8, num_blocks=2, q_head=q_head, dtype=jnp.bfloat16
    )

    def evaluate_initial_state():
        state = env.init(KEY)
        params = module.init(KEY, env.observe(state)[None])
        return jmcts.Network(module.apply, params).evaluate(KEY, env, state)

    estimate = jax.eval_shape(evaluate_initial_state)
    assert (estimate.value.shape, estimate.value.dtype) == ((env.num_players,), jnp.float32)
    assert (estimate.q if q_head else estimate.logits).shape == (env.num_actions,)


def test_resnet_parameters_keep_their_stored_names():
    module = training.ResNet(9, width=2, num_blocks=1)
    params = jax.jit(module.init)(KEY, np.ones((1, 3, 3, 2), np.float32))["params"]
    has_nonzero_kernel = {name: np.asarray(layer["kernel"]).any() for name, layer in params.items()}
    assert has_nonzero_kernel == {
        "Conv_0": True,
        "Conv_1": False,  # the block's output layer, which is created before its hidden layer
        "Conv_2": True,
        "Conv_3": True,
        "Dense_0": True,
        "heads": False,
    }


def test_a_cell_contributes_to_its_own_logit_and_pooling_sees_the_whole_board():
    module = training.PooledResNet(num_actions=31, width=4, num_blocks=2)
    board = np.ones((1, 2, 15, 1), np.float32)
    shapes = jax.eval_shape(module.init, KEY, board)["params"]
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32), shapes)
    params["heads"] = jax.tree.map(np.zeros_like, params["heads"])
    changed_board = board.copy()
    changed_board[0, 0, 0] = -50

    @jax.jit
    def find_changed_logits(params):
        logits, _ = module.apply({"params": params}, np.concatenate([board, changed_board]))
        return logits[0] != logits[1]

    assert_array_equal(find_changed_logits(params), np.arange(31) < 30)
    params["Dense_0"] = jax.tree.map(np.zeros_like, params["Dense_0"])  # the pooled biases
    changed_cells = np.asarray(find_changed_logits(params))[:30].reshape(2, 15)
    assert changed_cells[:, 0].all()
    assert not changed_cells[:, 6:].any()  # Five convolutions reach five columns.
