"""Settings and fixtures for the whole suite."""

import contextlib
import gc
import json
import os
from pathlib import Path

import jax
import pytest

import jmcts.backend

SOLVED_POSITIONS_PATH = Path(__file__).parents[2] / "shared/data/connect4/solved.csv"
# These take the longest per test. Started last, they would leave the other workers idle.
FIRST_PATHS = [
    "training/test_trainer.py",
    "training/test_distributed.py",
    "test_project.py",
    "backend/",
    "search/",
    "studies/",
    "planning/",
    "training/",
]


def set_jax_option(name, value):
    """Sets a JAX option in this process and in the subprocesses that tests start."""
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


def use_backend(name):
    """Overrides the backend only if it differs, as an override is part of `jit`'s cache key."""
    if jmcts.backend.get_backend_name() == name:
        return contextlib.nullcontext()
    return jmcts.backend.override(name)


def pytest_configure(config):
    # Otherwise xdist orders files by their test count, ignoring `pytest_collection_modifyitems`.
    config.option.loadscopereorder = False
    # Several workers share one GPU, and the tolerances assume float32 products, not TF32.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    set_jax_option("jax_default_matmul_precision", "highest")
    # Tracing allocates many long-lived objects, which each collection would traverse again.
    gc.set_threshold(100_000)


def pytest_collection_modifyitems(items):
    def get_rank(item):
        matches = [item.nodeid.startswith(f"tests/{path}") for path in FIRST_PATHS]
        return [*matches, True].index(True)

    items.sort(key=get_rank)


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Applies the `compile_bound` marker to a test and to the fixtures that it sets up."""
    is_compile_bound = item.get_closest_marker("compile_bound") is not None
    set_jax_option("jax_disable_most_optimizations", is_compile_bound)
    return (yield)


@pytest.fixture(scope="session", autouse=True)
def _share_compilation_cache(tmp_path_factory):
    """Shares compiled programs between the workers and subprocesses of this run only."""
    run_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_directory = run_directory.parent
    set_jax_option("jax_compilation_cache_dir", str(run_directory / "compilations"))
    # JAX locks the directory only if it has a size limit.
    set_jax_option("jax_compilation_cache_max_size", 2**32)
    set_jax_option("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(params=["cpu", "lockstep"])
def backend_name(request):
    """Runs the test on each backend, or only in lockstep if the device is an accelerator."""
    if request.param == "cpu" and jmcts.backend.get_default_platform() != "cpu":
        pytest.skip("the default device is not a CPU")
    with use_backend(request.param):
        yield request.param


@pytest.fixture
def cpu_device():
    """Runs the test on the CPU device and the CPU backend, whatever the defaults are."""
    device = jax.devices("cpu")[0]
    is_default = jmcts.backend.get_default_platform() == "cpu"
    with contextlib.nullcontext() if is_default else jax.default_device(device), use_backend("cpu"):
        yield device


@pytest.fixture
def solved_positions_path():
    """The CSV file of solved Connect Four positions. Skips the test if it is absent."""
    if not SOLVED_POSITIONS_PATH.exists():
        pytest.skip("the solved Connect Four positions are not beside the checkout")
    return SOLVED_POSITIONS_PATH


@pytest.fixture
def run_command(capsys):
    """A function that runs `jmcts` in this process, and returns (exit status, stdout, stderr)."""
    from jmcts.cli import main

    def run(*arguments):
        exit_status = main([str(argument) for argument in arguments])
        return exit_status, *capsys.readouterr()

    return run


@pytest.fixture
def measure_mistake_rate(run_command, solved_positions_path):
    """A function from options of `jmcts eval connect-four` to the mistake rate that it reports."""

    def measure(*options):
        arguments = ["eval", "connect-four", "--positions", solved_positions_path, "--json"]
        _, stdout, _ = run_command(*arguments, *options)
        return json.loads(stdout)["mistake_rate"]

    return measure
