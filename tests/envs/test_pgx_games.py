"""The pgx adapter, compared with pgx itself."""

import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jmcts import MCTS, Rollout, envs
from tests.envs.helpers import check_and_search, mark_slow_except, sample_symmetries
from tests.games import KEY, play_actions

pgx = pytest.importorskip("pgx")
pytestmark = pytest.mark.compile_bound

HIDDEN_INFORMATION_GAMES = {
    "bridge_bidding",
    "kuhn_poker",
    "leduc_holdem",
    "mahjong",
    "sparrow_mahjong",
}
GAMES = sorted(set(pgx.available_envs()) - HIDDEN_INFORMATION_GAMES)


@pytest.mark.parametrize("name", mark_slow_except(GAMES, {"2048", "hex"}))
def test_game_is_searched_without_storing_observations(name):
    tree = check_and_search(envs.from_pgx(name))
    assert tree.nodes.state.observation is None
    has_chance = name in ("2048", "backgammon") or name.startswith("minatar")
    assert (tree.nodes.outcomes is not None) == has_chance


@pytest.mark.parametrize("name", ["chess", "go_9x9"])
def test_search_of_a_large_game_traces_without_observations_or_chance(name):
    env = envs.from_pgx(name)
    mcts = MCTS(env, evaluator=Rollout(max_steps=2), num_simulations=12)
    result = jax.eval_shape(lambda key: mcts.search(key, env.init(key)), KEY)
    assert result.visits.shape == (env.num_actions,)
    assert result.tree.nodes.state.observation is None
    assert result.tree.nodes.outcomes is None


def test_random_othello_game_matches_pgx():
    game = pgx.make("othello")
    env = envs.from_pgx("othello")
    step_game = jax.jit(game.step)
    step_env = jax.jit(env.step)
    query_env = jax.jit(
        lambda state: (env.observe(state), env.legal_actions(state), env.is_terminal(state))
    )
    rng = np.random.default_rng(0)

    reference = jax.jit(game.init)(KEY)
    initial_state = env.adopt(reference)
    state = initial_state
    while not reference.terminated:
        observation, legal, is_terminal = query_env(state)
        assert_array_equal(observation, reference.observation)
        assert_array_equal(legal, reference.legal_action_mask)
        assert_array_equal(env.player(state), reference.current_player)
        assert not is_terminal
        action = np.int32(rng.choice(np.flatnonzero(legal)))
        reference = step_game(reference, action)
        state, reward, discount = step_env(KEY, state, action)
        assert_array_equal(reward, reference.rewards)
    _, _, is_terminal = query_env(state)
    assert is_terminal
    assert_array_equal(discount, 0)

    corner = np.int32(0)
    assert_array_equal(step_env(KEY, state, corner).reward, 0)
    assert_array_equal(step_env(KEY, initial_state, corner).reward, np.nan)


def test_solver_proves_draws_in_tic_tac_toe_under_x64():
    with jax.enable_x64():
        env = envs.from_pgx("tic_tac_toe")
        state = play_actions(env, 4, 0)
        result = jax.device_get(MCTS(env, num_simulations=20_000).search(KEY, state))
    assert result.proof.proven.sum() > 4
    assert not result.q[result.proof.proven].any()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("kuhn_poker", "kuhn_poker has hidden information"),
        ("otello", "no game called 'otello'; choose from 2048"),
    ],
)
def test_unsupported_name_is_rejected(name, message):
    with pytest.raises(ValueError, match=message):
        envs.from_pgx(name)


def test_game_object_with_hidden_information_is_rejected():
    with pytest.raises(ValueError, match="leduc_holdem has hidden information"):
        envs.from_pgx(pgx.make("leduc_holdem"))


def test_missing_pgx_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pgx", None)
    with pytest.raises(ModuleNotFoundError, match="pip install pgx"):
        envs.from_pgx("a name that is not cached")


SYMMETRY_COUNTS = {"connect_four": 2, "go_9x9": 8, "hex": 2, "othello": 8, "tic_tac_toe": 8}


@pytest.mark.parametrize("name", mark_slow_except(list(SYMMETRY_COUNTS), {"connect_four", "hex"}))
def test_a_transformed_game_has_the_transformed_observations_and_the_same_rewards(name):
    env = envs.from_pgx(name)
    step = jax.jit(lambda state, action: env.step(KEY, state, action))
    observe = jax.jit(env.observe)
    initial_state = env.init(KEY)
    rng = np.random.default_rng(0)
    final_state = initial_state
    actions = []
    while not final_state.terminated:
        actions.append(rng.choice(np.flatnonzero(final_state.legal_action_mask)))
        final_state, final_reward, _ = step(final_state, np.int32(actions[-1]))

    initial_symmetries = sample_symmetries(env, observe(initial_state))
    symmetries = sample_symmetries(env, observe(final_state))
    assert len(symmetries) == SYMMETRY_COUNTS[name]
    for order, expected_observation in symmetries.items():
        # Half of Othello's symmetries exchange the colours of the initial stones.
        if not np.array_equal(initial_symmetries[order], observe(initial_state)):
            continue
        state = initial_state
        for action in actions:
            state, reward, _ = step(state, np.int32(order.index(action)))
        assert_array_equal(observe(state), expected_observation)
        assert_array_equal(reward, final_reward)


def test_a_subclass_of_a_game_is_not_assumed_to_be_symmetric():
    subclass = type("Variant", (type(pgx.make("tic_tac_toe")),), {"__module__": __name__})
    assert not hasattr(envs.from_pgx(subclass()), "symmetric")
