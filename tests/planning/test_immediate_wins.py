"""An action that wins at once is played, whatever the prior and the noise."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from jmcts import envs
from tests.games import KEY, RescaledGame, TableGame, get_type_name, play_actions, repeat_state

pytestmark = pytest.mark.compile_bound


def assert_action_0_is_played(env, rule, actions):
    logits = np.float32(-30 * (np.arange(env.num_actions) == 0))
    network = jmcts.Network(lambda _, board: (logits, 0.0))
    mcts = jmcts.MCTS(env, rule=rule, evaluator=network, num_simulations=4)
    result = jax.device_get(mcts.search_batch(KEY, repeat_state(play_actions(env, *actions), 64)))
    assert not result.visits[:, 0].all()
    assert_array_equal(result.action, 0)
    assert_array_equal(result.policy.argmax(1), 0)


@pytest.mark.parametrize("rule", [jmcts.UCT(), jmcts.Gumbel(noise=9)], ids=get_type_name)
def test_with_a_small_state(rule):
    assert_action_0_is_played(envs.TicTacToe(), rule, actions=[1, 3, 2, 4])


def test_with_a_large_state():
    pytest.importorskip("pgx")
    rule = jmcts.PUCT(noise=0.9, temperature=5)
    assert_action_0_is_played(envs.from_pgx("connect_four"), rule, actions=[0, 1, 0, 1, 0, 2])


@pytest.mark.parametrize("declares_max_return", [True, False])
def test_estimates_above_every_outcome_do_not_hide_a_win(declares_max_return):
    """Cells 2 and 6 win. The network favors cell 8, and values every other move at 9."""
    logits = np.float32(30 * (np.arange(9) == 8))
    network = jmcts.Network(lambda _, board: (logits, -9.0))
    states = repeat_state(play_actions(envs.TicTacToe(), 0, 4, 1, 5, 3, 7), 1000)
    for scale, offset in [(1.0, 0.0), (0.5, 0.5), (0.1, 0.2), (1.0, -3.0)]:
        env = RescaledGame(envs.TicTacToe(), scale, offset, declares_max_return)
        mcts = jmcts.MCTS(env, rule=jmcts.PUCT(), evaluator=network, num_simulations=1)
        actions = jax.device_get(mcts.search_batch(KEY, states).action)
        assert_allclose(np.bincount(actions)[[2, 6]] / 1000, 0.5, atol=0.06)


def make_choice_game(rewards):
    """Returns a game whose last action ends it with `rewards`. The others lead to state 1."""
    game = TableGame.generate(0, num_players=len(rewards), num_actions=20, num_layers=1)
    is_last = np.broadcast_to((np.arange(20) == 19)[:, None], game.successor.shape)
    return game.replace(
        successor=np.where(is_last, 2, 1).astype(np.int32),
        reward=is_last[..., None] * np.float32(rewards),
        discount=np.ones_like(game.discount),
        legal=np.ones_like(game.legal),
        current_player=np.zeros_like(game.current_player),
        terminal=np.arange(5) == 2,
        value=np.full_like(game.value, 5),
        logits=np.float32(np.broadcast_to(-np.arange(20), game.logits.shape)),
    )


def test_a_win_is_not_played_if_the_tree_shows_a_higher_reward():
    game = make_choice_game([1, -1])
    reward = game.reward.copy()
    reward[0, 0] = [2, -2]
    # The 8 visited actions are known not to win, so the 16 that are checked include the last.
    for env, action in [(game, 19), (game.replace(reward=reward), 0)]:
        assert jmcts.MCTS(env, evaluator=env, num_simulations=8).search(KEY, 0).action == action


def test_one_player_ends_the_episode_when_that_reaches_max_return():
    game = make_choice_game([-1])
    env = type("BoundedGame", (RescaledGame,), {"max_return": -1.0})
    env = jmcts.part(env)(game)
    mcts = jmcts.MCTS(env, evaluator=game, num_simulations=8, solver=False)
    assert mcts.search(KEY, 0).action == 19
