import itertools
from types import SimpleNamespace

import jax.numpy as jnp
import pytest
from numpy.testing import assert_array_equal

import jmcts
from jmcts import envs
from jmcts.planning.agents import AgentOutput, wrap_agent
from jmcts.training.evaluation import summarize_games
from jmcts.training.matches import timed_match
from jmcts.training.matches.timed_match import TimedMatch
from tests.compilation import record_compilations

pytestmark = pytest.mark.compile_bound


class EndlessEnv:
    """Two players alternate for ever. An action pays its index, and the discount is 0.5."""

    num_actions = 2
    num_players = 2

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        return jmcts.Step(1 - state, (jnp.arange(2) == state) * 1.0 * action, 0.5)

    def legal_actions(self, state):
        return jnp.ones(2, bool)

    def player(self, state):
        return state

    def is_terminal(self, state):
        return jnp.bool_(False)


@jmcts.part
class ConstantAgent:
    action: jnp.ndarray

    def act(self, keys, env, states):
        return jnp.full(len(keys), self.action)


@jmcts.part
class CountingAgent:
    """Plays the number of moves that it has been told of, modulo 2."""

    def init_state(self, states):
        return jnp.zeros(len(states), jnp.int32)

    def select_actions(self, keys, env, states, agent_state, active_mask):
        return AgentOutput(agent_state % 2, jnp.zeros_like(agent_state), agent_state)

    def update_state(self, agent_state, actions, states):
        return agent_state + 1


def add_constant_agent(match, action):
    return match.add_agent(wrap_agent("agent", ConstantAgent(jnp.int32(action))))


def play_batch(match, first, second, *, seed=0, timeout=1e6, is_cancelled=False):
    return match.play(first, second, seed=seed, timeout=timeout, is_cancelled=lambda: is_cancelled)


@pytest.fixture
def match(monkeypatch):
    """A match of 4 moves, under a clock that advances by a second whenever it is read."""
    clock = SimpleNamespace(monotonic=itertools.count().__next__)
    monkeypatch.setattr(timed_match, "time", clock)
    monkeypatch.setattr(timed_match, "prefers_large_batches", lambda: False)
    return TimedMatch(EndlessEnv(), max_steps=4)


def test_the_result_has_the_discounted_returns(match):
    games = play_batch(match, add_constant_agent(match, 1), add_constant_agent(match, 0))
    result = summarize_games(games.returns, games.is_finished)
    assert (result.wins, result.unfinished, result.score, games.round_count) == (32, 32, 1, 4)
    # The agent makes moves 0 and 2 in half of the games, and moves 1 and 3 in the others.
    assert result.returns == pytest.approx(((1 + 0.5 + 0.25 + 0.125) / 2, 0))


def test_a_stateful_agent_is_told_of_both_players_moves(match):
    games = play_batch(match, match.add_agent(CountingAgent()), add_constant_agent(match, 0))
    result = summarize_games(games.returns, games.is_finished)
    assert result.returns == pytest.approx(((0.5 + 0.125) / 2, 0))


def test_a_match_that_times_out_or_is_cancelled_has_no_result(match):
    agent = add_constant_agent(match, 1)
    assert play_batch(match, agent, agent, timeout=3) is None
    assert play_batch(match, agent, agent, is_cancelled=True) is None


def test_an_illegal_action_is_an_error(match):
    games = play_batch(match, add_constant_agent(match, 2), add_constant_agent(match, 0))
    with pytest.raises(ValueError, match="no legal move"):
        summarize_games(games.returns, games.is_finished)


def test_the_games_of_an_opening_share_their_dice_even_if_they_wait_for_a_turn():
    """The second agent has two of three players, so some of its games wait in each round."""
    match = TimedMatch(envs.Pig(3, target=20), max_steps=1000)
    agent = match.add_agent(wrap_agent("agent", HoldingAgent()))
    games = play_batch(match, agent, agent)
    with record_compilations() as compilations:
        other_games = play_batch(match, agent, agent, seed=1)
    assert games.is_finished.all()
    for game_index in (1, 2):
        assert_array_equal(games.returns[:, game_index], games.returns[:, 0])
    assert (games.returns != other_games.returns).any()
    assert not compilations


@jmcts.part
class HoldingAgent:
    def act(self, keys, env, states):
        is_holding = states.at_risk >= 8
        names = [name.lower() for name in envs.Pig.action_names]
        return jnp.where(is_holding, names.index("hold"), names.index("roll"))
