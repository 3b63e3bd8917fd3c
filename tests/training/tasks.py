"""Ordinary envs, given as tables, whose optimal returns follow from value iteration."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jmcts


@dataclasses.dataclass(frozen=True, eq=False)
class TableTask:
    """An env with S states and deterministic moves. It starts in state 0, and ends in the last."""

    successor: np.ndarray  # [S, A]
    reward: np.ndarray  # [S, A, P] the mean
    discount: float
    current_player: np.ndarray  # [S]
    noise: float = 0.0  # the standard deviation of each reward

    @property
    def num_actions(self):
        return self.reward.shape[1]

    @property
    def num_players(self):
        return self.reward.shape[2]

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        reward = jnp.asarray(self.reward, jnp.float32)[state, action]
        if self.noise:
            reward += self.noise * jax.random.normal(key, reward.shape)
        next_state = jnp.asarray(self.successor, jnp.int32)[state, action]
        return jmcts.Step(next_state, reward, self.discount)

    def legal_actions(self, state):
        return jnp.ones(self.num_actions, bool)

    def player(self, state):
        return jnp.asarray(self.current_player, jnp.int32)[state]

    def is_terminal(self, state):
        return state == len(self.successor) - 1

    def observe(self, state):
        return jax.nn.one_hot(state, len(self.successor))

    def compute_q(self, select_actions):
        """Returns the current player's Q [S, A], if `select_actions(q)` gives later moves [S]."""
        states = np.arange(len(self.successor))
        values = np.zeros((len(states), self.num_players))
        for _ in range(1000):
            returns = self.reward + self.discount * values[self.successor]
            q = returns[states, :, self.current_player]
            values = returns[states, select_actions(q)]
            values[-1] = 0
        return q

    def measure_regret(self, actions):
        """Returns what the actions [S] lose in one episode, as a share of what random play loses.

        The loss of a move is in its player's optimal Q. With one player, the discounted sum of
        those losses is the optimal return minus the actual one.
        """
        q = self.compute_q(lambda q: q.argmax(-1))
        move_regrets = q.max(-1, keepdims=True) - q

        def sum_regrets(policy):
            regrets = np.zeros(len(q))
            for _ in range(1000):
                regrets = (policy * (move_regrets + self.discount * regrets[self.successor])).sum(
                    -1
                )
                regrets[-1] = 0
            return regrets[0]

        policy = np.eye(self.num_actions)[actions]
        return sum_regrets(policy) / sum_regrets(np.full_like(policy, 1 / self.num_actions))


def make_walk(goal_reward=1.0, step_reward=0.0, length=20):
    """A line of cells with the goal at its end. The actions are shuffled in each cell."""
    moves = np.random.default_rng(0).permuted(np.tile([-1, 0, 1], (length + 1, 1)), axis=1)
    successor = np.clip(np.arange(length + 1)[:, None] + moves, 0, length)
    reward = np.where(successor == length, goal_reward, step_reward)[..., None]
    return TableTask(successor, reward, 0.97, np.zeros(length + 1, int))


def make_layers(num_layers, width, *, num_players=1, scale=1.0, offset=0.0, noise=0.0):
    """Layers of states, where each of 3 actions has a random reward and a random next state."""
    rng = np.random.default_rng(1)
    num_states = num_layers * width + 1
    layers = np.arange(num_states) // width
    successor = (layers[:, None] + 1) * width + rng.integers(width, size=(num_states, 3))
    reward = offset + scale * rng.uniform(-1, 1, (num_states, 3, num_players))
    return TableTask(
        np.minimum(successor, num_states - 1), reward, 1.0, layers % num_players, noise
    )


TASKS = {
    "sparse": make_walk(),
    "sparse_small_reward": make_walk(goal_reward=1e-5),
    "sparse_step_cost": make_walk(goal_reward=0.0, step_reward=-1.0),
    "noisy": make_layers(8, 3, noise=1.0),
    "large_rewards": make_layers(8, 3, scale=1e6, offset=-3e6),
    "offset_rewards": make_layers(8, 3, offset=100.0),
    "long": make_layers(100, 2, offset=1.0),
    "three_players": make_layers(9, 3, num_players=3),
}
