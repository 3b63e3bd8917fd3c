"""Small envs with known solutions, and functions that build keys and states."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jmcts
from jmcts.envs.tic_tac_toe import TicTacToeState

KEY = jax.random.key(0)
RULES = [jmcts.UCT(), jmcts.PUCT(), jmcts.Gumbel()]


def get_type_name(value):
    return type(value).__name__


def make_keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


@functools.partial(jax.jit, static_argnames="count")
def repeat_state(state, count):
    """Returns a batch of `count` copies of `state`."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), state)


def _init_state(env):
    return env.init(KEY)


def _step_state(env, state, action):
    return env.step(KEY, state, action).state


def play_actions(env, *actions):
    """Returns the state that `actions` lead to from the initial state."""
    # An env that is a pytree can be an argument, so one compiled step serves every call.
    is_pytree = not jax.tree_util.all_leaves([env])
    init_state = jax.jit(_init_state) if is_pytree else _init_state
    step_state = jax.jit(_step_state) if is_pytree else _step_state
    state = init_state(env)
    for action in actions:
        state = step_state(env, state, jnp.int32(action))
    return state


def make_tic_tac_toe_states(positions):
    """Converts (current player's cells, opponent's cells) pairs to a batch of states."""
    bitboards = np.array(
        [[sum(1 << cell for cell in cells) for cells in position] for position in positions],
        np.int32,
    )
    return TicTacToeState(*bitboards.T, np.zeros(len(bitboards), bool))


@jmcts.part
class TableGame:
    """A game given by tables over S states, each action having K equally likely outcomes.

    It is also its own evaluator, with a fixed value and prior for each state. The tables are
    pytree leaves, so games of equal sizes share one compiled search.
    """

    successor: np.ndarray  # [S, A, K]
    reward: np.ndarray  # [S, A, K, P]
    discount: np.ndarray  # [S, A, K]
    legal: np.ndarray  # [S, A]
    current_player: np.ndarray  # [S]
    terminal: np.ndarray  # [S]
    value: np.ndarray  # [S, P]
    logits: np.ndarray  # [S, A]

    @classmethod
    def generate(cls, seed, *, num_players=2, num_actions=4, num_outcomes=1, num_layers=6, width=5):
        """Returns a random game with layers of `width` states, the last layer being terminal.

        Each action leads to the next layer, and any player may move in any state.
        """
        rng = np.random.default_rng(seed)
        num_states = num_layers * width
        layer = np.arange(num_states) // width
        shape = (num_states, num_actions, num_outcomes)
        legal = rng.random((num_states, num_actions)) < 0.7
        legal[np.arange(num_states), rng.integers(num_actions, size=num_states)] = True
        legal[0, :2] = True
        next_layer = np.minimum(layer + 1, num_layers - 1)[:, None, None]
        return cls(
            successor=(next_layer * width + rng.integers(width, size=shape)).astype(np.int32),
            reward=rng.normal(size=(*shape, num_players)).astype(np.float32),
            discount=rng.uniform(0.8, 1, shape).astype(np.float32),
            legal=legal,
            current_player=rng.integers(num_players, size=num_states).astype(np.int32),
            terminal=(layer == num_layers - 1) | ((layer > 1) & (rng.random(num_states) < 0.15)),
            value=rng.normal(size=(num_states, num_players)).astype(np.float32),
            logits=rng.normal(size=(num_states, num_actions)).astype(np.float32),
        )

    def replace(self, **tables):
        return dataclasses.replace(self, **tables)

    @property
    def num_actions(self):
        return self.legal.shape[-1]

    @property
    def num_players(self):
        return self.value.shape[-1]

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        num_outcomes = self.successor.shape[-1]
        outcome = jmcts.Stream.of(key).bits() % num_outcomes if num_outcomes > 1 else 0
        tables = (self.successor, self.reward, self.discount)
        return jmcts.Step(*(jnp.asarray(table)[state, action, outcome] for table in tables))

    def legal_actions(self, state):
        return jnp.asarray(self.legal)[state]

    def player(self, state):
        return jnp.asarray(self.current_player)[state]

    def is_terminal(self, state):
        return jnp.asarray(self.terminal)[state]

    def observe(self, state):
        return state

    def evaluate(self, key, env, state):
        return jmcts.Estimate(jnp.asarray(self.value)[state], jnp.asarray(self.logits)[state])


@jmcts.part
class RescaledGame:
    """A game whose outcomes are `scale * outcome + offset`. It may hide its `max_return`."""

    game: jmcts.Env = jmcts.plugin("step")
    scale: float = 1.0
    offset: float = 0.0
    declares_max_return: bool = jmcts.static(default=True)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.game, name)

    @property
    def max_return(self):
        return self.scale * self.game.max_return + self.offset if self.declares_max_return else None

    def step(self, key, state, action):
        step = self.game.step(key, state, action)
        reward = self.scale * step.reward + self.offset * self.game.is_terminal(step.state)
        return step._replace(reward=reward)


class Corridor:
    """An env that is not a pytree: one player takes `length` steps, and action 1 pays `reward`."""

    num_actions = 2
    num_players = 1

    def __init__(self, length=3, reward=1.0):
        self.length = length
        self.reward = reward

    def init(self, key):
        return {"position": jnp.int32(0)}

    def step(self, key, state, action):
        return jmcts.Step({"position": state["position"] + 1}, self.reward * action[None], 1)

    def legal_actions(self, state):
        return jnp.ones(2, bool)

    def player(self, state):
        return 0

    def is_terminal(self, state):
        return state["position"] >= self.length

    def observe(self, state):
        return state["position"][None].astype(jnp.float32)


def make_corridor(length=3, **attributes):
    """Returns a `Corridor` of a new subclass, which has the given methods and attributes."""
    return type("Variant", (Corridor,), attributes)(length)
