"""Which device and backend a command uses."""

import io
import os
import subprocess
import sys

import jax
import pytest

from jmcts import backend
from jmcts.cli import devices
from jmcts.cli.devices import MIN_ACCELERATOR_TREES, choose_platform

pytestmark = pytest.mark.compile_bound

ENV_NAME = "tests.games:Corridor"


@pytest.mark.parametrize(
    ("default_platform", "tree_count", "uses_network", "is_cpu_available", "expected"),
    [
        ("gpu", 1, False, True, "cpu"),
        ("tpu", MIN_ACCELERATOR_TREES - 1, False, True, "cpu"),
        ("gpu", MIN_ACCELERATOR_TREES, False, True, "gpu"),
        ("tpu", 1, True, True, "tpu"),
        ("gpu", 1, False, False, "gpu"),
        ("cpu", MIN_ACCELERATOR_TREES, True, True, "cpu"),
    ],
)
def test_choose_platform(default_platform, tree_count, uses_network, is_cpu_available, expected):
    platform = choose_platform(
        default_platform,
        tree_count=tree_count,
        uses_network=uses_network,
        is_cpu_available=is_cpu_available,
    )
    assert platform == expected


@pytest.fixture
def _report_gpu_as_default(monkeypatch):
    """Makes JAX report one GPU as its default, although nothing can be placed on it."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "device_count", lambda platform: 1)


@pytest.fixture
def command_arguments(tmp_path, monkeypatch):
    """The arguments of a small search for each command, with text that its output must have."""
    table_path = tmp_path / "positions.csv"
    table_path.write_text("moves,c1,c2\n1,0,1\n2,0,1\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("hint\n2\n2\n2\n"))
    return {
        "plan": ([], "Best: 2"),
        "play": ([], "The search would play 2"),
        "eval": (["--positions", table_path, "--json"], '"positions": 2, "mistakes": 0'),
        "match": (["uct", "random", "--games", 2], " 0 lost"),
    }


@pytest.mark.usefixtures("_report_gpu_as_default")
@pytest.mark.parametrize("command", ["plan", "play", "eval", "match"])
def test_small_rollout_search_moves_to_the_cpu_and_keeps_a_backend_override(
    run_command, command_arguments, command
):
    options, expected_output = command_arguments[command]
    with backend.override("lockstep"):
        _, stdout, stderr = run_command(command, ENV_NAME, *options, "--simulations", 20)
    assert expected_output in stdout
    assert "Device" not in stdout
    assert "cpu (lockstep backend); the gpu is slower for rollouts" in stderr.splitlines()[0]
    assert backend.get_default_platform() == "gpu"


@pytest.mark.parametrize(
    ("arguments", "tree_count", "uses_network"),
    [
        ("plan pig --trees 3", 3, False),
        ("play pig --run runs/pig", 1, True),
        ("match pig uct random --games 10 --trees 3", 30, False),
        ("match pig random runs/pig --games 10", 10, True),
        ("eval pig --positions positions.csv --trees 3", 15, False),
        ("eval pig --positions positions.csv --batch-size 2", 2, False),
        ("study gridworld", 1, False),
        ("study ensemble", 256, False),
    ],
)
def test_command_describes_its_workload(
    run_command, monkeypatch, tmp_path, arguments, tree_count, uses_network
):
    workloads = []

    def record_and_interrupt(**workload):
        workloads.append(workload)
        raise KeyboardInterrupt

    monkeypatch.setattr(devices, "use_fastest_device", record_and_interrupt)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "positions.csv").write_text("moves,c1,c2\n" + "1,0,0\n" * 5)
    run_command(*arguments.split())
    assert workloads == [{"tree_count": tree_count, "uses_network": uses_network}]


@pytest.mark.usefixtures("_report_gpu_as_default")
def test_accelerator_is_kept_if_jax_has_no_cpu(monkeypatch):
    def reject_platform(platform):
        raise RuntimeError(f"Unknown backend {platform}")

    monkeypatch.setattr(jax, "devices", reject_platform)
    with devices.use_fastest_device(tree_count=1, uses_network=False):
        assert backend.get_default_platform() == "gpu"


def test_mesh_and_device_line_follow_the_environment_variables():
    script = (
        "from jmcts.cli import devices\n"
        "for max_device_count in (0, 2, 9):\n"
        "    devices.print_device(devices.make_mesh(max_device_count))\n"
    )
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3", "JMCTS_BACKEND": "lockstep"}
    process = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=True,
    )
    assert process.stdout == ""
    assert process.stderr.splitlines()[-3:] == [
        "Device: cpu (lockstep backend)",
        "Device: 2 x cpu (lockstep backend)",
        "Device: 3 x cpu (lockstep backend)",
    ]
