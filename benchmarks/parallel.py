"""What pending simulations and ensembles cost and gain."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

import jmcts
from benchmarks.hashed import HashedGame
from benchmarks.markdown import format_rate, print_row, print_table_header
from benchmarks.networks import perturb_params
from benchmarks.programs import select_action, select_actions
from benchmarks.timing import measure_function
from jmcts import envs, training
from jmcts.utils.pytrees import PyTree


def report_workers(
    worker_count: int = 16,
    num_simulations: int = 512,
    resnet_sizes: Sequence[tuple[int, int]] = ((32, 2), (64, 4)),
) -> None:
    """Prints the speed of one search with each of `resnet_sizes`: channels and blocks."""
    print_table_header(
        f"One Connect Four search, {worker_count} workers",
        "ResNet",
        "the network alone, evaluations/s",
        "WU-UCT",
        "share",
        "one worker",
    )
    env = envs.ConnectFour()
    key = jax.random.key(0)
    state = env.init(key)
    round_count = num_simulations // worker_count
    boards = jax.random.bernoulli(key, 0.3, (round_count, worker_count, 6, 7, 2)) * 1.0
    for width, num_blocks in resnet_sizes:
        module = training.ResNet(env.num_actions, width=width, num_blocks=num_blocks)
        params = perturb_params(key, module.init(key, boards[0]))
        sequential = jmcts.MCTS(
            env,
            rule=jmcts.PUCT(),
            evaluator=jmcts.Network(module.apply, params),
            num_simulations=num_simulations,
        )
        parallel = dataclasses.replace(sequential, parallel=jmcts.WUUCT(worker_count))
        apply_network = functools.partial(_apply_to_batches, module)
        network_seconds = measure_function(apply_network, params, boards).seconds
        parallel_seconds = measure_function(select_action, parallel, key, state).seconds
        sequential_seconds = measure_function(select_action, sequential, key, state).seconds
        print_row(
            f"{width} channels, {num_blocks} blocks",
            format_rate(num_simulations, network_seconds),
            format_rate(num_simulations, parallel_seconds),
            f"{network_seconds / parallel_seconds:.0%}",
            format_rate(num_simulations, sequential_seconds),
        )


def report_ensembles(num_trees: int = 8, num_simulations: int = 800) -> None:
    """Prints the time of an ensemble over that of a batch of as many trees."""
    title = f"An ensemble of {num_trees} beside a batch of {num_trees}"
    print_table_header(title, "model", "time over the batch's")
    key = jax.random.key(0)
    game = HashedGame(7)
    searches = {
        "Connect Four, rollouts": jmcts.MCTS(envs.ConnectFour(), num_simulations=num_simulations),
        "hashed, where only the ensemble adds noise": jmcts.MCTS(
            game, evaluator=jmcts.Network(game.predict), num_simulations=num_simulations
        ),
    }
    for name, mcts in searches.items():
        state = mcts.env.init(key)
        states = jax.tree.map(lambda leaf: jnp.stack([leaf] * num_trees), state)
        ensemble = jmcts.Ensemble(mcts, num_trees)
        ensemble_seconds = measure_function(select_action, ensemble, key, state).seconds
        batch_seconds = measure_function(select_actions, mcts, key, states).seconds
        print_row(name, f"{ensemble_seconds / batch_seconds:.2f}")


def report_parallel() -> None:
    """Prints the tables of the `parallel` section."""
    report_workers()
    report_ensembles()


def _apply_to_batches(module: training.ResNet, params: PyTree, boards: Array) -> PyTree:
    return jax.lax.map(functools.partial(module.apply, params), boards)
