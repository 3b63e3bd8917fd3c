"""Offline against online planning with a Q network, on the 4 by 3 grid world.

Each seed starts from a new network and plays one episode. Its time covers planning, learning and
acting, but neither compilation nor pre-training.
"""

import functools
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from matplotlib.figure import Figure

import jmcts
from jmcts import envs, training
from jmcts.envs.grid_world import GridState
from jmcts.studies import intervals
from jmcts.studies.experiments import Experiment, Measurement, Metrics, Study, group_by_label
from jmcts.studies.plots import compute_error_bars

SLIP_PROBABILITIES = (0.0, 0.1)
_MAX_EPISODE_STEPS = 100
_FULL_ROLLOUT_STEPS = 1000
_PRETRAINING_EPISODES = 5
_EXACT_FIT_ROUNDS = 50
_PLOTTED_METRICS = ("success", "return", "simulations", "milliseconds")
_BAR_HEIGHT = 0.4

InitialQ = Literal["untrained", "exact", "pretrained"]


class Method(NamedTuple):
    """One way to combine search and Q-learning.

    Attributes:
        offline_searches: The number of searches before a greedy episode, or 0 to search online.
        tree_depth: The search's `max_depth`.
        rollout_steps: The number of rollout steps before the Q network's estimate is used.
        initial_q: Whether the network starts untrained, fitted to the exact Q, or pre-trained on
            random episodes.
    """

    offline_searches: int = 0
    tree_depth: int | None = None
    rollout_steps: int = _FULL_ROLLOUT_STEPS
    initial_q: InitialQ = "untrained"


METHODS = {
    "offline, 10 searches": Method(offline_searches=10),
    "offline, 100 searches": Method(offline_searches=100),
    "online, tree 3": Method(tree_depth=3),
    "online, tree 5": Method(tree_depth=5),
    "tree 5, rollout 10": Method(tree_depth=5, rollout_steps=10),
    "tree 5, rollout 5": Method(tree_depth=5, rollout_steps=5),
    "rollout 5, perfect Q": Method(tree_depth=5, rollout_steps=5, initial_q="exact"),
    "rollout 5, 5-episode Q": Method(tree_depth=5, rollout_steps=5, initial_q="pretrained"),
}


def build_study(*, seed: int, num_seeds: int = 200, num_simulations: int = 50) -> Study:
    """Builds one experiment for each slip probability and method.

    Args:
        seed: The random seed.
        num_seeds: The number of episodes in each experiment.
        num_simulations: The budget of each search.

    Returns:
        The study, which has not been run.
    """
    keys = jax.random.split(jax.random.key(seed), num_seeds)
    experiments = [
        Experiment(
            {"slip": slip, "method": method_name},
            functools.partial(_measure_method, keys, slip, method, num_simulations),
            is_timed=True,
        )
        for slip in SLIP_PROBABILITIES
        for method_name, method in METHODS.items()
    ]
    settings = {"seed": seed, "seeds": num_seeds, "simulations": num_simulations}
    return Study("gridworld", settings, experiments, _draw_plot)


def _measure_method(keys: Array, slip: float, method: Method, num_simulations: int) -> Metrics:
    env = envs.GridWorld(slip=slip)
    search = jmcts.MCTS(env, num_simulations=num_simulations, max_depth=method.tree_depth)
    learner = training.QLearner(search, rollout_steps=method.rollout_steps)
    trials = []
    for key in [keys[0], *keys]:  # The first trial compiles, and is discarded.
        init_key, trial_key = jax.random.split(key)
        q_state = jax.block_until_ready(_initialize_q(init_key, learner, env, method.initial_q))
        start_time = time.perf_counter()
        outcome = jax.device_get(_run_trial(trial_key, learner, q_state, method.offline_searches))
        trials.append((*outcome, time.perf_counter() - start_time))
    returns, move_counts, search_counts, seconds = np.transpose(trials[1:])
    return {
        "success": intervals.estimate_proportion(returns > 0),
        "return": intervals.estimate_mean(returns),
        "moves": intervals.estimate_mean(move_counts),
        "simulations": intervals.estimate_mean(search_counts * num_simulations),
        "milliseconds": intervals.estimate_mean(1000 * seconds),
    }


def _initialize_q(
    key: Array, learner: training.QLearner, env: envs.GridWorld, initial_q: InitialQ
) -> training.QState:
    q_state = learner.init(key)
    if initial_q == "exact":
        return _fit_q_table(key, learner, q_state, env.compute_exact_q())
    if initial_q == "pretrained":
        episodes = jmcts.run_episodes(
            key,
            env,
            training.RandomAgent(),
            num_episodes=_PRETRAINING_EPISODES,
            max_steps=_MAX_EPISODE_STEPS,
        )
        return learner.pretrain(key, q_state, episodes)
    return q_state


@jax.jit
def _fit_q_table(
    key: Array, learner: training.QLearner, q_state: training.QState, q: Array
) -> training.QState:
    """Fits the network to `q`, which has shape [cells, A] and is -inf where illegal."""
    states = GridState(jnp.arange(len(q), dtype=jnp.int32), jnp.zeros(len(q), bool))

    def fit_once(index: Array, q_state: training.QState) -> training.QState:
        return learner.fit_q_values(
            jax.random.fold_in(key, index), q_state, states, q, jnp.isfinite(q)
        )

    return lax.fori_loop(0, _EXACT_FIT_ROUNDS, fit_once, q_state)


@functools.partial(jax.jit, static_argnames="offline_searches")
def _run_trial(
    key: Array, learner: training.QLearner, q_state: training.QState, offline_searches: int
) -> tuple[Array, Array, Array | int]:
    """Plays one episode. Returns its return, its length, and the number of searches."""
    env = learner.search.env
    planning_key, episode_key = jax.random.split(key)
    if offline_searches:
        start_state = env.init(key)
        q_state = learner.offline(planning_key, q_state, start_state, num_searches=offline_searches)
        episodes = jmcts.run_episodes(
            episode_key, env, learner.policy(q_state), num_episodes=1, max_steps=_MAX_EPISODE_STEPS
        )
    else:
        states = jax.vmap(env.init)(key[None])
        _, episodes = learner.online(episode_key, q_state, states, max_steps=_MAX_EPISODE_STEPS)
    return episodes.returns[0, 0], episodes.lengths[0], offline_searches or episodes.lengths[0]


def _draw_plot(figure: Figure, measurements: Sequence[Measurement]) -> None:
    figure.set_size_inches(13, 4)
    axes_row = figure.subplots(1, len(_PLOTTED_METRICS), sharey=True)
    for axes, metric_name in zip(axes_row, _PLOTTED_METRICS, strict=True):
        for index, (slip, group) in enumerate(group_by_label(measurements, "slip").items()):
            means, errors = compute_error_bars(group, metric_name)
            y_positions = np.arange(len(group)) + _BAR_HEIGHT * (index - 0.5)
            axes.barh(y_positions, means, _BAR_HEIGHT, xerr=errors, label=f"slip {slip:g}")
        axes.set(xlabel=metric_name, yticks=range(len(METHODS)), yticklabels=list(METHODS))
    axes_row[-1].invert_yaxis()
    axes_row[-1].legend()
