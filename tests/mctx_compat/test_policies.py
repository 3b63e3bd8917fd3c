"""`mctx_compat` against mctx."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jmcts import mctx_compat
from tests import muzero_model
from tests.compilation import record_compilations
from tests.games import KEY

mctx = pytest.importorskip("mctx")
pytestmark = pytest.mark.compile_bound

BATCH_SIZE = 48
# The two action counts take different paths through the row reductions.
NUM_ACTIONS = {"muzero_policy": 6, "gumbel_muzero_policy": 40}
NOISELESS_OPTIONS = {
    "muzero_policy": {"dirichlet_fraction": 0.0, "temperature": 0},
    "gumbel_muzero_policy": {"gumbel_scale": 0},
}
for_each_policy = pytest.mark.parametrize("policy", NOISELESS_OPTIONS)


def run_policy(module, policy, *, num_actions=None, num_simulations=40, scale=1.0, **options):
    """Searches a random recurrent model, which closes over an array with a batch axis."""
    num_actions = num_actions or NUM_ACTIONS[policy]
    rng = np.random.default_rng(0)
    params = np.float32(rng.normal(size=(num_actions, 8, num_actions + 10)) / 2)
    bias = jnp.asarray(scale * np.float32(rng.normal(size=(BATCH_SIZE, 1))))

    def recurrent_fn(params, key, action, embedding):
        weights = jnp.asarray(params)[action]
        heads = jnp.sin(jnp.einsum("bi,bij->bj", embedding["hidden"], weights) + bias)
        output = module.RecurrentFnOutput(
            reward=heads[:, 8],
            discount=jnp.full(BATCH_SIZE, -0.9),
            prior_logits=2 * heads[:, 10:],
            value=heads[:, 9],
        )
        return output, {"hidden": heads[:, :8]}

    heads = np.float32(rng.normal(size=(BATCH_SIZE, num_actions + 9)))
    root = module.RootFnOutput(
        prior_logits=heads[:, 9:], value=heads[:, 8], embedding={"hidden": heads[:, :8]}
    )
    invalid = (rng.random((BATCH_SIZE, num_actions)) < 0.3) & (np.arange(num_actions) > 0)
    options = {"invalid_actions": np.float32(invalid), **NOISELESS_OPTIONS[policy], **options}
    return getattr(module, policy)(params, KEY, root, recurrent_fn, num_simulations, **options)


def run_mctx_policy(policy, **options):
    run = jax.jit(lambda scale: run_policy(mctx, policy, scale=scale, **options))
    return jax.device_get(run(1.0))


@functools.cache
def get_expected_output(policy):
    return run_mctx_policy(policy)


def find_equal_trees(output, expected):
    """Returns the mask [B] of trees with equal parents and visits. Float ties may change a few."""
    tree = jax.device_get(output.search_tree)
    has_equal_visits = (tree.children_visits == expected.search_tree.children_visits).all((1, 2))
    return has_equal_visits & (tree.parents == expected.search_tree.parents).all(1)


@jax.jit
def describe_tree(tree):
    q = tree.qvalues(jnp.arange(BATCH_SIZE) % 5)
    return {**tree, "summary": dict(tree.summary()), "q": q, "extra_data": None}


@for_each_policy
def test_returns_mctxs_output(policy, backend_name):
    output = jax.device_get(run_policy(mctx_compat, policy))
    expected = get_expected_output(policy)
    is_equal = find_equal_trees(output, expected)
    assert is_equal.mean() > 0.9

    def assert_close(array, expected_array):
        array = np.array(array)[is_equal]
        assert_allclose(array, np.array(expected_array)[is_equal], atol=1e-3, strict=True)

    assert_close(output.action_weights, expected.action_weights)
    assert (output.action_weights[np.arange(BATCH_SIZE), output.action] > 0).all()
    if policy == "gumbel_muzero_policy":
        assert_array_equal(output.action[is_equal], expected.action[is_equal])
    jax.tree.map(
        assert_close, describe_tree(output.search_tree), describe_tree(expected.search_tree)
    )


def apply_custom_qtransform(tree, node_index):
    is_visited = tree.children_visits[node_index] > 0
    default = tree.node_values[node_index] - tree.raw_values[node_index]
    # mctx's own transform reads the remaining attributes that a transform may use.
    completed_q = mctx.qtransform_completed_by_mix_value(tree, node_index)
    return jnp.where(is_visited, tree.qvalues(node_index), default) + completed_q / 10


def test_muzero_policy_honours_its_options():
    options = {
        "num_actions": 40,
        "pb_c_init": 2,
        "pb_c_base": 50,
        "qtransform": apply_custom_qtransform,
    }
    output = run_policy(mctx_compat, "muzero_policy", **options)
    assert find_equal_trees(output, run_mctx_policy("muzero_policy", **options)).mean() > 0.9


def test_gumbel_muzero_policy_honours_its_options():
    def make_options(module):
        qtransform = functools.partial(
            module.qtransform_completed_by_mix_value, rescale_values=False, use_mixed_value=False
        )
        return {
            "num_actions": 6,
            "max_num_considered_actions": 3,
            "max_depth": 3,
            "qtransform": qtransform,
        }

    output = run_policy(mctx_compat, "gumbel_muzero_policy", **make_options(mctx_compat))
    expected = run_mctx_policy("gumbel_muzero_policy", **make_options(mctx))
    visits = jax.device_get(output.search_tree.children_visits)
    # At the depth limit mctx leaves node indices unused, so only the roots are comparable.
    assert (visits[:, 0] == expected.search_tree.children_visits[:, 0]).all(1).mean() > 0.9


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qtransform_by_min_max", {"min_value": -2, "max_value": 2}),
        ("qtransform_by_parent_and_siblings", {}),
        ("qtransform_completed_by_mix_value", {"value_scale": 0.3, "maxvisit_init": 20}),
    ],
)
def test_qtransforms_equal_mctxs(name, options):
    trees = get_expected_output("muzero_policy").search_tree

    def transform_nodes(module):
        qtransform = functools.partial(getattr(module, name), **options)
        return jax.jit(jax.vmap(qtransform))(trees, np.arange(BATCH_SIZE) % 5)

    assert_allclose(transform_nodes(mctx_compat), transform_nodes(mctx), atol=1e-4)


def test_stochastic_muzero_policy_returns_mctxs_output():
    def decision_fn(params, key, action, embedding):
        hidden, value = muzero_model.apply_dynamics_batch(params, embedding, action)
        output = mctx.DecisionRecurrentFnOutput(chance_logits=hidden[:, :3], afterstate_value=value)
        return output, {"hidden": hidden}

    def chance_fn(params, key, outcome, afterstate):
        embedding, reward = muzero_model.apply_dynamics_batch(params, afterstate["hidden"], outcome)
        logits, value = muzero_model.predict_batch(params, embedding)
        output = mctx.ChanceRecurrentFnOutput(
            action_logits=logits, value=value, reward=reward, discount=jnp.full(5, 0.9)
        )
        return output, embedding

    @functools.partial(jax.jit, static_argnums=0)
    def search(policy, observations):
        root = muzero_model.make_root(mctx, observations)
        invalid = jnp.eye(5, muzero_model.NUM_ACTIONS)
        params = muzero_model.PARAMS
        return policy(
            params, KEY, root, decision_fn, chance_fn, 50, invalid, dirichlet_fraction=0.0
        )

    observations = np.random.default_rng(1).normal(size=(5, 6))
    output = search(mctx_compat.stochastic_muzero_policy, observations)
    expected = search(mctx.stochastic_muzero_policy, observations)
    assert_allclose(output.action_weights, expected.action_weights, atol=1e-6)
    for name in "parents", "node_visits", "node_values", "children_visits", "children_rewards":
        assert_allclose(output.search_tree[name], expected.search_tree[name], atol=1e-4)


@pytest.mark.parametrize("name", [name for name in mctx_compat.__all__ if name.islower()])
def test_has_mctxs_signatures(name):
    def describe_parameter(parameter):
        default = getattr(parameter.default, "__name__", parameter.default)
        return parameter.name, parameter.kind, default

    def describe_signature(module):
        parameters = inspect.signature(getattr(module, name)).parameters
        return [describe_parameter(parameter) for parameter in parameters.values()]

    assert describe_signature(mctx_compat) == describe_signature(mctx)


@pytest.mark.parametrize(
    "policy",
    ["muzero_policy", "gumbel_muzero_policy"],
)
def test_new_closures_and_floats_take_effect_and_compile_nothing(policy):
    first = run_policy(mctx_compat, policy)
    options = dict.fromkeys(NOISELESS_OPTIONS[policy], 0.5)
    with record_compilations() as compilations:
        second = run_policy(mctx_compat, policy, scale=2.0)
        third = run_policy(mctx_compat, policy, **options)
    assert not compilations
    assert not np.array_equal(first.search_tree.raw_values, second.search_tree.raw_values)
    assert not np.array_equal(first.action, third.action)


def test_works_under_jit_and_vmap_with_a_custom_loop():
    loop_bounds = set()

    def loop_fn(lower, upper, body, carry):
        loop_bounds.add((lower, upper))
        return jax.lax.fori_loop(lower, upper, body, carry)

    def compute_weights(scale):
        return run_policy(mctx_compat, "muzero_policy", scale=scale, loop_fn=loop_fn).action_weights

    weights = np.array(jax.jit(jax.vmap(compute_weights))(np.float32([1, 2])))
    expected = run_policy(mctx_compat, "muzero_policy", scale=2.0).action_weights
    assert np.isclose(weights[1], np.array(expected), atol=1e-3).all(1).mean() > 0.9
    assert loop_bounds == {(0, 40)}


@for_each_policy
def test_a_root_with_no_valid_action_returns_action_minus_1(policy):
    invalid = np.zeros((BATCH_SIZE, NUM_ACTIONS[policy]), np.float32)
    invalid[0] = 1
    output = jax.device_get(run_policy(mctx_compat, policy, invalid_actions=invalid))
    assert (output.action[0], output.action_weights[0].sum()) == (-1, 0)
    assert (output.action[1:] >= 0).all()


@for_each_policy
def test_a_model_that_returns_nan_returns_action_minus_1(policy):
    output = jax.device_get(run_policy(mctx_compat, policy, scale=np.nan))
    assert (output.action == -1).all()
    assert np.isnan(output.action_weights).all()


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"num_simulations": 0}, ValueError, "num_simulations .*1.*got 0"),
        ({"max_depth": 0}, ValueError, "max_depth .*1.*got 0"),
        ({"dirichlet_alpha": 0}, ValueError, "dirichlet_alpha .*got 0"),
        ({"temperature": -1}, ValueError, "temperature .*got -1"),
        ({"invalid_actions": np.zeros(6)}, ValueError, r"invalid_actions .*\(6,\).*\(48, 6\)"),
        (
            {"qtransform": lambda tree, node_index: tree.parents[node_index]},
            NotImplementedError,
            r"qtransform .*tree\.parents",
        ),
        (
            {"qtransform": lambda tree, node_index: tree.qvalues(0)},
            NotImplementedError,
            r"qtransform .*tree\.qvalues.*node_index",
        ),
    ],
)
def test_invalid_arguments_are_rejected_by_name(options, error_type, message):
    with pytest.raises(error_type, match=message):
        run_policy(mctx_compat, "muzero_policy", **options)
