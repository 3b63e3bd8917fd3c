import dataclasses
import functools
import json
import logging
import sys
import time

import jax.numpy as jnp
import numpy as np
import pytest

from jmcts import envs
from jmcts.training.identity.parameters import compare_parameters, describe_parameters

BONUS = 1.0


@dataclasses.dataclass(slots=True)
class Physics:
    gravity: float = 9.8


class Holder:
    """An env, as far as its parameters go."""

    def __init__(self, value):
        self._value = value
        self.creation_time = time.monotonic_ns()

    def step(self):
        return self._value, BONUS


def create_closure(scale):
    return lambda x: scale * x


def change_element(array, value):
    array = array.copy()
    array[len(array) // 2] = value
    return array


def list_differences(first, second):
    stored = json.loads(json.dumps(describe_parameters(first), allow_nan=False))
    return compare_parameters(stored, describe_parameters(second))[0]


@pytest.mark.parametrize(
    ("first", "second", "path"),
    [
        ((0.0, 1.0), (1.0, 0.0), "value"),
        (None, 3, "value"),
        ({"a": [Physics()]}, {"a": [Physics(9.81)]}, "value.a.0.gravity"),
        ({(0, 1), (2, 3)}, {(0, 1), (2, 4)}, "value"),
        (["S.", ".G"], ["S#", ".G"], "value"),
        ("." * 5000, "." * 4999 + "#", "value"),
        (np.zeros(10**5, int), change_element(np.zeros(10**5, int), 1), "value"),
        (np.full(1000, 0.5), change_element(np.full(1000, 0.5), 0.6), "value"),
        (create_closure(1), create_closure(2), "value.scale"),
        (functools.partial(max, default=1), functools.partial(max, default=2), "value.default"),
        (type("A", (), {"size": 1})(), type("A", (), {"size": 2})(), "value.size"),
    ],
    ids=range(11),
)
def test_a_difference_is_named_by_its_path(first, second, path):
    (message,) = list_differences(Holder(first), Holder(second))
    assert message.startswith(f"{path} is ")
    assert not list_differences(Holder(first), Holder(first))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([0.1, 2, np.inf], jnp.array([0.1, 2, jnp.inf])),
        (np.linspace(0, 1, 100), jnp.linspace(0, 1, 100)),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1, "added": 3}),
        (object(), object()),
        (logging.getLogger("first"), logging.getLogger("second")),
        (jnp.abs, lambda x: jnp.maximum(x, -x)),
    ],
    ids=range(6),
)
def test_another_representation_is_no_difference(first, second):
    assert not list_differences(Holder(first), Holder(second))


def test_a_global_constant_and_a_cyclic_reference(monkeypatch):
    env = Holder([])
    env._value.append(env)
    stored = describe_parameters(env)
    monkeypatch.setattr(sys.modules[__name__], "BONUS", 2.0)
    assert compare_parameters(stored, describe_parameters(env))[0] == [
        "BONUS is 1.0 in run.json, got 2.0"
    ]


def test_the_parameters_of_a_gymnax_task():
    task, params = pytest.importorskip("gymnax").make("CartPole-v1")
    first, second = (envs.from_gymnax(task, params.replace(gravity=value)) for value in (9.8, 9.9))
    assert list_differences(first, second) == ["task.params.gravity is 9.8 in run.json, got 9.9"]


def test_the_parameters_of_a_pgx_game():
    go = pytest.importorskip("pgx.go")
    first, second = (envs.from_pgx(go.Go(size=5, komi=komi)) for komi in (6.5, 7.5))
    (message,) = list_differences(first, second)
    assert "komi is 6.5" in message
