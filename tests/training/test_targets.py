import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jmcts import training
from jmcts.training.self_play import Trajectory
from jmcts.training.targets import apply_temperature, compute_value_targets

pytestmark = pytest.mark.compile_bound

NUM_STEPS = 60
NUM_PLAYERS = 3


def compute_reference_target(trajectory, index, lambda_, horizon):
    if trajectory.ended[index] and horizon > 0:
        return trajectory.reward[index]
    if horizon == 0 or trajectory.cut[index] or index == NUM_STEPS - 1:
        return trajectory.search_value[index]
    next_target = compute_reference_target(trajectory, index + 1, lambda_, horizon - 1)
    next_return = lambda_ * next_target + (1 - lambda_) * trajectory.search_value[index + 1]
    return trajectory.reward[index] + trajectory.discount[index] * next_return


@pytest.mark.parametrize(
    ("target", "lambda_", "horizon"),
    [("outcome", 1, NUM_STEPS), ("n-step", 1, 3), ("lambda", 0.6, NUM_STEPS), ("search", 1, 0)],
)
def test_targets_equal_their_definitions(target, lambda_, horizon):
    rng = np.random.default_rng(0)
    step_kinds = rng.integers(8, size=NUM_STEPS)
    trajectory = Trajectory(
        state=None,
        action=None,
        policy=None,
        q=None,
        visited=None,
        search_value=rng.standard_normal((NUM_STEPS, NUM_PLAYERS), np.float32),
        reward=rng.standard_normal((NUM_STEPS, NUM_PLAYERS), np.float32),
        discount=rng.random(NUM_STEPS, np.float32),
        ended=step_kinds == 0,
        cut=step_kinds == 1,
    )
    config = training.Config(target=target, num_target_steps=3, target_lambda=0.6)
    actual = jax.jit(compute_value_targets, static_argnums=0)(config, trajectory)
    expected = [
        compute_reference_target(trajectory, index, lambda_, horizon) for index in range(NUM_STEPS)
    ]
    assert_allclose(actual, expected, atol=1e-5)


def test_the_corrected_target_of_exact_searches_is_the_optimal_value_whatever_is_played():
    rng = np.random.default_rng(0)
    rewards = rng.standard_normal((NUM_STEPS, 4))  # of a chain, for each of 4 actions
    is_last = np.arange(NUM_STEPS) % 10 == 9
    q = np.zeros_like(rewards)
    for index in reversed(range(NUM_STEPS)):
        q[index] = rewards[index] + (0 if is_last[index] else 0.9 * q[index + 1].max())
    played = (np.arange(NUM_STEPS), rng.integers(4, size=NUM_STEPS))
    values = q.max(-1, keepdims=True)
    trajectory = Trajectory(
        *[None] * 5,
        search_value=values,
        reward=rewards[played][:, None],
        discount=np.full(NUM_STEPS, 0.9),
        ended=is_last,
        cut=np.zeros(NUM_STEPS, bool),
        regret=values - q[played][:, None],
    )
    compute_targets = jax.jit(compute_value_targets, static_argnums=0)
    config = training.Config(target="corrected-lambda", target_lambda=0.6)
    assert_allclose(compute_targets(config, trajectory), values, atol=1e-5)

    # An error in one search's value and Q reaches its own target with the weight 1 - lambda.
    values_with_error = values.copy()
    values_with_error[5] += 1
    targets = compute_targets(config, trajectory._replace(search_value=values_with_error))
    expected_errors = np.zeros_like(values)
    expected_errors[:6, 0] = 0.4 * (0.6 * 0.9) ** np.arange(5, -1, -1)
    assert_allclose(targets - values, expected_errors, atol=1e-5)


@pytest.mark.parametrize(("temperature", "expected"), [(2, [0.75, 0.25, 0]), (1e-3, [1, 0, 0])])
def test_a_temperature_keeps_the_zeros_of_a_policy(temperature, expected):
    policy = np.array([[0.9, 0.1, 0], [0, 0, 0]], np.float32)
    assert_allclose(apply_temperature(policy, temperature), [expected, [0, 0, 0]], atol=1e-6)
