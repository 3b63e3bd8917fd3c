"""Searches as single CPU kernels, which depend on undocumented behaviour of XLA."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jmcts
from jmcts import MCTS, Network, backend, envs
from tests.games import KEY, play_actions, repeat_state

pytestmark = [pytest.mark.compile_bound, pytest.mark.usefixtures("cpu_device")]


def count_dispatches(function, directory):
    """Returns how many operations XLA's runtime runs for a second call of `function`."""
    jax.block_until_ready(function())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False  # Otherwise it serialises every program in the process.
    with jax.profiler.trace(directory, profiler_options=options):
        jax.block_until_ready(function())
    profile = jax.profiler.ProfileData.from_file(str(next(directory.rglob("*.xplane.pb"))))
    events = [event for plane in profile.planes for line in plane.lines for event in line.events]
    return sum("hlo_op" in dict(event.stats) for event in events)


@pytest.mark.jax_versions
@pytest.mark.filterwarnings("ignore:builtin type event_stats")
def test_a_search_is_one_kernel_unless_fusion_is_switched_off(tmp_path):
    env = envs.TicTacToe()
    state = play_actions(env)
    # A small tree is allocated inside the kernel. With a large one, XLA forms no kernel by itself.
    small = MCTS(env, num_simulations=200)
    large = MCTS(env, num_simulations=12_000)

    def search(mcts, budget):
        return mcts.search(KEY, state, num_simulations=budget).visits

    small_count = count_dispatches(lambda: search(small, 200), tmp_path / "small")
    large_count = count_dispatches(lambda: search(large, 200), tmp_path / "large")
    fused_visits = search(large, 200)
    with backend.override("cpu-unfused"):
        lowered = jax.jit(search).lower(large, np.int32(0))
    assert "xla_cpu_small_call" not in lowered.as_text()
    search_unfused = functools.partial(lowered.compile(), large)
    # The profiler's time is proportional to the dispatch count, so this budget is small.
    unfused_count = count_dispatches(lambda: search_unfused(np.int32(20)), tmp_path / "unfused")
    assert 0 < small_count < 200
    assert 0 < large_count < 200
    assert unfused_count > 1000
    assert_array_equal(search_unfused(np.int32(200)), fused_visits)


def apply_linear(weights, observation):
    heads = observation.ravel() @ weights
    return heads[:-1], jnp.tanh(heads[-1])


@pytest.mark.jax_versions
@pytest.mark.parametrize(
    ("env", "has_network", "num_workers"),
    [
        (envs.TicTacToe(), False, 1),
        (envs.Pig(), False, 5),
        (envs.TicTacToe(), True, 5),
        (envs.Pig(), True, 1),
    ],
    ids=["solver", "chance and workers", "solver, network and workers", "chance and network"],
)
def test_no_table_is_copied_inside_the_loop(env, has_network, num_workers):
    state = play_actions(env)
    weights = jnp.ones((jax.eval_shape(env.observe, state).size, env.num_actions + 1))
    evaluator = Network(apply_linear, weights) if has_network else jmcts.Rollout()
    mcts = MCTS(env, evaluator=evaluator, num_simulations=775, parallel=jmcts.BUUCT(num_workers))
    program = jax.jit(mcts.search_batch).lower(KEY, repeat_state(state, 3)).compile().as_text()

    computations = {text.split()[0]: text for text in program.split("\n\n") if text.strip()}
    unvisited = re.findall(rf'body=(%[\w.-]+).*"n":"{775 // num_workers}"', program)
    loop_text = ""
    while unvisited:
        text = computations.pop(unvisited.pop(), "")
        loop_text += text
        unvisited += re.findall(r"(?:body|calls|to_apply)=(%[\w.-]+)", text)
    table_type = r"\w+\[(?:3,)?777[\d,]*\]\S* "
    assert re.findall(table_type + "(?:dynamic-update-slice|scatter)", loop_text)
    assert not re.findall(table_type + r"(?:copy|select)\(", loop_text)
