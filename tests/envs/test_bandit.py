import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jmcts import envs
from tests.games import KEY, make_keys

pytestmark = pytest.mark.compile_bound


def test_rewards_have_the_given_means_and_standard_deviation():
    env = envs.Bandit([0.5, -2.0], noise=0.25)
    pull_arms = jax.jit(jax.vmap(jax.vmap(env.step, (None, None, 0)), (0, None, None)))
    step = jax.device_get(pull_arms(make_keys(30_000), env.init(KEY), np.arange(2)))
    assert_allclose(step.reward[..., 0].mean(0), [0.5, -2], atol=0.01)
    assert_allclose(step.reward[..., 0].std(0), 0.25, atol=0.01)
    assert step.state.over.all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"means": []}, r"one number for each arm, got shape \(0,\)"),
        ({"means": [[0, 1]]}, r"one number for each arm, got shape \(1, 2\)"),
        ({"means": [0, np.inf]}, "means must be finite"),
        ({"noise": -1}, "noise must be at least 0"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        envs.Bandit(**options)
