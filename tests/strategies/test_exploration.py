"""No rule abandons an action because its first returns were low."""

import jax.numpy as jnp
import numpy as np
import pytest

import jmcts
from jmcts import envs
from tests.games import KEY, Corridor, play_actions
from tests.searches import for_each_rule, search_without_trees


@jmcts.part
class Lottery(Corridor):
    """Action 1, taken `length` times, pays 10 with `probability`. Any other ends the episode.

    On the first move those pay 0.5, and later 0.
    """

    length: np.ndarray
    probability: float
    legal_count: np.ndarray

    num_actions = 24

    def step(self, key, state, action):
        position = jnp.where(action == 1, state["position"] + 1, self.length)
        has_won = (position == self.length) & (jmcts.Stream.of(key).uniform() < self.probability)
        reward = jnp.where(action == 1, 10.0 * has_won, 0.5 * (state["position"] == 0))
        return jmcts.Step({"position": position}, reward[None], 1)

    def legal_actions(self, state):
        return jnp.arange(self.num_actions) < self.legal_count


@pytest.mark.compile_bound
@for_each_rule
def test_a_rare_high_return_is_found(rule):
    states = {"position": np.zeros(128, np.int32)}
    for length, probability, legal_count, budget, max_error in [
        (1, 0.3, 2, 800, 0.02),
        (1, 0.3, 2, 64, 0.25),
        (3, 1.0, 2, 800, 0.02),
        (1, 0.3, 24, 800, 0.2),
    ]:
        env = Lottery(np.array(length, np.int32), probability, np.array(legal_count, np.int32))
        mcts = jmcts.MCTS(env, rule=rule, num_simulations=800, capacity=32)
        actions = search_without_trees(mcts, states, budget).action
        assert np.mean(actions != 1) <= max_error, (env, budget)


@pytest.mark.parametrize(("visit_floor", "action"), [(True, 1), (False, 0)])
def test_uct_selects_an_action_below_its_visit_floor(visit_floor, action):
    edges = jmcts.Edges(
        q=np.float32([1, 0, 0]),
        visits=np.int32([81, 9, 10]),
        known=np.ones(3, bool),
        prior=np.full(3, 1 / 3, np.float32),
        legal=np.ones(3, bool),
        value=np.float32(0.81),
        estimate=np.float32(0),
        spread=np.float32(1),
    )
    scores = np.asarray(jmcts.UCT(visit_floor=visit_floor).score(edges))
    assert scores.argmax() == action
    assert scores[0] > scores[2]


@pytest.mark.compile_bound
def test_puct_tries_each_action_if_the_evaluator_gives_no_prior():
    env = envs.Bandit(np.arange(8.0), noise=0)
    network = jmcts.ValueNetwork(lambda params, observation: -1.0)
    mcts = jmcts.MCTS(env, rule=jmcts.PUCT(), evaluator=network, num_simulations=8)
    assert mcts.search(KEY, play_actions(env)).visits.tolist() == [1] * 8
