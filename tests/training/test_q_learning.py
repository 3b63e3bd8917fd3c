import numpy as np
import pytest

from jmcts import MCTS, Reusing, envs, run_episodes, training
from tests.games import KEY, play_actions, repeat_state
from tests.training.helpers import evaluate_state

pytestmark = pytest.mark.compile_bound

LINE_ENV = envs.GridWorld("X . S . . G", slip=0)
LINE_LEARNER = training.QLearner(MCTS(LINE_ENV, num_simulations=50), steer=True)


def measure_greedy_return(learned):
    agent = LINE_LEARNER.policy(learned)
    return run_episodes(KEY, LINE_ENV, agent, num_episodes=1, max_steps=20).returns.item()


def test_q_pretrained_on_random_episodes_guides_a_small_search():
    env = envs.GridWorld(slip=0.1)
    learner = training.QLearner(MCTS(env, num_simulations=50), rollout_steps=0)
    random_episodes = run_episodes(KEY, env, training.RandomAgent(), num_episodes=200)
    learned = learner.pretrain(KEY, learner.init(KEY), random_episodes)
    estimate = evaluate_state(learner.evaluator(learned), env, play_actions(env))
    assert estimate.value.item() == pytest.approx(0.4907, abs=0.06)

    agent = Reusing(learner.planner(learned))
    returns = np.asarray(run_episodes(KEY, env, agent, num_episodes=1000, max_steps=100).returns)
    assert returns.mean() >= 0.46
    assert (returns > 0).mean() >= 0.97


def test_offline_learning_makes_the_greedy_policy_optimal():
    untrained = LINE_LEARNER.init(KEY)
    learned = LINE_LEARNER.offline(KEY, untrained, play_actions(LINE_ENV), num_searches=30)
    assert measure_greedy_return(untrained) == 0
    assert measure_greedy_return(learned) == pytest.approx(0.9**3)


def test_online_learning_reaches_the_goal_and_learns_its_value():
    states = repeat_state(play_actions(LINE_ENV), 8)
    learned, episodes = LINE_LEARNER.online(KEY, LINE_LEARNER.init(KEY), states, max_steps=20)
    assert np.min(episodes.returns) > 0
    state_beside_goal = play_actions(LINE_ENV, 3, 3)
    estimate = evaluate_state(LINE_LEARNER.evaluator(learned), LINE_ENV, state_beside_goal)
    assert np.asarray(estimate.q)[:4].argmax() == 3
    assert estimate.value.item() > 0.5


def test_a_multiplayer_env_is_rejected():
    with pytest.raises(ValueError, match=r"for one player, got env\.num_players=2"):
        training.QLearner(MCTS(envs.Pig()))
