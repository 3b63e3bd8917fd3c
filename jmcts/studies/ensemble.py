"""How best to split one budget into trees, and whether their disagreement predicts a mistake."""

import functools
from collections.abc import Sequence

import jax
from matplotlib.figure import Figure

import jmcts
from jmcts.strategies.merge import MERGES, Merge, merge_results
from jmcts.studies import intervals, measures, problems
from jmcts.studies.experiments import Experiment, Measurement, Metrics, Study, group_by_label
from jmcts.studies.plots import plot_lines

TREE_COUNTS = (1, 2, 4, 8, 16, 32, 64)
PROBLEMS = {
    "grid world": problems.make_grid_world_positions,
    problems.CONNECT_FOUR: problems.make_connect_four_positions,
}
_PLOTTED_METRICS = ("mistakes", "value_lost", "disagreement_AUC")

_merge_batch = jax.jit(jax.vmap(merge_results, (0, None, 0)), static_argnums=1)


def build_study(
    *,
    seed: int,
    num_seeds: int = 2048,
    num_simulations: int = 1024,
    solved_positions: problems.LabeledPositions | None = None,
) -> Study:
    """Builds one experiment for each problem, number of trees and merge strategy.

    Args:
        seed: The random seed.
        num_seeds: The number of generated positions of each problem.
        num_simulations: The total budget of all trees of one search.
        solved_positions: Replaces the model-labelled Connect Four positions.

    Returns:
        The study, which has not been run.

    Raises:
        ValueError: If `num_simulations` is not a multiple of the largest number of trees.
    """
    if num_simulations % max(TREE_COUNTS):
        raise ValueError(
            f"num_simulations must be a multiple of {max(TREE_COUNTS)} (the largest number of "
            f"trees), got {num_simulations}"
        )
    key = jax.random.key(seed)
    position_cache = problems.PositionCache(PROBLEMS, key, num_seeds, solved_positions)

    @functools.cache  # Every merge strategy is applied to the same trees.
    def search_members(problem: str, tree_count: int) -> jmcts.Result:
        positions = position_cache.get_positions(problem)
        member = jmcts.MCTS(positions.env, num_simulations=num_simulations // tree_count)
        keys = jax.random.split(key, len(positions.q))
        result = measures.answers(jmcts.Ensemble(member, tree_count), keys, positions.states).result
        assert result.members is not None
        return result.members._replace(tree=result.tree)

    def measure_merge(problem: str, tree_count: int, merge: Merge) -> Metrics:
        positions = position_cache.get_positions(problem)
        members = search_members(problem, tree_count)
        rngs = jmcts.Stream.of(jax.random.split(jax.random.fold_in(key, 1), len(positions.q)))
        result = jax.device_get(_merge_batch(members, merge, rngs))
        mistakes = positions.find_mistakes(result.action)
        metrics = {
            "mistakes": intervals.estimate_proportion(mistakes),
            "value_lost": intervals.estimate_mean(positions.compute_value_loss(result.action)),
        }
        if tree_count > 1 and 1 < mistakes.sum() < len(mistakes) - 1:
            metrics["disagreement_AUC"] = intervals.estimate_auc(result.disagreement, mistakes)
        return metrics

    experiments = [
        Experiment(
            {"problem": problem, "trees": tree_count, "merge": merge},
            functools.partial(measure_merge, problem, tree_count, merge),
        )
        for problem in PROBLEMS
        for tree_count in TREE_COUNTS
        for merge in MERGES
    ]
    return Study(
        name="ensemble",
        settings={
            "seed": seed,
            "seeds": num_seeds,
            "simulations": num_simulations,
            "positions": None if solved_positions is None else solved_positions.compute_digest(),
        },
        experiments=experiments,
        draw_plot=_draw_plot,
        batch_size=measures.get_batch_size(num_seeds),
    )


def _draw_plot(figure: Figure, measurements: Sequence[Measurement]) -> None:
    figure.set_size_inches(13, 7)
    grid = figure.subplots(len(PROBLEMS), len(_PLOTTED_METRICS), squeeze=False)
    groups = group_by_label(measurements, "problem")
    for axes_row, (problem, group) in zip(grid, groups.items(), strict=True):
        for axes, metric_name in zip(axes_row, _PLOTTED_METRICS, strict=True):
            plot_lines(axes, group, x_label="trees", metric_name=metric_name, line_label="merge")
            axes.set_title(problem)
    grid[0, 0].legend()
