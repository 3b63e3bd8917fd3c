import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcts
from jmcts.training.identity.env_probes import compare_env_probes, record_env_probes

pytestmark = pytest.mark.compile_bound


@dataclasses.dataclass(frozen=True)
class Corridor:
    """Cells 0 to 25, with a reward in the last. Its state has a PRNG key, for slipping."""

    num_actions = 3
    num_players = 1

    goal_reward: float = 1.0
    slip: float = 0.1
    start: int = 0
    draw: int = 0  # selects other random numbers with the same distribution
    field: str = "cell"

    def init(self, key):
        return {self.field: jnp.int32(self.start), "key": key}

    def step(self, key, state, action):
        is_slip = jmcts.Stream.of(state["key"]).uniform(draw=self.draw) < self.slip
        cell = jnp.clip(state[self.field] + jnp.where(is_slip, 0, action - 1), 0, 25)
        reward = jnp.where(cell == 25, self.goal_reward, 0)[None]
        return jmcts.Step({self.field: cell, "key": key}, reward, 0.9)

    def legal_actions(self, state):
        return jnp.ones(3, bool)

    def player(self, state):
        return jnp.int32(0)

    def is_terminal(self, state):
        return state[self.field] == 25

    def observe(self, state):
        return jax.nn.one_hot(state[self.field], 26)


@functools.cache
def get_probes(slip):
    return record_env_probes(Corridor(slip=slip))


@pytest.mark.parametrize(
    ("slip", "changes", "message"),
    [
        (0, {"goal_reward": 1.01}, "env.step leads to another reward"),
        (0, {"start": 1}, "env.init leads to another observation"),
        (0.1, {"slip": 0.2}, "env.step leads to another observation"),
    ],
)
def test_other_behaviour_is_named(slip, changes, message):
    (difference,), _ = compare_env_probes(Corridor(**{"slip": slip} | changes), get_probes(slip))
    assert difference.startswith(message)


def test_other_random_numbers_are_no_difference():
    assert compare_env_probes(Corridor(draw=1), get_probes(0.1)) == ([], True)


def test_a_state_in_bfloat16_survives_the_file_format(tmp_path):
    class HalfPrecisionCorridor(Corridor):
        def init(self, key):
            return super().init(key) | {"cell": jnp.bfloat16(0)}

    env = HalfPrecisionCorridor(slip=0)
    np.savez(tmp_path / "probes.npz", **record_env_probes(env))
    with np.load(tmp_path / "probes.npz") as probes:
        assert compare_env_probes(env, dict(probes)) == ([], True)


def test_step_is_not_compared_if_the_state_has_other_fields():
    assert compare_env_probes(Corridor(field="position"), get_probes(0)) == ([], False)
