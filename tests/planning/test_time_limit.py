"""Searches that end after `seconds`."""

import itertools
import types

import jax
import numpy as np
import pytest

from jmcts import MCTS
from jmcts.planning import time_limit
from tests.games import KEY, Corridor, play_actions

pytestmark = pytest.mark.compile_bound

SEARCH = MCTS(Corridor(), num_simulations=5000)


def count_visits(key, seconds):
    return np.sum(SEARCH.search(key, play_actions(SEARCH.env), seconds=seconds).visits)


def test_the_budget_ends_a_search_before_a_long_time_limit():
    assert count_visits(KEY, seconds=1000) == 5000


def test_the_time_limit_ends_a_search_before_a_large_budget(monkeypatch):
    clock = itertools.count()  # One second passes at each reading.
    monkeypatch.setattr(time_limit, "time", types.SimpleNamespace(perf_counter=clock.__next__))
    assert 16 < count_visits(KEY, seconds=8) < 5000
    assert next(clock) <= 9


def test_a_time_limit_is_rejected_under_jit():
    with pytest.raises(TypeError, match=r"seconds.*jit"):
        jax.jit(lambda key: count_visits(key, seconds=1))(KEY)
