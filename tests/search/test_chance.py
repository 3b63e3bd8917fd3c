"""Search in stochastic envs, against exact expectations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jmcts
from jmcts import MCTS
from jmcts.search.chance import compute_fingerprint
from tests import oracles
from tests.games import KEY, make_corridor, make_keys
from tests.searches import for_each_rule, make_stochastic_game, search_stochastic_game

pytestmark = pytest.mark.compile_bound


def make_small_game(seed, num_active_players):
    """Returns a game of three moves, with two actions and two outcomes, padded to shared sizes."""
    game = make_stochastic_game(seed)
    outcomes = np.arange(6) % 2
    legal = game.legal & (np.arange(4) < 2)
    legal[~legal.any(1), 0] = True
    return game.replace(
        successor=game.successor[:, :, outcomes],
        reward=game.reward[:, :, outcomes],
        discount=game.discount[:, :, outcomes],
        legal=legal,
        current_player=game.current_player % num_active_players,
        terminal=game.terminal | (np.arange(30) >= 15),
    )


@for_each_rule
@pytest.mark.parametrize("num_active_players", [1, 3])
@pytest.mark.usefixtures("cpu_device")
def test_root_q_converges_to_the_exact_value(rule, num_active_players):
    # The other players' exploration biases PUCT's Q by 0.10 (standard deviation 0.015) for seed 1.
    tolerance = 0.1 if num_active_players == 1 else 0.2
    for seed in range(2):
        game = make_small_game(seed, num_active_players)
        exact_q = oracles.compute_exact_q(game)[0, :2, game.current_player[0]]
        result = search_stochastic_game(game, rule, num_simulations=40_000)
        assert exact_q[result.action] == pytest.approx(exact_q.max(), abs=0.05)
        assert result.q[result.action] == pytest.approx(exact_q[result.action], abs=tolerance)


@for_each_rule
@pytest.mark.parametrize("changes_state", [True, False], ids=["in the state", "in the reward only"])
@pytest.mark.usefixtures("cpu_device")
def test_a_random_reward_is_valued_at_its_mean(rule, changes_state):
    """Action 0 pays 0.55, and action 1 pays 1 with probability 1/3."""
    game = make_small_game(0, num_active_players=1)
    is_win = np.arange(6) < 2
    reward = np.zeros_like(game.reward)
    reward[0, 0] = 0.55
    reward[0, 1, is_win] = 1
    successor = game.successor.copy()
    successor[0] = 5 + changes_state * is_win
    game = game.replace(reward=reward, successor=successor)
    results = [
        search_stochastic_game(game, rule, num_simulations=2000, key=key) for key in make_keys(48)
    ]
    assert np.mean([result.action == 0 for result in results]) > 0.95
    q = [result.q[1] for result in results]
    visits = [result.visits[1] for result in results]
    assert np.average(q, weights=visits) == pytest.approx(1 / 3, abs=0.04)


@for_each_rule
def test_plans_beyond_continuous_outcomes(rule):
    """Action 1 leads to a random x, and guessing its sign pays 1. Random guesses earn 0.5."""

    def step(self, key, state, action):
        is_first = state["position"] == 0
        reward = jnp.where(is_first, 0.7 * (action == 0), (state["x"] > 0) == (action == 1))
        position = state["position"] + 1 + (is_first & (action == 0))
        x = jmcts.Stream.of(key).uniform() - 0.5
        return jmcts.Step({"position": position, "x": x}, reward[None], 1)

    env = make_corridor(2, step=step, init=lambda self, key: {"position": 0, "x": 0.0})
    result = jax.device_get(MCTS(env, rule=rule, num_simulations=30_000).search(KEY, env.init(KEY)))
    assert result.action == 1
    assert result.q[1] > 0.8
    assert result.tree.size <= 2 * np.sqrt(30_000) + 2


@pytest.mark.jax_versions
def test_widening_does_not_favour_stored_outcomes():
    """One draw in five reaches a state that never repeats, which pays 1. The rest repeat."""

    def step(self, key, state, action):
        rng = jmcts.Stream.of(key)
        drawn = jnp.where(
            rng.uniform() < 0.2, rng.fold(0).uniform(), -(rng.fold(1).bits() % 20 + 1.0)
        )
        x = jnp.where(state["position"] == 0, drawn, state["x"])
        reward = (x > 0) & (state["position"] == state["payout_position"])
        return jmcts.Step({**state, "position": state["position"] + 1, "x": x}, reward[None], 1)

    env = make_corridor(
        2, step=step, init=lambda self, key: {"position": 0, "payout_position": 0, "x": 0.0}
    )
    states = {
        "position": np.zeros(512, np.int32),
        "payout_position": np.arange(512, dtype=np.int32) % 2,
        "x": np.zeros(512, np.float32),
    }
    result = jax.device_get(MCTS(env, num_simulations=400).search_batch(KEY, states))
    # The reward comes on arrival in half of the trees, and one move later in the others.
    mean_returns = (result.q * result.visits).sum(1).reshape(-1, 2).mean(0) / 400
    assert mean_returns == pytest.approx([0.2, 0.2], abs=0.01)


def test_fingerprints_distinguish_similar_states():
    grid = np.indices((64, 64, 64)).reshape(3, -1).T
    states = (grid[:, :2].astype(np.int8), grid[:, 2].astype(np.float32) / 8)
    fingerprints = np.array(jax.jit(jax.vmap(compute_fingerprint))(states), order="C")
    assert len(np.unique(fingerprints.view(np.uint64))) == 64**3


@pytest.mark.jax_versions
def test_both_zeros_have_one_fingerprint():
    assert_array_equal(*jax.jit(jax.vmap(compute_fingerprint))(np.float32([0.0, -0.0])))
