"""Each parallel scheme against sequential UCT, at an equal number of simulations."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from matplotlib.figure import Figure, SubFigure

import jmcts
from jmcts import envs, training
from jmcts.core.env import State
from jmcts.planning.ensemble import Search
from jmcts.studies import intervals, measures, problems
from jmcts.studies.experiments import Experiment, Measurement, Metrics, Study, group_by_label
from jmcts.studies.plots import compute_error_bars, plot_lines

SEQUENTIAL_SCHEME = "UCT"

# Single decisions, in positions with known action values.
WORKER_COUNTS = (4, 16, 64)
SCHEMES = ("BU-UCT", "WU-UCT", "VL-UCT", "VL-UCT hard", "TreeP", "LeafP", "RootP")
PROBLEMS = {
    "bandit": problems.make_bandit_positions,
    "grid world": problems.make_grid_world_positions,
    problems.CONNECT_FOUR: problems.make_connect_four_positions,
}
_GAP_STATE_COUNT = 16
_MAX_GAP_REPEATS = 64
_PLOTTED_METRICS = ("mistakes", "excess_regret", "gap")

# Episodes of MinAtar games.
GAMES = ("asterix", "breakout", "freeway", "seaquest", "space_invaders")
GAME_SCHEMES = ("BU-UCT", "WU-UCT", "VL-UCT", "LeafP", "RootP")
GAME_MOVES = 100
_DEFAULT_GAME_COUNT = 2  # The other games take minutes to compile.
_GAME_WORKERS = 16
_GAME_SIMULATIONS = 128
_GAME_ROLLOUT_STEPS = 10
_GAME_GAP_OPENING_MOVES = 30
_GAME_GAP_REPEATS = 8
_SEEDS_PER_EPISODE = 64

# Wall-clock time with an expensive evaluator.
SPEEDUP_PROBLEM = "Connect Four with a ResNet"

# The paper's rule. A floor on the visits would override the schemes that the study compares.
_RULE = jmcts.UCT(visit_floor=False)


def build_study(
    *,
    seed: int,
    num_seeds: int = 512,
    num_simulations: int = 256,
    window: bool = False,
    all_games: bool = False,
    solved_positions: problems.LabeledPositions | None = None,
) -> Study:
    """Builds the experiments on decisions, on MinAtar episodes, and on speed-up.

    Args:
        seed: The random seed.
        num_seeds: The number of generated positions of each problem, and 64 times the number of
            episodes of each game.
        num_simulations: The budget of each search, apart from those in the games.
        window: Whether a simulation starts as each one ends, instead of in rounds.
        all_games: Whether to play all of `GAMES`, instead of the first two.
        solved_positions: Replaces the model-labelled Connect Four positions.

    Returns:
        The study, which has not been run.

    Raises:
        ValueError: If `num_simulations` is not a multiple of the largest number of workers.
        ImportError: If pgx is not installed.
    """
    if num_simulations % max(WORKER_COUNTS):
        raise ValueError(
            f"num_simulations must be a multiple of {max(WORKER_COUNTS)} (the largest number of "
            f"RootP trees), got {num_simulations}"
        )
    key = jax.random.key(seed)
    position_cache = problems.PositionCache(PROBLEMS, key, num_seeds, solved_positions)
    games = GAMES if all_games else GAMES[:_DEFAULT_GAME_COUNT]
    game_envs = {game: envs.from_pgx(f"minatar-{game}", discount=0.99) for game in games}

    def measure_problem(problem: str, scheme: str, worker_count: int) -> Metrics:
        positions = position_cache.get_positions(problem)
        sequential = jmcts.MCTS(
            positions.env, rule=_RULE, num_simulations=num_simulations, solver=False
        )
        search = _parallelize_search(sequential, scheme, worker_count, window)
        return _measure_decisions(key, positions, search)

    def measure_game(game: str, scheme: str, worker_count: int) -> Metrics:
        sequential = jmcts.MCTS(
            game_envs[game],
            rule=_RULE,
            evaluator=jmcts.Rollout(max_steps=_GAME_ROLLOUT_STEPS),
            num_simulations=_GAME_SIMULATIONS,
        )
        search = _parallelize_search(sequential, scheme, worker_count, window)
        return _measure_episodes(key, search, max(num_seeds // _SEEDS_PER_EPISODE, 2))

    def measure_speedup(_problem: str, scheme: str, worker_count: int) -> Metrics:
        sequential = _build_resnet_search(num_simulations)
        search = _parallelize_search(sequential, scheme, worker_count, window)
        ratios = measures.speed_up(key, search, search.env.init(key))
        return {"speed_up": intervals.estimate_mean(ratios)}

    experiments = []
    for problem in PROBLEMS:
        for scheme, worker_count in _list_configurations(SCHEMES, WORKER_COUNTS):
            experiments.append(_make_experiment(measure_problem, problem, scheme, worker_count))
    for game in games:
        for scheme, worker_count in _list_configurations(GAME_SCHEMES, [_GAME_WORKERS]):
            experiments.append(_make_experiment(measure_game, game, scheme, worker_count))
    for worker_count in WORKER_COUNTS:
        experiment = _make_experiment(measure_speedup, SPEEDUP_PROBLEM, "WU-UCT", worker_count)
        experiments.append(experiment._replace(is_timed=True))
    return Study(
        name="parallel",
        settings={
            "seed": seed,
            "seeds": num_seeds,
            "simulations": num_simulations,
            "window": window,
            "positions": None if solved_positions is None else solved_positions.compute_digest(),
        },
        experiments=experiments,
        draw_plot=_draw_plot,
        batch_size=measures.get_batch_size(num_seeds),
    )


def _list_configurations(
    schemes: Sequence[str], worker_counts: Sequence[int]
) -> list[tuple[str, int]]:
    """Returns the sequential baseline, followed by each scheme with each number of workers."""
    parallel_configurations = [(scheme, count) for count in worker_counts for scheme in schemes]
    return [(SEQUENTIAL_SCHEME, 1), *parallel_configurations]


def _make_experiment(
    measure: Callable[[str, str, int], Metrics], problem: str, scheme: str, worker_count: int
) -> Experiment:
    return Experiment(
        {"problem": problem, "scheme": scheme, "workers": worker_count},
        functools.partial(measure, problem, scheme, worker_count),
    )


@jmcts.part
class _SwitchedScheme:
    """One of several schemes, selected at run time so that they share a compilation."""

    schemes: tuple[jmcts.Scheme, ...]
    scheme_index: np.int32
    num_workers: int = jmcts.static()
    window: bool = jmcts.static()

    averages_pending = True  # BU-UCT reads `Edges.mean_pending`.

    def view(self, edges: jmcts.Edges) -> jmcts.Edges:
        views = (scheme.view(edges) for scheme in self.schemes)
        return jax.tree.map(functools.partial(lax.select_n, self.scheme_index), *views)


def _parallelize_search(
    sequential: jmcts.MCTS, scheme: str, worker_count: int, window: bool
) -> Search:
    """Returns the search that divides the budget of `sequential` between workers."""
    if scheme == SEQUENTIAL_SCHEME:
        return sequential
    if scheme == "RootP":
        member_simulations = sequential.num_simulations // worker_count
        member = dataclasses.replace(sequential, num_simulations=member_simulations)
        return jmcts.Ensemble(member, worker_count)
    if scheme == "LeafP":
        return dataclasses.replace(sequential, parallel=jmcts.LeafParallel(worker_count))
    schemes: dict[str, jmcts.Scheme] = {
        "BU-UCT": jmcts.BUUCT(worker_count, window=window),
        "WU-UCT": jmcts.WUUCT(worker_count, window=window),
        "VL-UCT": jmcts.VirtualLoss(worker_count, window=window),
        "VL-UCT hard": jmcts.VirtualLoss(worker_count, window=window, hard=True),
        "TreeP": jmcts.TreeParallel(worker_count, window=window),
    }
    scheme_index = np.int32(list(schemes).index(scheme))
    switched_scheme = _SwitchedScheme(tuple(schemes.values()), scheme_index, worker_count, window)
    return dataclasses.replace(sequential, parallel=switched_scheme)


def _measure_decisions(key: Array, positions: problems.LabeledPositions, search: Search) -> Metrics:
    position_count = len(positions.q)
    keys = jax.random.split(key, position_count)
    result = measures.answers(search, keys, positions.states).result
    sequential = measures.make_sequential_search(search)
    sequential_result = measures.answers(sequential, keys, positions.states).result
    # An opponent's bad moves raise a simulation's return, so in a game only the root action counts.
    q = positions.q if positions.env.num_players > 1 else None
    regret = measures.cumulative_regret(result, positions.q.max(1), q)
    excess_regret = measures.excess_regret(result, sequential_result, q)

    gap_indices = np.linspace(0, position_count - 1, _GAP_STATE_COUNT, dtype=int)
    gap_states = jax.tree.map(lambda leaf: leaf[gap_indices], positions.states)
    repeat_count = min(math.ceil(position_count / _GAP_STATE_COUNT), _MAX_GAP_REPEATS)
    gaps = measures.action_value_gap(key, search, gap_states, repeat_count)
    return {
        "mistakes": intervals.estimate_proportion(positions.find_mistakes(result.action)),
        "regret": intervals.estimate_mean(regret),
        "excess_regret": intervals.estimate_mean(excess_regret),
        "gap": intervals.estimate_mean(gaps),
    }


def _measure_episodes(key: Array, search: Search, episode_count: int) -> Metrics:
    """Measures the game's score, and the gap on states that are the same for every scheme."""
    env = search.env
    scores = np.zeros(episode_count)
    states = _make_openings(env, key, episode_count, 0)
    for move_index in range(GAME_MOVES):
        move_key = jax.random.fold_in(key, move_index)
        search_keys, step_keys = jax.random.split(move_key, (2, episode_count))
        budgets = ~np.asarray(env.is_terminal(states)) * search.num_simulations
        actions = measures.answers(search, search_keys, states, budgets).result.action
        states, rewards, _ = _step_batch(env, step_keys, states, actions)
        scores += np.asarray(rewards)[:, 0]
    gap_states = _make_openings(env, key, episode_count, _GAME_GAP_OPENING_MOVES)
    gaps = measures.action_value_gap(key, search, gap_states, _GAME_GAP_REPEATS)
    return {"score": intervals.estimate_mean(scores), "gap": intervals.estimate_mean(gaps)}


