"""pgx's Othello and Go through the adapter, beside mctx on pgx with the same small network."""

from collections.abc import Sequence
from types import ModuleType
from typing import cast

import jax

from benchmarks import programs
from benchmarks.connect_four import format_measurement
from benchmarks.markdown import print_row, print_table_header
from benchmarks.networks import ApplyFn, perturb_params
from benchmarks.timing import Measurement, import_peer, measure_function
from jmcts import envs, training

_MAX_OPENING_MOVES = 20
_SECONDS_PER_SIDE = 4


def report_pgx_games(
    game_names: Sequence[str] = ("othello", "go_9x9"),
    num_games: int = 256,
    num_simulations: int = 32,
) -> None:
    """Prints the speed of Gumbel on each game, if mctx and pgx are installed."""
    mctx = import_peer("mctx")
    if not (mctx and import_peer("pgx")):
        return
    title = f"Gumbel, {num_games} games, {num_simulations} simulations, residual MLP"
    print_table_header(
        title, "game", "searcher", "simulations/s", "speed-up", "compile s", "peak MB"
    )
    for game_name in game_names:
        measurements = _measure_game(mctx, game_name, num_games, num_simulations)
        baseline = measurements["mctx"]
        for side, measurement in measurements.items():
            cells = format_measurement(num_games * num_simulations, measurement, baseline)
            print_row(game_name, side, *cells)


def _measure_game(
    mctx: ModuleType, game_name: str, num_games: int, num_simulations: int
) -> dict[str, Measurement]:
    env = envs.from_pgx(game_name)
    key = jax.random.key(0)
    states = jax.jit(lambda key: training.openings(env, key, num_games, _MAX_OPENING_MOVES))(key)
    pgx_states = states.replace(observation=jax.jit(jax.vmap(env.observe))(states))
    module = training.MLP(env.num_actions)
    apply = cast(ApplyFn, module.apply)
    params = perturb_params(key, module.init(key, pgx_states.observation))
    mctx_search = programs.build_pgx_gumbel_search(mctx, env.game, apply, num_simulations)
    jmcts_search = programs.build_gumbel_search(env, apply, num_simulations)
    model_loop = programs.build_pgx_model_loop(env.game, apply, num_simulations)
    return {
        side: measure_function(function, params, key, root_states, seconds=_SECONDS_PER_SIDE)
        for side, function, root_states in (
            ("mctx", mctx_search, pgx_states),
            ("jmcts", jmcts_search, states),
            ("env and network alone", model_loop, pgx_states),
        )
    }
