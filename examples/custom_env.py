"""Defines a new env, checks it, proves its best first move, and plays one episode."""

import jax
import jax.numpy as jnp

import jmcts
from jmcts import envs


class RaceToTwelve:
    """Two players alternately add 1, 2 or 3 to a total. The player who reaches 12 wins."""

    num_actions = 3
    num_players = 2
    max_return = 1.0  # enables the solver

    def init(self, key):
        return {"total": jnp.int32(1), "player": jnp.int32(0)}

    def step(self, key, state, action):
        next_state = {"total": state["total"] + action + 1, "player": 1 - state["player"]}
        win_rewards = jnp.where(jnp.arange(2) == state["player"], 1.0, -1.0)
        has_won = next_state["total"] == 12
        return jmcts.Step(next_state, reward=win_rewards * has_won, discount=1.0)

    def legal_actions(self, state):
        return state["total"] + jnp.arange(1, 4) <= 12

    def player(self, state):
        return state["player"]

    def is_terminal(self, state):
        return state["total"] == 12

    def observe(self, state):
        return jax.nn.one_hot(state["total"], 13)


if __name__ == "__main__":
    env = RaceToTwelve()
    key = jax.random.key(0)
    envs.check_env(env)

    mcts = jmcts.MCTS(env)
    result = mcts.search(key, env.init(key))
    print(f"Add {result.action + 1}. Proven: {result.proof.solved}, value {result.value[0]:+g}.")

    episodes = jmcts.run_episodes(key, env, jmcts.Reusing(mcts), num_episodes=1, max_steps=12)
    print("The totals:", *episodes.states["total"][0, : episodes.lengths[0] + 1])
