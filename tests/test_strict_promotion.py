"""Every component traces under JAX's strict rank and dtype promotion. Nothing is compiled."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcts
from jmcts import envs, mctx_compat
from jmcts.planning.agents import RandomAgent
from jmcts.strategies.merge import MERGES
from tests.games import KEY

pytestmark = pytest.mark.jax_versions


@contextlib.contextmanager
def use_strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def make_network(env, head="policy", dtype=jnp.float32):
    def apply(weight, observation):
        total = weight * sum(jnp.float32(leaf).sum() for leaf in jax.tree.leaves(observation))
        fill = functools.partial(jnp.full, fill_value=total, dtype=dtype)
        return {
            "policy": (fill(env.num_actions), fill(env.num_players)),
            "zero_sum": (fill(env.num_actions), fill(())),
            "q": fill((env.num_actions, env.num_players)),
            "value": fill(env.num_players),
        }[head]

    return (jmcts.ValueNetwork if head == "value" else jmcts.Network)(apply, 0.5)


def search_twice(env, *, merge=None, **options):
    """Searches a batch, advances its trees and continues them."""
    search = jmcts.MCTS(env, **{"num_simulations": 8, **options})
    if merge is not None:
        search = jmcts.Ensemble(search, 3, merge=merge)
    return jmcts.run_episodes(KEY, env, jmcts.Reusing(search), num_episodes=2, max_steps=2)


def search_once(env, *, merge=None, **options):
    search = jmcts.MCTS(env, **{"num_simulations": 8, **options})
    if merge is not None:
        result = jmcts.Ensemble(search, 3, merge=merge).search(KEY, env.init(KEY))
        return result, result.disagreement
    result = search.search(KEY, env.init(KEY))
    return result, result.tree.edges(0)


def search_learned_model():
    model = jmcts.LearnedModel(
        represent=lambda weight, observation: observation,
        dynamics=lambda weight, x, action: (x + jnp.float32(action), x[0]),
        predict=lambda weight, x: (x[:3], x[3]),
        params=None,
        observation=np.ones(4, np.float32),
        num_actions=3,
        num_players=2,
    )
    root = model.root(jnp.ones(4), legal=jnp.ones(3, bool), player=1)
    result = jmcts.MCTS(model, evaluator=model, num_simulations=8).search(KEY, root)
    return model.advance(result.tree, result.action, root)


def run_mctx_policy(policy, **options):
    logits = jnp.zeros((2, 40), jnp.bfloat16)
    value = jnp.zeros(2, jnp.bfloat16)
    fields = {"reward": value, "discount": value, "value": value}
    outputs = [mctx_compat.RecurrentFnOutput(prior_logits=logits, **fields)]
    if policy is mctx_compat.stochastic_muzero_policy:
        outputs = [
            mctx_compat.DecisionRecurrentFnOutput(chance_logits=logits, afterstate_value=value),
            mctx_compat.ChanceRecurrentFnOutput(action_logits=logits, **fields),
        ]
    functions = [lambda _, key, action, x, output=output: (output, x) for output in outputs]
    root = mctx_compat.RootFnOutput(prior_logits=logits, value=value, embedding=value)
    output = policy(None, KEY, root, *functions, 8, logits > 0, **options)
    return output, output.search_tree.summary()


class MixedDtypeEnv:
    """A random env whose state has one leaf of each kind of dtype."""

    num_actions = 2
    num_players = 1

    def init(self, key):
        dtypes = [bool, jnp.int8, jnp.uint16, jnp.bfloat16, jnp.float16, jnp.float32]
        return [jax.random.bernoulli(key, shape=(2,)).astype(dtype) for dtype in dtypes]

    def step(self, key, state, action):
        return jmcts.Step(self.init(key), jnp.ones(1, jnp.bfloat16), 0.5)

    def legal_actions(self, state):
        return jnp.ones(2, bool)

    def player(self, state):
        return 0

    def is_terminal(self, state):
        return state[0][0]


def use_env(env):
    state = env.init(KEY)
    symmetric = env.symmetric(KEY, env.observe(state)) if hasattr(env, "symmetric") else None
    episodes = jmcts.run_episodes(KEY, env, RandomAgent(), num_episodes=2, max_steps=2)
    return env.observe(state), symmetric, episodes


GAME = envs.TicTacToe()
PIG = envs.Pig(3)
WIDE_BANDIT = envs.Bandit(np.arange(40.0))
PER_ROW = np.ones((2, 1), np.float32)
# Between them, these reach most branches.
COMMON_CASES = {
    "solver": lambda: search_twice(GAME, merge="vote", max_depth=3, parallel=jmcts.BUUCT(2)),
    "chance": lambda: search_twice(
        PIG, rule=jmcts.Gumbel(), evaluator=make_network(PIG, "q"), parallel=jmcts.VirtualLoss(2)
    ),
    "mctx": lambda: run_mctx_policy(
        mctx_compat.stochastic_muzero_policy, temperature=PER_ROW, dirichlet_fraction=PER_ROW
    ),
}
RULES = [jmcts.UCT(), jmcts.UCT(visit_floor=False), jmcts.PUCT(), jmcts.Gumbel()]
SCHEMES = [
    jmcts.TreeParallel(2, window=True),
    jmcts.LeafParallel(2),
    jmcts.VirtualLoss(2, hard=True),
    jmcts.VirtualLoss(2, loss=1.0),
    jmcts.WUUCT(2),
    jmcts.BUUCT(2),
]
OTHER_CASES = {
    **{
        f"{type(env).__name__}-rule{index}": functools.partial(search_once, env, rule=rule)
        for env in (GAME, WIDE_BANDIT)
        for index, rule in enumerate(RULES)
    },
    **{
        f"{type(env).__name__}-scheme{index}": functools.partial(search_once, env, parallel=scheme)
        for env in (GAME, WIDE_BANDIT)
        for index, scheme in enumerate(SCHEMES)
    },
    **{
        merge: functools.partial(search_once, GAME, merge=merge, evaluator=make_network(GAME))
        for merge in MERGES
    },
    **{
        f"{head}-head": functools.partial(
            search_once, GAME, evaluator=make_network(GAME, head, jnp.bfloat16)
        )
        for head in ("zero_sum", "q", "value")
    },
    **{
        f"{head}-rollout": functools.partial(
            search_once,
            PIG,
            evaluator=jmcts.Rollout(policy=make_network(PIG, head), bootstrap=make_network(PIG)),
        )
        for head in ("policy", "q")
    },
    **{
        type(env).__name__: functools.partial(search_twice, env)
        for env in (envs.Bandit(), envs.CartPole(), envs.ConnectFour(), envs.GridWorld(), PIG)
    },
    "mixed_dtypes": lambda: search_twice(MixedDtypeEnv()),
    "long": lambda: search_twice(GAME, num_simulations=2**17, rule=jmcts.PUCT()),
    "learned_model": search_learned_model,
    "muzero": lambda: run_mctx_policy(
        mctx_compat.muzero_policy,
        qtransform=functools.partial(mctx_compat.qtransform_by_min_max, min_value=0, max_value=1),
        max_depth=jnp.int32(2),
    ),
    "gumbel_muzero": lambda: run_mctx_policy(
        mctx_compat.gumbel_muzero_policy,
        gumbel_scale=PER_ROW,
        loop_fn=functools.partial(jax.lax.fori_loop),
    ),
}


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, id=name) for name, case in COMMON_CASES.items()),
        *(
            pytest.param(case, id=name, marks=pytest.mark.slow)
            for name, case in OTHER_CASES.items()
        ),
    ],
)
def test_searches_promote_nothing_implicitly(case, backend_name):
    with use_strict_promotion():
        # Lowering traces the search for its batch axes.
        assert "while" in jax.jit(lambda: case()).lower().as_text()


@pytest.mark.parametrize(
    "env",
    [envs.Bandit(), envs.CartPole(), envs.ConnectFour(), envs.GridWorld(), GAME, PIG],
    ids=lambda env: type(env).__name__,
)
def test_envs_promote_nothing_implicitly(env):
    expected = jax.eval_shape(lambda: use_env(env))
    with use_strict_promotion():
        assert jax.eval_shape(lambda: use_env(env)) == expected


@pytest.mark.parametrize(
    ("library", "create_env"),
    [
        ("pgx", lambda: envs.from_pgx("hex")),
        pytest.param("gymnax", lambda: envs.from_gymnax("CartPole-v1"), marks=pytest.mark.slow),
    ],
)
def test_adapters_work_although_their_libraries_promote(library, create_env):
    pytest.importorskip(library)
    with use_strict_promotion():
        env = create_env()
        episodes = jax.eval_shape(lambda: use_env(env))[-1]
    assert episodes.returns.dtype == np.float32
