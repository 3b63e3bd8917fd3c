"""Planning move by move: whole episodes, and what reuse and the solver cost and gain."""

import functools
import random
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

import jmcts
from benchmarks import plain_uct
from benchmarks.markdown import print_row, print_table_header
from benchmarks.timing import time_fastest_call
from jmcts import envs, training
from jmcts.core.env import State

# Trees, simulations.
ADVANCE_SIZES = ((1, 1000), (1, 10_000), (64, 1000), (64, 10_000))
_ADVANCE_REPETITIONS = 10


def report_episodes(num_simulations: int = 1000, num_episodes: int = 1000) -> None:
    """Prints the return and the time of grid world episodes. Plain Python plays a fifth as many."""
    env = envs.GridWorld(slip=0.1)
    key = jax.random.key(0)

    def play_episodes(agent: jmcts.Reusing, episode_count: int, seed: int = 0) -> np.ndarray:
        episodes = jmcts.run_episodes(
            jax.random.key(seed), env, agent, num_episodes=episode_count, max_steps=100
        )
        return np.ravel(episodes.returns)

    planner = jmcts.Reusing(jmcts.MCTS(env, num_simulations=num_simulations))
    learner = training.QLearner(jmcts.MCTS(env, num_simulations=50), rollout_steps=0)
    random_episodes = jmcts.run_episodes(key, env, training.RandomAgent(), num_episodes=200)
    q_state = learner.pretrain(key, learner.init(key), random_episodes)
    guided_planner = jmcts.Reusing(learner.planner(q_state))
    # These calls compile, so that the timed ones do not.
    play_episodes(planner, 1)
    play_episodes(planner, num_episodes)
    play_episodes(guided_planner, num_episodes)
    random.seed(0)

    print_table_header(
        "Grid world episodes", "planner", "episodes", "return", "goal", "ms an episode"
    )
    _print_episode_row(
        "plain Python",
        lambda: [plain_uct.play_episode(num_simulations) for _ in range(num_episodes // 5)],
    )
    _print_episode_row(
        "jmcts, one at a time",
        lambda: [play_episodes(planner, 1, seed) for seed in range(num_episodes)],
    )
    _print_episode_row("jmcts, in one call", lambda: play_episodes(planner, num_episodes))
    _print_episode_row(
        "a trained Q, 50 simulations", lambda: play_episodes(guided_planner, num_episodes)
    )


def report_advance(sizes: Sequence[tuple[int, int]] = ADVANCE_SIZES) -> None:
    """Prints the time of `advance` as a share of the search before it."""
    print_table_header(
        "`advance` as a share of the search, in Connect Four",
        "trees",
        "simulations",
        "search µs",
        "called alone",
        "in a compiled loop",
    )
    env = envs.ConnectFour()
    for num_trees, num_simulations in sizes:
        mcts = jmcts.MCTS(env, num_simulations=num_simulations)
        keys = jax.random.split(jax.random.key(0), num_trees)
        states = jax.vmap(env.init)(keys)
        result = mcts.search_batch(keys, states)
        next_states = jax.vmap(env.step)(keys, states, result.action).state
        arguments = (result.tree, result.action, next_states)
        advance_once = functools.partial(jmcts.advance, *arguments)
        advance_repeatedly = functools.partial(_advance_repeatedly, *arguments)
        jax.block_until_ready((advance_once(), advance_repeatedly()))

        search_seconds = time_fastest_call(functools.partial(mcts.search_batch, keys, states))
        single_seconds = time_fastest_call(advance_once)
        loop_seconds = time_fastest_call(advance_repeatedly) / _ADVANCE_REPETITIONS
        print_row(
            num_trees,
            f"{num_simulations:,}",
            f"{1e6 * search_seconds / num_trees:,.0f}",
            f"{single_seconds / search_seconds:.1%}",
            f"{loop_seconds / search_seconds:.1%}",
        )


def report_matches(simulation_counts: Sequence[int] = (100, 1000), num_games: int = 2000) -> None:
    """Prints the strength that reuse and the solver add."""
    title = f"Connect Four, {num_games:,} games"
    print_table_header(title, "first against second", "simulations", "score", "Elo")
    env = envs.ConnectFour()
    for num_simulations in simulation_counts:
        with_solver = jmcts.MCTS(env, num_simulations=num_simulations, solver=True)
        without_solver = jmcts.MCTS(env, num_simulations=num_simulations, solver=False)
        for name, first, second in (
            ("reuse against none", jmcts.Reusing(with_solver), with_solver),
            ("the solver against none", with_solver, without_solver),
        ):
            match = training.match(jax.random.key(0), env, first, second, num_games=num_games)
            lower, upper = match.score_interval
            score = f"{match.score:.1%} [{lower:.1%}, {upper:.1%}]"
            print_row(name, f"{num_simulations:,}", score, f"{match.elo:+.0f}")


def report_planning() -> None:
    """Prints the tables of the `planning` section."""
    report_episodes()
    report_advance()
    report_matches()


def _print_episode_row(name: str, compute_returns: Callable[[], ArrayLike]) -> None:
    start_time = time.perf_counter()
    returns = np.ravel(compute_returns())
    seconds_per_episode = (time.perf_counter() - start_time) / len(returns)
    half_width = 1.96 * returns.std() / len(returns) ** 0.5
    print_row(
        name,
        len(returns),
        f"{returns.mean():.3f} ± {half_width:.3f}",
        f"{np.mean(returns > 0):.1%}",
        f"{1000 * seconds_per_episode:.2f}",
    )


@jax.jit
def _advance_repeatedly(tree: jmcts.Tree, actions: Array, states: State) -> jmcts.Tree:
    """Advances as a loop over moves does, where the tables are allocated once."""

    def advance_again(_: Array, previous: jmcts.Tree) -> jmcts.Tree:
        # A size is never negative, but XLA cannot prove it, so it cannot hoist the call.
        return jmcts.advance(tree, jnp.where(previous.size < 0, 0, actions), states)

    return jax.lax.fori_loop(0, _ADVANCE_REPETITIONS, advance_again, tree)
