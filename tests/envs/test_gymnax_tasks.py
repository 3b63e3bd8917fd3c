"""The gymnax adapter, compared with gymnax itself."""

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jmcts import envs
from jmcts.core.env import remove_time_limit
from tests.envs.helpers import check_and_search, mark_slow_except
from tests.games import KEY

gymnax = pytest.importorskip("gymnax")
pytestmark = [pytest.mark.compile_bound, pytest.mark.jax_versions]

# Only their resets are random.
DETERMINISTIC_TASKS = ["CartPole-v1", "MountainCar-v0"]
MINATAR_TASKS = [name for name in gymnax.registered_envs if name.endswith("MinAtar")]
TASKS = ["Acrobot-v1", *DETERMINISTIC_TASKS, *MINATAR_TASKS]


class AutoResettingWrapper:
    """Overrides `step`, so its reset cannot be bypassed. Like gymnax, it has 5 or 6 outputs."""

    def __init__(self, task, output_count):
        self.task = task
        self.output_count = output_count

    def __getattr__(self, name):
        return getattr(self.task, name)

    def step(self, *args):
        observation, state, reward, *end_flags, info = self.task.step(*args)
        has_ended = jnp.any(jnp.array(end_flags))
        if self.output_count == 5:
            return observation, state, reward, has_ended, info
        return observation, state, reward, False, has_ended, info


@pytest.fixture(scope="module")
def cart_pole():
    """One task for all tests, because gymnax compiles its methods for each instance."""
    return gymnax.make("CartPole-v1")


@pytest.mark.parametrize("name", mark_slow_except(TASKS, {"CartPole-v1", "Breakout-MinAtar"}))
def test_task_is_searched(name):
    tree = check_and_search(envs.from_gymnax(name))
    if name in DETERMINISTIC_TASKS:
        assert tree.nodes.outcomes is None


@pytest.mark.parametrize("output_count", [None, 5, 6])
def test_episode_matches_gymnax_and_ends_without_a_reset(cart_pole, output_count):
    task, params = cart_pole
    wrapped_task = task if output_count is None else AutoResettingWrapper(task, output_count)
    env = envs.from_gymnax(wrapped_task, params)
    step_env = jax.jit(env.step)
    observation, reference = task.reset(KEY, params)
    state = env.adopt(observation, reference)
    end_flags = []
    while not any(end_flags):
        assert_allclose(env.observe(state), observation, atol=1e-5)
        assert not env.is_terminal(state)
        observation, reference, expected_reward, *end_flags, _ = task.step(
            KEY, reference, 1, params
        )
        state, reward, discount = step_env(KEY, state, 1)
        assert_array_equal(reward, expected_reward)
    assert env.is_terminal(state)
    assert_array_equal(discount, 0)
    assert int(state.inner.time) > 5


def count_steps(env, max_steps=6):
    """Returns the length of an episode in which the actions alternate, up to `max_steps`."""

    def take_step(state, action):
        return env.step(KEY, state, action).state, ~env.is_terminal(state)

    return int(jax.lax.scan(take_step, env.init(KEY), jnp.arange(max_steps) % 2)[1].sum())


@pytest.mark.parametrize("output_count", [None, 5])
def test_time_limit_truncates_the_episode(cart_pole, output_count):
    task, params = cart_pole
    wrapped_task = task if output_count is None else AutoResettingWrapper(task, output_count)
    env = envs.from_gymnax(wrapped_task, params.replace(max_steps_in_episode=3))
    assert count_steps(env) == 3
    assert count_steps(remove_time_limit(env)) == 6


def test_time_limit_is_terminal_if_it_is_observed_or_declared(cart_pole):
    task, params = cart_pole

    class ClockedCartPole(type(task)):
        def step_env(self, key, state, action, params):
            observation, next_state, *rest = super().step_env(key, state, action, params)
            return observation.at[0].set(next_state.time), next_state, *rest

    for env in (
        envs.from_gymnax(ClockedCartPole(), params),
        envs.from_gymnax((task, params), finite_horizon=True),
    ):
        assert remove_time_limit(env) == env


@pytest.mark.parametrize("name", mark_slow_except(TASKS, {"MountainCar-v0"}))
def test_built_in_task_does_not_observe_its_time_limit(name):
    env = envs.from_gymnax(name)
    assert remove_time_limit(env) != env


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Pendulum-v1", "Pendulum-v1 has continuous actions"),
        ("MemoryChain-bsuite", "MemoryChain-bsuite has hidden information"),
        ("CartPole-v9", "no task called 'CartPole-v9'; choose from Acrobot-v1"),
    ],
)
def test_unsupported_name_is_rejected(name, message):
    with pytest.raises(ValueError, match=message):
        envs.from_gymnax(name)
