"""The small run that the tests of this package share, and functions that inspect runs."""

import functools
import json

import jax
from numpy.testing import assert_array_equal

from jmcts import envs, training
from tests.games import KEY

ENV = envs.TicTacToe()
# Equal to the settings of the stored tic-tac-toe run, so that both use one compiled step.
SETTINGS = {
    "width": 8,
    "num_blocks": 1,
    "num_games": 8,
    "num_simulations": 4,
    "batch_size": 16,
    "replay_size": 128,
    "learning_rate": 0.1,
}
CONFIG = training.preset(ENV, **SETTINGS)
NUM_ITERATIONS = 6


_get_cached_trainer = functools.cache(training.Trainer)


def get_trainer(env=ENV, config=CONFIG, **options):
    """Returns the same `Trainer` for equal hashable arguments, so that its step compiles once."""
    options = {name: value for name, value in sorted(options.items()) if value is not None}
    try:
        hash((env, *options.values()))
    except TypeError:
        return training.Trainer(env, config, **options)
    return _get_cached_trainer(env, config, **options)


def train_small_run(run_directory, iterations=NUM_ITERATIONS, config=CONFIG, **options):
    """Trains on tic-tac-toe, with a checkpoint after every iteration."""
    return training.train(
        ENV, run_directory, config, iterations=iterations, save_seconds=0, **options
    )


def evaluate_state(evaluator, env, state):
    return jax.jit(lambda evaluator, state: evaluator.evaluate(KEY, env, state))(evaluator, state)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_metrics(run_directory):
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def read_logged_iterations(run_directory):
    return [row["iteration"] for row in read_metrics(run_directory)]


def edit_description(run_directory, **changes):
    path = run_directory / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_equal_weights(actual_evaluator, expected_evaluator):
    jax.tree.map(assert_array_equal, actual_evaluator.params, expected_evaluator.params)
