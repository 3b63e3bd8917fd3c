"""What each feature costs beside plain search, on the nearly free model."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

import jmcts
from benchmarks import hashed
from benchmarks.hashed import HashedGame, HashedState
from benchmarks.markdown import print_row, print_table_header
from benchmarks.programs import Search
from benchmarks.timing import Measurement, measure_function

# Trees, simulations.
SIZES = ((1, 64), (64, 640), (1, 6400))
_REUSE_FEATURE = "a tree passed in and out"


def build_searches(num_simulations: int) -> dict[str, Search]:
    """Returns a search for each feature, by the feature's name."""

    def build_mcts(
        game_type: type[HashedGame] = HashedGame,
        num_simulations: int = num_simulations,
        rule: jmcts.Rule | None = None,
        parallel: jmcts.Scheme | None = None,
        solver: bool | None = None,
    ) -> jmcts.MCTS:
        game = game_type(7)
        return jmcts.MCTS(
            game,
            rule=rule or jmcts.UCT(),
            evaluator=jmcts.Network(game.predict),
            num_simulations=num_simulations,
            parallel=parallel,
            solver=solver,
        )

    return {
        "UCT": build_mcts(),
        "PUCT": build_mcts(rule=jmcts.PUCT()),
        "Gumbel": build_mcts(rule=jmcts.Gumbel()),
        "chance": build_mcts(hashed.StochasticHashedGame),
        "four players": build_mcts(hashed.MultiplayerHashedGame),
        "the solver": build_mcts(solver=True),
        _REUSE_FEATURE: build_mcts(),
        "TreeParallel(16)": build_mcts(parallel=jmcts.TreeParallel(16)),
        "VirtualLoss(16)": build_mcts(parallel=jmcts.VirtualLoss(16)),
        "WUUCT(16)": build_mcts(parallel=jmcts.WUUCT(16)),
        "BUUCT(16, window=True)": build_mcts(parallel=jmcts.BUUCT(16, window=True)),
        "LeafParallel(16), with chance": build_mcts(
            hashed.StochasticHashedGame, parallel=jmcts.LeafParallel(16)
        ),
        "8 trees that share the budget": jmcts.Ensemble(
            build_mcts(num_simulations=num_simulations // 8), 8
        ),
    }


def report_features(sizes: Sequence[tuple[int, int]] = SIZES) -> None:
    """Prints the time of a simulation with each feature, at each of `sizes`."""
    size_names = [f"{num_trees} x {num_simulations:,}" for num_trees, num_simulations in sizes]
    title = "ns a simulation, for trees x simulations"
    print_table_header(title, "feature", *size_names, "compile s")
    for feature in build_searches(64):
        cells = []
        compile_seconds = 0.0
        for num_trees, num_simulations in sizes:
            measurement = _measure_feature(feature, num_trees, num_simulations)
            cells.append(f"{1e9 * measurement.seconds / (num_trees * num_simulations):,.0f}")
            compile_seconds = max(compile_seconds, measurement.compile_seconds)
        print_row(feature, *cells, f"{compile_seconds:.1f}")


def _measure_feature(feature: str, num_trees: int, num_simulations: int) -> Measurement:
    search = build_searches(num_simulations)[feature]
    states = hashed.create_root_states(jnp.arange(num_trees, dtype=jnp.uint32))
    trees = jax.vmap(search.empty_tree)(states) if feature == _REUSE_FEATURE else None
    return measure_function(_run_search, search, jax.random.key(0), states, trees)


def _run_search(
    search: Search, key: Array, states: HashedState, trees: jmcts.Tree | None
) -> Array | jmcts.Result:
    result = search.search_batch(key, states, tree=trees)
    return result.action if trees is None else result
