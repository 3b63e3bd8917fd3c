"""A MuZero-style model through `MCTS`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from jmcts import MCTS
from tests import muzero_model
from tests.games import KEY

pytestmark = pytest.mark.compile_bound

OBSERVATION = np.linspace(-1, 1, 6, dtype=np.float32)
LEGAL = np.array([True, False, True, True])


def make_model(**options):
    return jmcts.LearnedModel(
        muzero_model.represent,
        muzero_model.apply_dynamics,
        muzero_model.predict,
        muzero_model.PARAMS,
        observation=OBSERVATION,
        num_actions=muzero_model.NUM_ACTIONS,
        **options,
    )


@jax.jit
def summarize_mctx_search(discount):
    mctx = pytest.importorskip("mctx")

    def recurrent_fn(params, key, action, embedding):
        embedding, reward = muzero_model.apply_dynamics_batch(params, embedding, action)
        logits, value = muzero_model.predict_batch(params, embedding)
        output = mctx.RecurrentFnOutput(
            reward=reward, discount=jnp.full(1, discount), prior_logits=logits, value=value
        )
        return output, embedding

    root = muzero_model.make_root(mctx, OBSERVATION[None])
    output = mctx.muzero_policy(
        muzero_model.PARAMS, KEY, root, recurrent_fn, 40, ~LEGAL[None], dirichlet_fraction=0.0
    )
    return output.search_tree.summary()


@pytest.mark.parametrize(("num_players", "mctx_discount"), [(1, 0.9), (2, -0.9)])
def test_builds_the_same_root_statistics_as_mctx(num_players, mctx_discount):
    expected = jax.device_get(summarize_mctx_search(mctx_discount))
    model = make_model(num_players=num_players, discount=0.9)
    mcts = MCTS(model, evaluator=model, rule=jmcts.PUCT(), num_simulations=40)
    result = mcts.search(KEY, model.root(OBSERVATION, legal=LEGAL, player=num_players - 1))
    assert_array_equal(result.visits, expected.visit_counts[0])
    assert_allclose(result.q, expected.qvalues[0], atol=1e-5)


def test_a_parallel_ensemble_continues_its_trees_under_a_new_observation():
    model = make_model(num_players=2)
    mcts = MCTS(model, evaluator=model, num_simulations=60, parallel=jmcts.WUUCT(4))
    ensemble = jmcts.Ensemble(mcts, 2)
    root = model.root(OBSERVATION)
    first = jax.device_get(ensemble.search(KEY, root, tree=ensemble.empty_tree(root)))
    nodes = first.tree.nodes
    child_visits = nodes.visits[np.arange(2), nodes.child[:, 0, first.action]]
    assert child_visits[:, ~LEGAL].all()

    advance = jax.jit(model.advance)
    next_root = model.root(-OBSERVATION, player=1, legal=LEGAL)
    tree = jax.device_get(advance(first.tree, first.action, next_root))
    assert_array_equal(tree.nodes.visits[:, 0], child_visits * LEGAL)
    visits = np.array(ensemble.search(KEY, next_root, tree=tree).visits)
    assert visits[LEGAL].sum() == visits.sum() == (child_visits * LEGAL).sum() + 120
    assert_array_equal(advance(first.tree, np.int32(-1), next_root).size, 0)