_make_openings = jax.jit(training.openings, static_argnums=2)


@jax.jit
def _step_batch(env: jmcts.Env, keys: Array, states: State, actions: Array) -> jmcts.Step:
    return jax.vmap(env.step)(keys, states, actions)


@functools.cache
def _build_resnet_search(num_simulations: int) -> jmcts.MCTS:
    env = envs.ConnectFour()
    module = training.ResNet(env.num_actions, width=64)
    params = jax.jit(module.init)(jax.random.key(0), jnp.zeros((1, 6, 7, 2)))
    network = jmcts.Network(module.apply, params)
    return jmcts.MCTS(env, evaluator=network, num_simulations=num_simulations)


def _draw_plot(figure: Figure, measurements: Sequence[Measurement]) -> None:
    figure.set_size_inches(14, 10)
    upper, lower = figure.subfigures(2, height_ratios=[2.2, 1], squeeze=False)[:, 0]
    _draw_decisions(upper, measurements)
    _draw_games(lower, measurements)


def _draw_decisions(figure: SubFigure, measurements: Sequence[Measurement]) -> None:
    groups = group_by_label(measurements, "problem")
    grid = figure.subplots(len(PROBLEMS), len(_PLOTTED_METRICS), squeeze=False)
    for axes_row, problem in zip(grid, PROBLEMS, strict=True):
        baseline, *parallel_points = groups[problem]
        # With one worker every scheme is sequential UCT, so each line starts at the baseline.
        points = [baseline._replace(labels=baseline.labels | {"scheme": name}) for name in SCHEMES]
        points += parallel_points
        for axes, metric_name in zip(axes_row, _PLOTTED_METRICS, strict=True):
            plot_lines(
                axes, points, x_label="workers", metric_name=metric_name, line_label="scheme"
            )
            axes.set(title=problem, yscale="log" if metric_name == "gap" else "linear")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right upper")


def _draw_games(figure: SubFigure, measurements: Sequence[Measurement]) -> None:
    groups = group_by_label(measurements, "problem")
    games = [game for game in GAMES if game in groups]
    for axes, game in zip(figure.subplots(1, len(games), squeeze=False)[0], games, strict=True):
        for measurement in groups[game]:
            scheme = measurement.labels["scheme"]
            color = "black" if scheme == SEQUENTIAL_SCHEME else f"C{SCHEMES.index(scheme)}"
            gap, gap_error = compute_error_bars([measurement], "gap")
            score, score_error = compute_error_bars([measurement], "score")
            axes.errorbar(gap, score, score_error, gap_error, "o", color=color)
        axes.set(title=game, xlabel="action value gap", ylabel="score")
    figure.suptitle(f"MinAtar with {_GAME_WORKERS} workers; sequential UCT is black")
