"""The lockstep backend gives the CPU backend's results, with few data-dependent loops."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from jmcts import MCTS, Status, backend, envs
from jmcts.backend import dispatch
from tests.games import KEY, TableGame, make_corridor, play_actions, repeat_state

pytestmark = pytest.mark.compile_bound


def assert_backends_agree(search):
    """Calls `search` on both backends, and returns the CPU backend's result."""
    with jax.default_device(jax.devices("cpu")[0]), backend.override("cpu"):
        expected = jax.device_get(search())
    with backend.override("lockstep"):
        actual = jax.device_get(search())

    def drop_scratch_row(result):
        index = (*[slice(None)] * result.tree.size.ndim, slice(-1))
        nodes = jax.tree.map(lambda table: table[index], result.tree.nodes)
        return result._replace(tree=result.tree._replace(nodes=nodes))

    def compare(path, actual_leaf, expected_leaf):
        if jnp.issubdtype(expected_leaf.dtype, jax.dtypes.prng_key):
            actual_leaf = jax.random.key_data(actual_leaf)
            expected_leaf = jax.random.key_data(expected_leaf)
        assert actual_leaf.dtype == expected_leaf.dtype
        actual_leaf, expected_leaf = np.array([actual_leaf, expected_leaf], np.float64)
        assert_allclose(actual_leaf, expected_leaf, rtol=0, atol=2e-4, err_msg=str(path))

    jax.tree.map_with_path(compare, drop_scratch_row(actual), drop_scratch_row(expected))
    return expected


@pytest.fixture
def accelerator_chunks(monkeypatch):
    """Makes a CPU use the chunk sizes of an accelerator."""
    create_backend = dispatch._create_lockstep_backend
    monkeypatch.setattr(
        dispatch,
        "_create_lockstep_backend",
        lambda workload, axes, target: create_backend(
            workload, axes, target._replace(is_cpu=False)
        ),
    )


def make_narrow_game(seed, num_layers):
    """Returns a game in which one state in eight has two actions, so that its proofs are long."""
    game = TableGame.generate(seed, num_players=2, num_actions=2, num_layers=num_layers)
    layer = np.arange(len(game.legal)) // 5
    legal = np.stack([layer >= 0, layer % 8 == 0], axis=1)
    return game.replace(legal=legal, terminal=layer == layer.max())


def test_long_proofs_cross_chunks_and_a_tree_fills_up():
    game = make_narrow_game(0, num_layers=22)
    mcts = MCTS(game, evaluator=game, num_simulations=120, capacity=30, solver=True)
    result = assert_backends_agree(lambda: mcts.search_batch(KEY, jnp.array([0, 5, 45, 109])))
    assert_array_equal(result.proof.solved, [False, False, True, False])
    assert_array_equal(result.status, [Status.TREE_FULL, Status.TREE_FULL, 0, Status.NO_ACTION])
    assert result.proof.length.max() == 12


@pytest.mark.usefixtures("accelerator_chunks")
def test_a_path_as_long_as_the_budget_is_proven_in_a_single_chunk():
    game = make_narrow_game(1, num_layers=16)
    game = game.replace(legal=game.legal & np.array([True, False]))
    mcts = MCTS(game, rule=jmcts.Gumbel(noise=1), evaluator=game, num_simulations=13, solver=True)
    result = assert_backends_agree(lambda: mcts.search_batch(KEY, jnp.array([5, 10, 50])))
    assert_array_equal(result.proof.length[:, 0], [0, 13, 5])


def test_chance_with_workers_reuse_and_a_depth_limit():
    game = TableGame.generate(0, num_players=3, num_outcomes=3, num_layers=9)
    scheme = jmcts.BUUCT(3, window=True)
    mcts = MCTS(game, evaluator=game, num_simulations=200, parallel=scheme, max_depth=5)
    roots = jnp.array([0, 3])

    def search_twice():
        trees = jax.vmap(mcts.empty_tree)(roots)
        first = mcts.search_batch(KEY, roots, tree=trees, num_simulations=np.array([100, 7]))
        budgets = np.array([200, 101])
        return mcts.search_batch(KEY, roots, tree=first.tree, num_simulations=budgets)

    assert_array_equal(assert_backends_agree(search_twice).visits.sum(1), [300, 108])


def test_widening_with_random_rewards():
    def step(self, key, state, action):
        rng = jmcts.Stream.of(key)
        next_state = {"position": state["position"] + 1, "noise": rng.bits() % 40}
        return jmcts.Step(next_state, rng.fold(0).uniform((1,)) + 0.1 * action, 0.5)

    env = make_corridor(6, step=step, init=lambda self, key: {"position": 0, "noise": np.uint32(0)})
    mcts = MCTS(env, evaluator=jmcts.Rollout(max_steps=0), num_simulations=300)
    result = assert_backends_agree(lambda: mcts.search(KEY, env.init(KEY)))
    assert result.tree.nodes.outcomes.outcome_count.max() > 10


