"""Batches sharded over several devices."""

import functools
import re

import jax
import pytest
from numpy.testing import assert_array_equal

import jmcts
from jmcts import training
from tests.games import KEY, TableGame, make_keys, play_actions, repeat_state
from tests.processes import run_in_subprocess


def check_three_devices():
    env = TableGame.generate(0, num_outcomes=2)
    mcts = jmcts.MCTS(env, evaluator=env, num_simulations=40)
    mesh = jax.make_mesh((3,), ("x",))
    state = play_actions(env)

    keys = make_keys(6)
    states = repeat_state(state, 6)
    lowered = jax.jit(functools.partial(mcts.search_batch, mesh=mesh)).lower(keys, states)
    assert 'xla_cpu_small_call = "true"' in lowered.as_text()
    compiled = lowered.compile()
    jax.tree.map(assert_array_equal, compiled(keys, states), mcts.search_batch(keys, states))
    program = compiled.as_text()
    assert "num_partitions=3" in program
    assert not re.search("all-reduce|all-gather|all-to-all|collective-permute", program)

    # Neither 4 trees nor 7 openings divide evenly among the devices.
    expected = jmcts.Ensemble(mcts, 4).search(KEY, state)
    result = jmcts.Ensemble(mcts, 4, mesh=mesh).search(KEY, state)
    assert_array_equal(result.members.q, expected.members.q)

    play_match = functools.partial(training.match, KEY, env, num_games=14, max_opening_moves=1)
    agents = (mcts, training.RandomAgent())
    assert play_match(*agents, mesh=mesh) == play_match(*agents)


@pytest.mark.compile_bound
def test_results_do_not_depend_on_the_devices():
    run_in_subprocess(
        check_three_devices, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="3", JMCTS_BACKEND="cpu"
    )
