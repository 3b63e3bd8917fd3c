"""Searches under JAX's meshes, transfer guards and strict promotion rules."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from jmcts import backend, envs, mctx_compat
from jmcts.backend import memory
from tests.compilation import record_compilations
from tests.games import KEY
from tests.processes import run_in_subprocess

pytestmark = [pytest.mark.jax_versions, pytest.mark.compile_bound]

BATCH_SIZE = 8
BATCH_SPEC = PartitionSpec("batch")
COLLECTIVES = "all-gather|all-to-all|collective-permute|all-reduce"


class CountingGame:
    """A plain class, so that the search closes over its table, which has the context's mesh."""

    num_actions = 2
    num_players = 2

    def __init__(self):
        self.rewards = jnp.array([[0.0, 1.0], [1.0, 0.5]])

    def init(self, key):
        return jax.random.randint(key, (), 0, 3)

    def step(self, key, state, action):
        # The carry starts invariant and becomes varying, which `check_vma` refuses.
        scale = jax.lax.fori_loop(0, 2, lambda _, x: x + jnp.sin(jnp.float32(state)), 0.0)
        return jmcts.Step(state + 1 + action, scale * self.rewards[action], 0.9)

    def legal_actions(self, state):
        return jnp.ones(2, bool)

    def player(self, state):
        return state % 2

    def is_terminal(self, state):
        return state > 6


def create_search(num_simulations=6):
    return jmcts.MCTS(CountingGame(), num_simulations=num_simulations)


def create_roots():
    return jax.random.split(KEY, BATCH_SIZE), jnp.arange(BATCH_SIZE) % 3


@functools.cache
def get_unsharded_result():
    return jax.device_get(create_search().search_batch(*create_roots()))


def assert_equals_unsharded(result):
    expected = get_unsharded_result()
    assert_allclose(result.q, expected.q, atol=1e-5)
    # So either search continues the other's trees.
    assert_array_equal(result.tree.env_fingerprint, expected.tree.env_fingerprint)


def create_mesh(kind):
    return {
        "auto": Mesh(jax.devices(), "batch"),
        "auto_2d": Mesh(np.reshape(jax.devices(), (2, 2)), ("batch", "model")),
        "explicit": jax.make_mesh((4,), ("batch",)),
        "explicit_2d": jax.make_mesh((2, 2), ("batch", "model")),
    }[kind]


def shard_roots(mesh):
    return jax.device_put(create_roots(), NamedSharding(mesh, BATCH_SPEC))


def assert_searches_shards(function, mesh, forbidden=COLLECTIVES):
    """`function(keys, states)` must keep each array in shards. Returns its result."""
    roots = shard_roots(mesh)
    compiled = jax.jit(function).lower(*roots).compile()
    result = compiled(*roots)
    assert not re.search(forbidden, compiled.as_text())
    for leaf in jax.tree.leaves(result):
        assert leaf.sharding.shard_shape(leaf.shape)[0] == BATCH_SIZE // mesh.shape["batch"]
    return result


def play_two_moves(keys, states):
    """Carries a tree through a `scan`, so that its type must not change."""
    search = jmcts.Ensemble(create_search(), 2)

    def play_move(tree, _):
        result = search.search_batch(keys, states, tree=tree, num_simulations=states)
        return jmcts.advance(result.tree, result.action, states + 1), None

    return jax.lax.scan(play_move, jax.vmap(search.empty_tree)(states), length=2)[0].size


def play_episodes(keys, states):
    search = create_search()
    return jmcts.run_episodes(KEY, search.env, search, states=states, max_steps=2).returns


def run_gumbel_policy(keys, states):
    embedding = jnp.float32(states)
    logits = jnp.zeros((len(states), 2))

    def recurrent_fn(params, key, action, embedding):
        reward = jnp.sin(embedding + action)
        output = mctx_compat.RecurrentFnOutput(
            reward=reward, discount=jnp.ones(len(states)), prior_logits=logits, value=reward
        )
        return output, reward

    root = mctx_compat.RootFnOutput(prior_logits=logits, value=embedding, embedding=embedding)
    return mctx_compat.gumbel_muzero_policy(None, KEY, root, recurrent_fn, 4)


def get_policy_visits(keys, states):
    output = run_gumbel_policy(keys, states)
    return output.action_weights, output.search_tree.children_visits


def check_manual_axes():
    mesh = create_mesh("explicit")
    map_shards = functools.partial(
        jax.shard_map, mesh=mesh, in_specs=BATCH_SPEC, out_specs=BATCH_SPEC
    )
    result = assert_searches_shards(map_shards(create_search().search_batch), mesh)
    assert_equals_unsharded(result)
    for function in play_two_moves, play_episodes, run_gumbel_policy:
        jax.eval_shape(map_shards(function), *shard_roots(mesh))
    # The results are not mistaken for replicated ones.
    with pytest.raises(ValueError, match="replicat"):
        jax.eval_shape(
            map_shards(create_search().search_batch, out_specs=PartitionSpec()), *shard_roots(mesh)
        )


