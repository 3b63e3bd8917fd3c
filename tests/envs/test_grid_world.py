import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jmcts import envs
from jmcts.envs.grid_world import GridState
from tests.games import KEY, make_keys


@pytest.mark.parametrize(("slip", "expected_value"), [(0.1, 0.490684), (0, 0.59049)])
def test_value_iteration_on_sampled_steps_gives_the_published_value(slip, expected_value):
    env = envs.GridWorld(slip=slip)

    @jax.jit
    def sample_steps(keys, states):
        over_keys = jax.vmap(env.step, (0, None, None))
        over_actions = jax.vmap(over_keys, (None, None, 0))
        over_states = jax.vmap(over_actions, (None, 0, None))
        return over_states(keys, states, np.arange(5)), jax.vmap(env.legal_actions)(states)

    states = GridState(np.arange(12), np.zeros(12, bool))
    step, legal = jax.device_get(sample_steps(make_keys(30_000), states))
    # [cells, actions, cells]: the mean discount with which each action leads to each cell.
    transitions = np.stack(
        [(step.discount * (step.state.cell == cell)).mean(-1) for cell in range(12)], axis=-1
    )
    rewards = step.reward[..., 0].mean(-1)
    values = np.zeros(12)
    for _ in range(40):
        values = np.where(legal, rewards + transitions @ values, -np.inf).max(1)
    assert values[int(env.init(KEY).cell)] == pytest.approx(expected_value, abs=0.005)


def test_exact_q_matches_the_published_values():
    q = envs.GridWorld(slip=0.1).compute_exact_q()
    assert_allclose(q[8], [0.4907, 0.4362, 0.4484, 0.4053, -np.inf], atol=1e-4)
    assert_allclose(q[11], [-0.6523, 0.2674, 0.2773, 0.1346, -np.inf], atol=1e-4)


@pytest.mark.parametrize(
    "layout",
    ["\ufeffs . g\r\n\r\n. # x\r\n", "S,.,G\n.,#,X\n,,", '"S";".";"G"\r.\t#\tX'],
)
def test_layout_ignores_case_separators_and_blank_lines(layout):
    assert envs.GridWorld(layout).layout == "S.G\n.#X"
    assert envs.GridWorld(layout) == envs.GridWorld("S.G\n.#X")


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"layout": "S.\n\n.?"}, ValueError, r"line 3: '\?'"),
        ({"layout": "S.\n..."}, ValueError, "line 2 has 3 cells, expected 2"),
        ({"layout": "..G"}, ValueError, "one start S, got 0"),
        ({"layout": "S" + "." * 10**6}, ValueError, "1,000,001 cells"),
        ({"layout": 0.1}, TypeError, "is `slip=` missing"),
        ({"slip": 0.6}, ValueError, r"slip must be at most 0\.5"),
    ],
)
def test_invalid_option_is_rejected(options, error_type, message):
    with pytest.raises(error_type, match=message):
        envs.GridWorld(**options)
