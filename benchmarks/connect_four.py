"""Connect Four: rollouts beside OpenSpiel's C++ bot, and a network beside mctx with pgx."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

import jmcts
from benchmarks import networks, programs
from benchmarks.markdown import (
    format_megabytes,
    format_rate,
    format_ratio,
    print_row,
    print_table_header,
)
from benchmarks.timing import Measurement, import_peer, measure_function, time_fastest_call
from jmcts import envs

_OBSERVATION_SHAPE = (6, 7, 2)


def report_rollouts(num_simulations: int = 1000, batch_size: int = 256) -> None:
    """Prints the speed of UCT with rollouts. Neither side runs its solver."""
    title = f"Connect Four, UCT with {num_simulations:,} rollouts"
    print_table_header(title, "searcher", "simulations/s", "speed-up")
    baseline_seconds = None
    if pyspiel := import_peer("pyspiel"):
        game = pyspiel.load_game("connect_four")
        evaluator = pyspiel.RandomRolloutEvaluator(1, 0)
        bot = pyspiel.MCTSBot(game, evaluator, 1.4, num_simulations, 1000, False, 0, False)
        baseline_seconds = time_fastest_call(lambda: bot.step(game.new_initial_state()), seconds=1)
        print_row("OpenSpiel", format_rate(num_simulations, baseline_seconds), "")

    env = envs.ConnectFour()
    mcts = jmcts.MCTS(env, num_simulations=num_simulations, solver=False)
    key = jax.random.key(0)
    state = env.init(key)
    states = programs.init_states(env.init, batch_size)
    select_actions = jax.jit(functools.partial(programs.select_actions, mcts))
    for name, num_trees, call in (
        ("`search`", 1, lambda: mcts.search(key, state)),
        (f"`search_batch`, {batch_size} trees", batch_size, lambda: mcts.search_batch(key, states)),
        ("the same under `jit`, for its actions", batch_size, lambda: select_actions(key, states)),
    ):
        jax.block_until_ready(call())
        seconds = time_fastest_call(call, seconds=1) / num_trees
        speedup = format_ratio(baseline_seconds / seconds) if baseline_seconds else ""
        print_row(name, format_rate(num_simulations, seconds), speedup)


def report_network(num_games: int = 256, num_simulations: int = 32) -> None:
    """Prints the speed of Gumbel with a residual MLP."""

    def apply_network(params: networks.Params, observations: Array) -> tuple[Array, Array]:
        return jax.lax.map(functools.partial(networks.apply_mlp, params), observations)

    env = envs.ConnectFour()
    key = jax.random.key(0)
    params = networks.init_mlp(_OBSERVATION_SHAPE, env.num_actions)
    search = programs.build_gumbel_search(env, networks.apply_mlp, num_simulations)
    observations = jnp.ones((num_simulations, num_games, *_OBSERVATION_SHAPE))
    measurements = {
        "jmcts": measure_function(search, params, key, programs.init_states(env.init, num_games)),
        "the network alone": measure_function(apply_network, params, observations),
    }
    mctx = import_peer("mctx")
    pgx = import_peer("pgx")
    if mctx and pgx:
        game = pgx.make("connect_four")
        search = programs.build_pgx_gumbel_search(mctx, game, networks.apply_mlp, num_simulations)
        states = programs.init_states(game.init, num_games)
        measurements["mctx + pgx"] = measure_function(search, params, key, states)

    title = f"Connect Four, Gumbel, {num_games} games, {num_simulations} simulations, residual MLP"
    print_table_header(title, "searcher", "simulations/s", "speed-up", "compile s", "peak MB")
    baseline = measurements.get("mctx + pgx")
    for name, measurement in measurements.items():
        print_row(name, *format_measurement(num_games * num_simulations, measurement, baseline))


def format_measurement(
    simulation_count: int, measurement: Measurement, baseline: Measurement | None
) -> list[str]:
    """Returns the cells for one side's rate, speed-up, compile time and peak memory."""
    return [
        format_rate(simulation_count, measurement.seconds),
        format_ratio(baseline.seconds / measurement.seconds) if baseline else "",
        f"{measurement.compile_seconds:.1f}",
        format_megabytes(measurement.peak_bytes),
    ]
