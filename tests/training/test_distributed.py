"""Training in two processes that communicate over this machine's loopback interface."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jmcts import training
from jmcts.training.checkpointing import store
from tests.training.helpers import (
    NUM_ITERATIONS,
    SETTINGS,
    read_logged_iterations,
    train_small_run,
)

pytestmark = pytest.mark.compile_bound

TIMEOUT_SECONDS = 600

TRAIN_ON_TWO_DEVICES = """
import sys
import jax
import numpy as np
from tests.training.helpers import CONFIG, NUM_ITERATIONS, get_trainer

trainer = get_trainer(mesh=jax.make_mesh((2,), ("batch",)))
state = trainer.init(jax.random.key(CONFIG.seed))
for iteration in range(NUM_ITERATIONS):
    state, _ = trainer.step(state, iteration / NUM_ITERATIONS)
np.savez(sys.argv[1], *jax.tree.leaves(state.weights))
"""


@pytest.fixture
def start_python():
    """A function that starts Python on CPU devices. The processes are killed after the test."""
    processes = []

    def start(*arguments, num_devices):
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(num_devices),
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        }
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=subprocess.PIPE,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def start_two_processes(start_python, run_directory):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        port = unused_socket.getsockname()[1]
    arguments = ["-m", "jmcts", "train", "tic-tac-toe", "--out", run_directory, "--json"]
    arguments += ["--iterations", NUM_ITERATIONS, "--save-seconds", 0]
    arguments += ["--coordinator", f"127.0.0.1:{port}", "--num-processes", 2]
    for name, value in SETTINGS.items():
        arguments += ["--" + name.replace("_", "-"), value]
    return [start_python(*arguments, "--process-id", index, num_devices=1) for index in range(2)]


def test_two_processes_resume_after_a_kill_and_equal_one_process_with_two_devices(
    tmp_path, start_python
):
    run_directory = tmp_path / "run"
    primary, secondary = start_two_processes(start_python, run_directory)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not store.list_iterations(run_directory):
        assert primary.poll() is secondary.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.02)
    secondary.kill()
    assert primary.wait(TIMEOUT_SECONDS) != 0
    assert store.list_iterations(run_directory)[-1] < NUM_ITERATIONS

    primary, secondary = start_two_processes(start_python, run_directory)
    stdout, _ = primary.communicate(timeout=TIMEOUT_SECONDS)
    assert json.loads(stdout)["iteration"] == NUM_ITERATIONS
    assert (primary.returncode, secondary.wait(TIMEOUT_SECONDS)) == (0, 0)
    assert read_logged_iterations(run_directory) == list(range(1, NUM_ITERATIONS + 1))

    reference_path = tmp_path / "reference.npz"
    reference = start_python("-c", TRAIN_ON_TWO_DEVICES, reference_path, num_devices=2)
    assert reference.wait(TIMEOUT_SECONDS) == 0
    weights = jax.tree.leaves(training.load(run_directory).params)
    with np.load(reference_path) as expected_weights:
        for actual, expected in zip(weights, expected_weights.values(), strict=True):
            assert_allclose(actual, expected, atol=1e-5)

    # One process with one device can continue the run.
    train_small_run(run_directory, NUM_ITERATIONS + 1)
    assert store.list_iterations(run_directory)[-2:] == [NUM_ITERATIONS, NUM_ITERATIONS + 1]
