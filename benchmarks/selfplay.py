"""Self-play with the Connect Four preset's network and budget, beside mctx with pgx."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from benchmarks.markdown import format_rate, format_ratio, print_row, print_table_header
from benchmarks.networks import perturb_params
from benchmarks.timing import import_peer, measure_function
from jmcts import envs, training
from jmcts.training import self_play
from jmcts.training.adapters.network import NetworkAdapter, Weights
from jmcts.utils.pytrees import PyTree

_BASELINE = "mctx + pgx"


def report_throughput(**config_changes: int) -> None:
    """Prints moves per second, with each side sharded over all devices.

    `JAX_NUM_CPU_DEVICES` makes each core a device.
    """
    env = envs.ConnectFour()
    config = training.preset(env, **config_changes)
    key = jax.random.key(0)
    device_count = jax.device_count()
    games_per_device = config.num_games // device_count
    adapter = NetworkAdapter.from_config(env, config)
    params = perturb_params(key, adapter.module.init(key, jnp.ones((1, 6, 7, 2))))

    def play_with_jmcts(params: PyTree, keys: Array) -> self_play.Trajectory:
        states = training.openings(env, keys[0], games_per_device, config.max_opening_moves)
        games = self_play.SelfPlayState(states, jnp.zeros(games_per_device, jnp.int32))
        evaluator = adapter.create_evaluator(Weights(params, jnp.float32(1)))
        search = self_play.build_self_play_search(env, config, evaluator)
        return self_play.generate_trajectory(keys[0], search, config, games)[1]

    def apply_network(params: PyTree, keys: Array) -> PyTree:
        states = training.openings(env, keys[0], games_per_device, config.max_opening_moves)
        boards = jax.vmap(env.observe)(states)
        # Each call has another input, so XLA cannot hoist it out of the loop.
        shifts = jnp.arange(config.num_moves * (config.num_simulations + 1))
        return jax.lax.map(
            lambda shift: adapter.module.apply(params, jnp.roll(boards, shift, 0)), shifts
        )

    def play_with_mctx(params: PyTree, keys: Array) -> PyTree:
        states = peer_training.sample_openings(keys[0], games_per_device)
        return peer_training.play_moves(
            params, keys[0], states, config.num_moves, config.num_simulations
        )[1]

    loops = {"jmcts": play_with_jmcts, "the network alone": apply_network}
    if import_peer("mctx") and import_peer("pgx"):
        from benchmarks import peer_training

        loops[_BASELINE] = play_with_mctx
    keys = jax.random.split(key, device_count)
    durations = {}
    for name, loop in loops.items():
        sharded_loop = jax.shard_map(
            loop,
            mesh=jax.sharding.Mesh(jax.devices(), "games"),
            in_specs=(PartitionSpec(), PartitionSpec("games")),
            out_specs=PartitionSpec("games"),
            check_vma=False,
        )
        durations[name] = measure_function(sharded_loop, params, keys).seconds

    title = f"Connect Four self-play on {device_count} device(s)"
    print_table_header(title, "loop", "moves/s", "speed-up")
    for name, seconds in durations.items():
        speedup = format_ratio(durations[_BASELINE] / seconds) if _BASELINE in durations else ""
        print_row(name, format_rate(config.num_games * config.num_moves, seconds), speedup)