def check_explicit_axes():
    mesh = create_mesh("explicit_2d")
    with jax.set_mesh(mesh):
        search = create_search()
        result = assert_searches_shards(jax.vmap(search.search), mesh)
        for function in search.search_batch, play_two_moves, play_episodes, run_gumbel_policy:
            for leaf in jax.tree.leaves(jax.jit(function).eval_shape(*shard_roots(mesh))):
                assert leaf.sharding.spec[0] == "batch"
        search_on_mesh = functools.partial(search.search_batch, mesh=mesh)
        sharding = jax.jit(search_on_mesh).eval_shape(*create_roots()).q.sharding
        assert sharding.spec[0] == ("batch", "model")
        jax.eval_shape(jmcts.Ensemble(search, 3, mesh=mesh).search_batch, *shard_roots(mesh))
    assert_equals_unsharded(result)


def check_automatic_axes():
    mesh = create_mesh("auto")
    search = create_search()
    result = assert_searches_shards(search.search_batch, mesh)
    assert_equals_unsharded(result)
    assert_searches_shards(get_policy_visits, mesh, forbidden="all-gather|all-to-all")

    roots = shard_roots(mesh)
    search.search_batch(*roots)
    with jax.transfer_guard("disallow"), record_compilations() as compilations:
        search.search_batch(*roots)
    assert not compilations


def check_code_versions():
    def create_network_search():
        network = jmcts.Network(apply_network, np.ones((18, 10), np.float32))
        return jmcts.MCTS(envs.TicTacToe(), evaluator=network, num_simulations=2)

    search = create_network_search()
    with jax.set_mesh(create_mesh("explicit")):
        jax.eval_shape(search.search, KEY, search.env.init(KEY))
        assert create_network_search().code_version is search.code_version


def apply_network(weights, observation):
    outputs = jnp.float32(observation).ravel() @ weights
    return outputs[:9], outputs[9]


def check_memory_of_shards():
    """All CPU devices share the host's memory, so a sharded batch needs what a whole one does."""
    memory._iterate_host_limits = lambda: [1]

    def get_required_gigabytes(roots):
        with pytest.raises(MemoryError) as error:
            jax.jit(create_search(2**22).search_batch).lower(*roots)
        return float(re.search(r"about ([\d.]+) GB", str(error.value))[1])

    expected = get_required_gigabytes(create_roots())
    for kind in "auto", "explicit":
        with jax.set_mesh(create_mesh(kind)):
            roots = shard_roots(create_mesh(kind))
            assert get_required_gigabytes(roots) == pytest.approx(expected, rel=0.3)


def check_meshes():
    get_unsharded_result()
    check_manual_axes()
    check_explicit_axes()
    check_automatic_axes()
    check_code_versions()
    check_memory_of_shards()


def check_meshes_in_lockstep():
    mesh = create_mesh("auto_2d")  # which the compiler partitions in lockstep on any backend
    result = assert_searches_shards(create_search().search_batch, mesh, "all-gather|all-to-all")
    assert_equals_unsharded(result)
    with backend.override("lockstep"):
        check_meshes()


def test_a_sharded_batch_stays_sharded_on_each_kind_of_axis():
    run_in_subprocess(
        check_meshes, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", JMCTS_BACKEND="cpu"
    )


@pytest.mark.slow
def test_a_sharded_batch_stays_sharded_in_lockstep():
    run_in_subprocess(check_meshes_in_lockstep, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")


def test_repeated_calls_make_no_implicit_transfer():
    search = create_search()
    keys, states = create_roots()
    budgets = jnp.full(BATCH_SIZE, 3, jnp.int32)
    tree = jax.vmap(search.empty_tree)(states)

    def count_visits():
        result = search.search_batch(keys, states, tree=tree, num_simulations=budgets)
        subtree = jmcts.advance(result.tree, result.action, states)
        timed = search.search_batch(
            keys, states, tree=subtree, num_simulations=budgets, seconds=600
        )
        return jax.device_get(timed.visits).sum(-1).tolist()

    expected = count_visits()
    with jax.transfer_guard("disallow"), record_compilations() as compilations:
        assert count_visits() == expected == [3] * BATCH_SIZE
        with pytest.raises(jax.errors.JaxRuntimeError, match="host-to-device"):
            search.search_batch(
                keys, np.zeros(BATCH_SIZE, np.int32), tree=tree, num_simulations=budgets
            )
    assert not compilations
    with jax.transfer_guard("disallow_explicit"):
        search.search_batch(keys, states, tree=tree, num_simulations=budgets)
