"""A new search or episode loop runs the user's code as it is now, and shares programs otherwise."""

import copy
import enum
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jmcts
from jmcts import MCTS, envs
from tests.compilation import record_compilations
from tests.games import KEY, Corridor, make_corridor, play_actions

pytestmark = pytest.mark.compile_bound

SETTINGS = types.SimpleNamespace(scale=1.0)


@pytest.fixture(autouse=True)
def _restore_settings(monkeypatch):
    monkeypatch.setattr(SETTINGS, "scale", 1.0)


class ScaledCorridor(Corridor):
    def step(self, key, state, action):
        step = super().step(key, state, action)
        return step._replace(reward=SETTINGS.scale * step.reward)


class ScaledEvaluator:
    def evaluate(self, key, env, state):
        return jmcts.Estimate(jnp.full(1, SETTINGS.scale))


class ScaledRule:
    def score(self, edges):
        return SETTINGS.scale * edges.q


class ScaledScheme:
    num_workers = 2

    def view(self, edges):
        return edges._replace(q=SETTINGS.scale * edges.q)


def apply_scaled_network(params, observation):
    return jnp.full(2, SETTINGS.scale)


def apply_network(params, observation):
    return jnp.tile(observation, 2)


BANDIT = envs.Bandit([0.0, 1.0])
OBSERVED_CORRIDOR = make_corridor(observe=lambda self, state: jnp.full(1, SETTINGS.scale))
BOUNDED_CORRIDOR = make_corridor(max_return=property(lambda self: SETTINGS.scale))
TABLE_CORRIDOR = make_corridor(
    legal_actions=lambda self, state: jnp.asarray(np.full((5000, 2), SETTINGS.scale))[0] > 0
)
BUILDERS = {
    "step": lambda: MCTS(ScaledCorridor()),
    "observe": lambda: MCTS(OBSERVED_CORRIDOR, evaluator=jmcts.Network(apply_network)),
    "max_return": lambda: MCTS(BOUNDED_CORRIDOR),
    "large table": lambda: MCTS(TABLE_CORRIDOR),
    "evaluator": lambda: MCTS(BANDIT, evaluator=ScaledEvaluator()),
    "network": lambda: MCTS(BANDIT, evaluator=jmcts.Network(apply_scaled_network)),
    "bootstrap": lambda: MCTS(BANDIT, evaluator=jmcts.Rollout(bootstrap=ScaledEvaluator())),
    "rule": lambda: MCTS(BANDIT, rule=ScaledRule()),
    "scheme": lambda: MCTS(BANDIT, parallel=ScaledScheme()),
    "ensemble": lambda: jmcts.Ensemble(MCTS(ScaledCorridor()), 2),
}


@pytest.mark.jax_versions
@pytest.mark.parametrize("name", BUILDERS)
def test_the_structure_of_a_search_changes_exactly_if_its_code_does(name):
    first, second = BUILDERS[name](), BUILDERS[name]()
    assert jax.tree.structure(first) == jax.tree.structure(second)
    SETTINGS.scale = 2.0
    assert jax.tree.structure(BUILDERS[name]()) != jax.tree.structure(first)


def test_built_in_components_are_not_traced():
    mcts = MCTS(envs.GridWorld(), rule=jmcts.Gumbel(), parallel=jmcts.WUUCT(2))
    assert mcts.code_version is None


def test_a_change_between_building_and_searching_does_not_reach_later_searches():
    state = play_actions(Corridor())

    def build_search():
        return MCTS(ScaledCorridor(1), evaluator=jmcts.Rollout(max_steps=0), num_simulations=4)

    early_search = build_search()
    SETTINGS.scale = 3.0
    assert_array_equal(early_search.search(KEY, state).q, [0, 3])
    SETTINGS.scale = 1.0
    assert_array_equal(build_search().search(KEY, state).q, [0, 1])
    with record_compilations() as compilations:
        build_search().search(KEY, state)
    assert not compilations


def test_episodes_use_the_current_env_and_agent():
    class Agent:
        action = 1

        def act(self, keys, env, states):
            return jnp.full(len(keys), self.action)

    def compute_return():
        episodes = jmcts.run_episodes(KEY, ScaledCorridor(), Agent(), num_episodes=1, max_steps=3)
        return episodes.returns.item()

    assert compute_return() == 3
    with record_compilations() as compilations:
        compute_return()
    assert not compilations
    SETTINGS.scale = 2.0
    assert compute_return() == 6
    Agent.action = 0
    assert compute_return() == 0


def test_dictionaries_keep_their_order_and_may_have_unordered_keys():
    keys = list(enum.Enum("Direction", ["LEFT", "RIGHT"]))

    def get_structure(keys):
        env = Corridor()
        env.tables = [dict.fromkeys(keys, 0)]
        return jax.tree.structure(MCTS(env))

    assert get_structure(keys) == get_structure(keys)
    assert get_structure(keys) != get_structure(keys[::-1])


def test_a_search_can_be_copied_and_pickled():
    mcts = MCTS(ScaledCorridor())
    for duplicate in copy.deepcopy(mcts), pickle.loads(pickle.dumps(mcts)):
        assert jax.eval_shape(duplicate.search, KEY, play_actions(Corridor())).q.shape == (2,)
