"""An env whose targets are known, and a search that compiles quickly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal

import jmcts
from jmcts import training
from tests.games import KEY

LENGTHS = (1, 12)
DISCOUNT = 0.5
SEARCH_Q = 8.0
SETTINGS = {"target": "outcome", "max_opening_moves": 0, "max_episode_steps": 16, "num_games": 32}


@jmcts.part
class Countdown:
    """Three players take turns for one of two lengths. The last move pays player i `reward + i`.

    Action 2 is illegal. The observation has the moves left, and a random tag of the episode.
    """

    num_actions = 3
    num_players = 3
    lengths: jax.Array
    reward: float = 1.0

    def init(self, key):
        tag, length_index = jax.random.randint(key, (2,), 0, 2**30)
        return {"tag": tag, "position": jnp.int32(0), "length": self.lengths[length_index % 2]}

    def step(self, key, state, action):
        state = state | {"position": state["position"] + 1}
        reward = jnp.where(self.is_terminal(state), self.reward + jnp.arange(3), 0)
        return jmcts.Step(state, reward, DISCOUNT)

    def legal_actions(self, state):
        return jnp.array([True, True, False])

    def player(self, state):
        return state["position"] % 3

    def is_terminal(self, state):
        return state["position"] >= state["length"]

    def observe(self, state):
        return {"tag": state["tag"], "moves": (state["position"], state["length"])}


def make_countdown(lengths=LENGTHS, reward=1.0):
    return Countdown(jnp.array(lengths, jnp.int32), reward)


@jmcts.part
class StubSearch:
    """Plays a uniformly random legal action, and gives every action and player one value."""

    env: jmcts.Env = jmcts.plugin("step")
    q: float = SEARCH_Q

    def search_batch(self, key, states, mesh=None):
        legal = jax.vmap(self.env.legal_actions)(states)
        legal &= ~jax.vmap(self.env.is_terminal)(states)[:, None]
        action = jax.random.categorical(key, jnp.where(legal, 0, -jnp.inf))
        return jmcts.Result(
            action=jnp.where(legal.any(-1), action, -1),
            policy=legal / jnp.maximum(legal.sum(-1, keepdims=True), 1),
            q=jnp.full(legal.shape, self.q),
            visits=legal.astype(jnp.int32),
            value=jnp.full((len(legal), self.env.num_players), self.q),
            status=jnp.isnan(self.q)[None] * int(jmcts.Status.NOT_FINITE),
            tree=None,
        )


ENV = make_countdown()


def generate_countdown(num_positions, env=ENV, q=SEARCH_Q, **settings):
    return training.generate_dataset(
        KEY, StubSearch(env, q), num_positions=num_positions, **SETTINGS | settings
    )


@functools.cache
def get_dataset():
    """Returns 600 positions of `ENV`, which tests must not modify."""
    return generate_countdown(600)


def select_rows(dataset, rows):
    return jax.tree.map(lambda leaf: leaf[rows], dataset)


def assert_equal_rows(actual, expected):
    jax.tree.map(functools.partial(assert_array_equal, strict=True), actual, expected)


def read_shards(directory):
    """Reads a directory with NumPy alone."""
    shards = [dict(np.load(path, allow_pickle=False)) for path in sorted(directory.iterdir())]
    return {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0]}