def test_an_ensemble_with_a_q_network_and_states_of_every_dtype():
    def init(self, key):
        return {
            "position": jnp.int32(0),
            "bfloat16": jnp.full(3, -1.5, jnp.bfloat16),
            "int8": jnp.int8(-3),
            "uint32": jnp.uint32(2**32 - 9),
            "large": jnp.zeros((20, 10), jnp.uint8),
            "empty": jnp.zeros(0),
            "key": KEY,
        }

    def step(self, key, state, action):
        next_state = {
            name: value if name == "key" else value + (action + 1).astype(value.dtype)
            for name, value in state.items()
        }
        return jmcts.Step(next_state, jnp.sin(state["position"] + action)[None], 0.5)

    env = make_corridor(6, init=init, step=step)
    network = jmcts.Network(lambda _, position: jnp.cos(position + jnp.arange(2.0)))
    ensemble = jmcts.Ensemble(MCTS(env, evaluator=network, num_simulations=25), 3)
    states = jax.vmap(env.init)(jax.random.split(KEY, 2))
    result = assert_backends_agree(lambda: ensemble.search_batch(KEY, states))
    assert len(np.unique(result.members.q.reshape(6, -1), axis=0)) > 3


class LeastVisited:
    """Ties exactly. With UCT, rounding would decide between means that are equal in theory."""

    def score(self, edges):
        return -edges.visits

    def decide(self, key, rule_state, edges):
        return -edges.visits, edges.prior


def test_unrolled_rollouts_and_random_ties():
    env = envs.ConnectFour()
    mcts = MCTS(env, rule=LeastVisited(), num_simulations=100, solver=False)
    states = repeat_state(play_actions(env, 4), 3)
    result = assert_backends_agree(lambda: mcts.search_batch(KEY, states))
    assert len(np.unique(result.q, axis=0)) == 3


def test_rollouts_that_cannot_be_unrolled():
    def step(self, key, state, action):
        reward = jnp.sort(jnp.sin(jnp.arange(40.0) * (state["position"] + action + 1)))[7]
        return jmcts.Step({"position": state["position"] + 1 + action}, reward[None], 1)

    env = make_corridor(9, step=step)
    mcts = MCTS(env, rule=LeastVisited(), num_simulations=20)
    result = assert_backends_agree(lambda: mcts.search_batch(KEY, repeat_state(env.init(KEY), 2)))
    assert (result.q[0] != result.q[1]).any()


def export_search(search, platform):
    """Returns the StableHLO of a search of 1,024 trees."""
    states = jax.eval_shape(lambda: jax.vmap(search.env.init)(jax.random.split(KEY, 1024)))
    select_actions = jax.jit(lambda states: search.search_batch(KEY, states).action)
    return jax.export.export(select_actions, platforms=[platform])(states).mlir_module()


def test_only_paths_that_can_outgrow_a_chunk_need_a_loop():
    def apply(_, observation):
        return observation[0, :, 0], observation.mean()

    mcts = MCTS(envs.ConnectFour(), rule=jmcts.Gumbel(), evaluator=jmcts.Network(apply))
    for num_simulations, loop_count in (32, 1), (400, 2):
        search = dataclasses.replace(mcts, num_simulations=num_simulations)
        # The loop over simulations is one of them.
        assert export_search(search, "cuda").count("stablehlo.while") == loop_count


@pytest.mark.jax_versions
def test_lowers_for_a_tpu_without_cpu_attributes():
    search = jmcts.Ensemble(MCTS(envs.Pig(), parallel=jmcts.WUUCT(4)), 2)
    module = export_search(search, "tpu")
    assert "stablehlo.scatter" in module
    assert "xla_cpu_small_call" not in module


def test_the_override_is_validated_and_ends_with_its_block():
    default_name = backend.get_backend_name()
    with backend.override("cpu-unfused"):
        assert backend.get_backend_name("gpu") == "cpu-unfused"
    assert backend.get_backend_name() == default_name
    with (
        pytest.raises(ValueError, match=r"name must be one of .*got 'gpu'"),
        backend.override("gpu"),
    ):
        pass


def test_the_packed_tables_are_never_copied():
    """A copy in the loop would make each simulation cost as much as the whole tree."""
    env = envs.Pig()
    network = jmcts.Network(lambda _, observation: (observation[:2], observation[2]))
    mcts = MCTS(env, evaluator=network, num_simulations=775, parallel=jmcts.WUUCT(5))
    with backend.override("lockstep"):
        lowered = jax.jit(mcts.search_batch).lower(KEY, repeat_state(play_actions(env), 3))
    program = lowered.compile().as_text()
    table_type = r"s32\[(?:3,777|2331),\d\d+\]\S* "
    assert re.findall(table_type + "(?:dynamic-update-slice|scatter)", program)
    assert not re.findall(table_type + r"(?:copy|select)\(", program)
