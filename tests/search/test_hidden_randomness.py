"""Envs whose randomness does not come from the key of `step`. Tracing alone finds it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jmcts
from jmcts import MCTS
from tests.games import KEY, make_corridor

pytestmark = pytest.mark.jax_versions

SCALAR = jax.ShapeDtypeStruct((), np.float32)


def make_env(create_seed, compute_reward, advance_seed=lambda seed: seed, **attributes):
    """Returns an env with `max_return`, whose reward is `compute_reward(key, state["seed"])`."""

    def init(self, key):
        return {"position": jnp.int32(0), "seed": create_seed(key)}

    def step(self, key, state, action):
        next_state = {"position": state["position"] + 1, "seed": advance_seed(state["seed"])}
        return jmcts.Step(next_state, jnp.reshape(compute_reward(key, state["seed"]), 1), 1)

    return make_corridor(init=init, step=step, max_return=3.0, **attributes)


def has_proof(env, **options):
    mcts = MCTS(env, evaluator=jmcts.Rollout(max_steps=0), num_simulations=2, **options)
    return jax.eval_shape(lambda: mcts.search(KEY, env.init(KEY))).proof is not None


def keep(key):
    return key


def draw(key, seed):
    return jax.random.uniform(seed)


def draw_in_loop(key, seed):
    return lax.fori_loop(0, 2, lambda index, total: total + jax.random.uniform(seed), 0.0)


def draw_in_branch(key, seed):
    return lax.cond(seed[0] > 0, lambda: jax.random.uniform(seed), lambda: jnp.float32(0))


def draw_from_integer(key, seed):
    return jax.random.uniform(jax.random.key(seed))


@pytest.mark.parametrize(
    ("create_seed", "compute_reward"),
    [
        (keep, draw),
        (keep, draw_in_loop),
        (keep, lambda key, seed: jmcts.Stream.of(seed).uniform()),
        (keep, lambda key, seed: jax.random.uniform(key) + jax.random.uniform(seed)),
        (jax.random.key_data, draw_in_branch),
        (lambda key: jax.random.PRNGKey(0), jax.jit(draw)),
    ],
)
def test_a_key_in_the_state_is_refused_by_name(create_seed, compute_reward):
    with pytest.raises(ValueError, match=r"state\['seed'\] is a PRNG key"):
        has_proof(make_env(create_seed, compute_reward))


def test_a_key_that_decides_the_legal_actions_is_refused():
    def legal_actions(self, state):
        return jax.random.bernoulli(state["seed"], shape=(2,))

    with pytest.raises(ValueError, match="PRNG key"):
        has_proof(make_env(keep, lambda key, seed: 0.0, legal_actions=legal_actions))


def test_a_callback_with_side_effects_is_refused():
    with pytest.raises(ValueError, match="io_callback"):
        has_proof(make_env(keep, lambda key, seed: io_callback(np.random.rand, SCALAR)))


@pytest.mark.parametrize(
    ("compute_reward", "cause"),
    [
        (draw_from_integer, r"state\['seed'\] seeds"),
        (lambda key, seed: jax.pure_callback(np.float32, SCALAR, seed), "host callback"),
    ],
)
def test_possible_randomness_rules_out_proofs(compute_reward, cause):
    env = make_env(jax.random.bits, compute_reward)
    assert not has_proof(env)
    with pytest.raises(ValueError, match=cause):
        has_proof(env, solver=True)


@pytest.mark.parametrize(
    "env",
    [
        make_env(keep, draw, is_deterministic=True),
        make_env(keep, lambda key, seed: 0.0, lambda seed: jax.random.split(seed)[0]),
        make_env(lambda key: jnp.int32(0), draw_from_integer, lambda seed: seed + 1),
        make_env(jax.random.key_data, lambda key, words: words[0] & words[1] & 1),
    ],
    ids=["declared", "unused key", "constant seed", "bitboard"],
)
def test_a_deterministic_env_keeps_its_proofs(env):
    assert has_proof(env)
