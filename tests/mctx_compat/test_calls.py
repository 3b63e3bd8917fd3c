"""Unusual calls that mctx accepts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jmcts import mctx_compat
from tests.games import KEY

mctx = pytest.importorskip("mctx")
pytestmark = [pytest.mark.compile_bound, pytest.mark.jax_versions]

NUM_ACTIONS = 3
EMBEDDING = np.float32([0.1, 0.4, 0.6, 0.9])
POLICIES = ["muzero_policy", "gumbel_muzero_policy", "stochastic_muzero_policy"]


def apply_dynamics(key, action, embedding):
    """Returns the reward and the next embedding."""
    next_embedding = jnp.sin(3 * embedding + action)
    return next_embedding, next_embedding


def run_policy(module, policy, embedding=EMBEDDING, dynamics=apply_dynamics, key=KEY, **options):
    batch_size = len(jax.tree.leaves(embedding)[0])
    logits = jnp.tile(0.3 * jnp.arange(NUM_ACTIONS), (batch_size, 1))
    fields = {"value": jnp.zeros(batch_size), "discount": jnp.full(batch_size, 0.9)}

    def wrap_dynamics(make_output):
        def recurrent_fn(params, key, action, embedding):
            reward, next_embedding = dynamics(key, action, embedding)
            return make_output(reward), next_embedding

        return recurrent_fn

    if policy == "stochastic_muzero_policy":
        make_outputs = [
            lambda x: module.DecisionRecurrentFnOutput(chance_logits=logits, afterstate_value=x),
            lambda x: module.ChanceRecurrentFnOutput(action_logits=logits, reward=x, **fields),
        ]
    else:
        make_outputs = [lambda x: module.RecurrentFnOutput(prior_logits=logits, reward=x, **fields)]
    root = module.RootFnOutput(prior_logits=logits, value=fields["value"], embedding=embedding)
    return getattr(module, policy)(None, key, root, *map(wrap_dynamics, make_outputs), 8, **options)


def test_collectives_and_traced_loop_bounds_give_mctxs_trees():
    def average_over_replicas(key, action, embedding):
        reward, next_embedding = apply_dynamics(key, action, embedding)
        return reward - jax.lax.pmean(reward, "replica") / 2, next_embedding.astype(jnp.bfloat16)

    def search(module, simulation_count, embedding):
        def loop_fn(lower, upper, body, carry):
            return jax.lax.fori_loop(lower, simulation_count, body, carry)

        options = {"gumbel_scale": 0.0, "loop_fn": loop_fn}
        policy = "gumbel_muzero_policy"
        return run_policy(module, policy, embedding, average_over_replicas, **options).search_tree

    tree, expected = (
        jax.jit(jax.vmap(functools.partial(search, module), (None, 0), axis_name="replica"))(
            6, np.stack([EMBEDDING, -2 * EMBEDDING])
        )
        for module in (mctx_compat, mctx)
    )
    assert_array_equal(tree.children_visits, expected.children_visits)
    assert_allclose(tree.node_values, expected.node_values, atol=1e-4)
    assert_allclose(tree.embeddings, expected.embeddings, atol=1e-2, strict=True)


def test_options_apply_to_their_own_rows_and_actions():
    @jax.jit
    def flip_q_below_root(tree, node_index):
        return jnp.where(node_index == tree.ROOT_INDEX, 1, -1) * tree.qvalues(node_index)

    # Four groups of 256 equal roots: plain, with noise, and with two temperatures.
    fraction = np.repeat(np.float32([0, 1, 0, 0]), 256)[:, None]
    temperature = np.repeat(np.float32([0, 0, 1, 0.5]), 256)[:, None]

    @functools.partial(jax.jit, static_argnums=0)
    def search(module, max_depth):
        return run_policy(
            module,
            "muzero_policy",
            np.full(1024, 0.1, np.float32),
            max_depth=max_depth,
            qtransform=flip_q_below_root,
            dirichlet_fraction=fraction,
            dirichlet_alpha=np.float32([1, 1, 8]),
            pb_c_init=np.float32([4, 2, 3]),
            temperature=temperature,
        )

    output, expected = (jax.device_get(search(module, 2)) for module in (mctx_compat, mctx))
    tree = output.search_tree
    assert_array_equal(output.action_weights[0], expected.action_weights[0])
    for action in range(NUM_ACTIONS):
        visits, expected_visits = (
            x.children_visits[0, x.children_index[0, 0, action]]
            for x in (tree, expected.search_tree)
        )
        assert_array_equal(visits, expected_visits)
    assert not tree.node_visits[0, tree.parents[0, tree.parents[0]] > 0].any()  # none at depth 3

    priors = np.exp(tree.children_prior_logits[:, 0])
    assert_allclose(priors[:256], np.exp(expected.search_tree.children_prior_logits[:256, 0]), 1e-5)
    assert_allclose(priors[256:512].mean(0), [0.1, 0.1, 0.8], atol=0.03)
    weights = output.action_weights[0]
    frequencies = np.eye(NUM_ACTIONS)[output.action].reshape(4, 256, -1).mean(1)
    assert frequencies[0, weights == weights.max()].sum() == 1
    assert_allclose(frequencies[2], weights, atol=0.09)
    assert_allclose(frequencies[3], weights**2 / (weights**2).sum(), atol=0.09)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4, 1), (4, NUM_ACTIONS), (NUM_ACTIONS,)])
def test_gumbel_scale_multiplies_the_noise(shape):
    def get_noise(scale):
        output = run_policy(mctx_compat, "gumbel_muzero_policy", gumbel_scale=scale)
        return output.search_tree.extra_data.root_gumbel

    scale = np.arange(np.prod(shape)).reshape(shape)
    assert_allclose(get_noise(scale), scale * get_noise(1.0), rtol=1e-5)


@pytest.mark.parametrize(
    ("policy", "create_key"),
    list(
        zip(
            POLICIES,
            [jax.random.key, functools.partial(jax.random.key, impl="rbg"), jax.random.PRNGKey],
            strict=True,
        )
    ),
)
def test_the_model_gets_keys_of_the_callers_type(policy, create_key):
    def store_keys(key, action, embedding):
        return jnp.sin(1.0 + action), {"keys": jax.random.split(key, 4), "rows": action}

    def search():
        embedding = {"keys": jax.random.split(create_key(1), 4), "rows": jnp.zeros((4, 2))}
        return run_policy(mctx_compat, policy, embedding, store_keys, create_key(0))

    embeddings = jax.eval_shape(search).search_tree.embeddings
    embeddings = getattr(embeddings, "state_embedding", embeddings)
    assert embeddings["keys"].dtype == create_key(0).dtype
    assert embeddings["rows"] == jax.ShapeDtypeStruct((4, 9, 2), np.float32)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"temperature": np.ones(4)}, ValueError, r"temperature .*\(4,\).*\(4, 3\)"),
        ({"pb_c_init": np.ones((4, 1))}, ValueError, r"pb_c_init .*\(4, 1\).*\(3,\)"),
        (
            {"dynamics": lambda key, action, x: (x, x[:2])},
            ValueError,
            r"embedding .*\(2,\).*\(4,\)",
        ),
        (
            {"dynamics": lambda key, action, x: (x, jax.random.split(key, 4))},
            TypeError,
            "embedding has dtype key",
        ),
        (
            {"loop_fn": lambda lower, upper, body, carry: carry[1].node_visits},
            NotImplementedError,
            r"loop_fn .*tree\.node_visits",
        ),
    ],
)
def test_invalid_arguments_are_rejected_by_name(options, error_type, message):
    with pytest.raises(error_type, match=message):
        jax.eval_shape(lambda: run_policy(mctx_compat, "muzero_policy", **options))
