"""The tree as the whole cost: `MCTS` and `mctx_compat` beside mctx, and growth with size."""

import functools
import statistics
from collections.abc import Callable, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array

import jmcts
from benchmarks import hashed
from benchmarks.hashed import HashedGame
from benchmarks.markdown import (
    format_megabytes,
    format_rate,
    format_ratio,
    print_row,
    print_table_header,
)
from benchmarks.programs import SearchOutputs, select_action
from benchmarks.timing import Measurement, import_peer, measure_function, measure_on_inputs
from jmcts import envs, mctx_compat

# Maps the game, a key and the root hashes [B] to the actions [B] and policies [B, A].
HashedSearch = Callable[[HashedGame, Array, Array], tuple[Array, Array]]

# Trees, simulations, actions.
GRID_SIZES = (
    (1, 16, 4),
    (1, 800, 7),
    (1, 200, 362),
    (16, 800, 18),
    (16, 100, 362),
    (64, 64, 82),
    (256, 16, 362),
    (256, 256, 7),
    (1024, 32, 7),
    (4096, 16, 4),
)
# Simulations, capacity.
GROWTH_SIZES = ((1000, 1001), (1000, 10_001), (10_000, 10_001), (100_000, 100_001))
PRIOR_SHARPNESS = {"flat": 1.0, "sharp": 8.0}
# mctx runs with its defaults, so `MCTS` is given the same noise.
POLICIES: dict[str, tuple[str, jmcts.Rule]] = {
    "PUCT": ("muzero_policy", jmcts.PUCT(noise=0.25, temperature=1)),
    "Gumbel": ("gumbel_muzero_policy", jmcts.Gumbel(noise=1)),
}


def build_searches(
    rule_name: str, num_simulations: int, mctx: ModuleType | None
) -> list[HashedSearch]:
    """Returns one search through `MCTS`, through `mctx_compat` and, if it is given, `mctx`."""
    policy_name, rule = POLICIES[rule_name]
    searches = [functools.partial(hashed.run_mcts, rule, num_simulations)]
    for module in [mctx_compat, mctx] if mctx else [mctx_compat]:
        searches.append(
            functools.partial(hashed.run_mctx_policy, module, policy_name, num_simulations)
        )
    return [functools.partial(_get_action_and_policy, search) for search in searches]


def compute_speedups(measurements: Sequence[Measurement]) -> list[float]:
    """Returns the speed-ups over mctx of the sides of `build_searches`, or [] without mctx."""
    if len(measurements) < 3:
        return []
    return [measurements[2].seconds / measurement.seconds for measurement in measurements[:2]]


def format_comparison(simulation_count: int, measurements: Sequence[Measurement]) -> list[str]:
    """Returns the cells for the rates, speed-ups, compile times and peak memory of the sides."""
    columns = [
        [format_rate(simulation_count, measurement.seconds) for measurement in measurements],
        [format_ratio(speedup) for speedup in compute_speedups(measurements)],
        [f"{measurement.compile_seconds:.1f}" for measurement in measurements],
        [format_megabytes(measurement.peak_bytes) for measurement in measurements],
    ]
    return [" / ".join(column) for column in columns]


def report_grid(rule_name: str, sizes: Sequence[tuple[int, int, int]] = GRID_SIZES) -> None:
    """Prints one rule's speed for each of `sizes` and each prior."""
    mctx = import_peer("mctx")
    side_names = "MCTS / compat" + (" / mctx" if mctx else "")
    print_table_header(
        f"{rule_name} on a nearly free model",
        "trees, simulations, actions",
        "prior",
        f"simulations/s: {side_names}",
        "speed-up",
        "compile s",
        "peak MB",
    )
    speedups = []
    for num_trees, num_simulations, num_actions in sizes:
        root_hashes = jnp.arange(num_trees, dtype=jnp.uint32)
        inputs = [
            (HashedGame(num_actions, sharpness), jax.random.key(0), root_hashes)
            for sharpness in PRIOR_SHARPNESS.values()
        ]
        searches = build_searches(rule_name, num_simulations, mctx)
        by_side = [measure_on_inputs(search, inputs) for search in searches]
        for prior_name, *measurements in zip(PRIOR_SHARPNESS, *by_side, strict=True):
            speedups.append(compute_speedups(measurements))
            cells = format_comparison(num_trees * num_simulations, measurements)
            print_row(f"{num_trees}, {num_simulations}, {num_actions}", prior_name, *cells)
    if not mctx:
        return
    print()
    for side, column in zip(("MCTS", "mctx_compat"), zip(*speedups, strict=True), strict=True):
        mean = statistics.geometric_mean(column)
        print(f"{rule_name} through {side}: geometric mean {mean:.1f}x, lowest {min(column):.1f}x.")


def report_growth(sizes: Sequence[tuple[int, int]] = GROWTH_SIZES) -> None:
    """Prints the time of a simulation as `num_simulations` or `capacity` grows tenfold."""
    print_table_header(
        "One Connect Four tree", "simulations", "capacity", "mean depth", "ns a simulation"
    )
    env = envs.ConnectFour()
    key = jax.random.key(0)
    state = env.init(key)
    for num_simulations, capacity in sizes:
        mcts = jmcts.MCTS(env, num_simulations=num_simulations, capacity=capacity)
        seconds = measure_function(functools.partial(select_action, mcts), key, state).seconds
        mean_depth = mcts.search(key, state).tree.nodes.visits[:-1].sum() / num_simulations
        nanoseconds = 1e9 * seconds / num_simulations
        print_row(
            f"{num_simulations:,}", f"{capacity:,}", f"{mean_depth:.1f}", f"{nanoseconds:,.0f}"
        )


def _get_action_and_policy(
    search: Callable[[HashedGame, Array, Array], SearchOutputs],
    game: HashedGame,
    key: Array,
    root_hashes: Array,
) -> tuple[Array, Array]:
    outputs = search(game, key, root_hashes)
    return outputs.action, outputs.policy
