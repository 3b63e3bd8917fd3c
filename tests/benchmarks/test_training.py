"""The `strength` section and the training cases of the `gpu` section."""

import itertools
import json
import math
import shlex
import types

import pytest

from benchmarks import commands, gpu, strength
from benchmarks.gpu import training_cases
from benchmarks.gpu.worker import DeviceInfo
from benchmarks.selection import CaseSelectionError
from jmcts import training
from jmcts.training.faults import FAULT_MESSAGES


@pytest.fixture
def events(monkeypatch):
    """Replaces the commands and the worker pool with fakes, and records their calls in order."""
    recorded_events = []
    mistake_rates = iter([0.03, 0.01, 0.08])

    def run_jmcts(directory, command):
        recorded_events.append(shlex.split(command))
        if command.startswith("train"):
            return types.SimpleNamespace(seconds=121, stdout='{"moves": 5000}')
        rate = next(mistake_rates)
        report = {"mistake_rate": rate, "sets": {"hard": {"mistake_rate": 2 * rate}}}
        return types.SimpleNamespace(stdout=json.dumps(report))

    class FakePool(gpu.WorkerPool):
        def __enter__(self):
            return self

        def __exit__(self, *exception_info):
            recorded_events.append("pool closed")

        def get_device_info(self):
            return DeviceInfo("gpu", "H100", "0.12.2")

    monkeypatch.setattr(strength, "run_jmcts", run_jmcts)
    monkeypatch.setattr(gpu, "WorkerPool", FakePool)
    return recorded_events


def test_strength_prints_each_seed_and_the_median(events, tmp_path, capsys):
    path = tmp_path / "solved positions.csv"
    strength.report_strength(path, [4, 5, 6], 0.5, ["--line-length", "0"], ["--solver", "off"])
    assert events[2][-6:] == ["--seed", "5", "--minutes", "0.5", "--line-length", "0"]
    assert events[3][-4:] == ["--positions", str(path), "--solver", "off"]
    report = capsys.readouterr().out
    assert "| Run | Seconds | Moves | hard | All |" in report
    assert "| Seed 5 | 121 | 5,000 | 2.00 | 1.00 |" in report
    assert "| Median | 121 | 5,000 | 6.00 | 3.00 |" in report


def test_connect_four_trains_with_defaults_after_the_pool_has_closed(events, tmp_path, capsys):
    output_path = tmp_path / "results.jsonl"
    gpu.run_section("training/conn", output_path=output_path, solved_positions=tmp_path)
    assert events[0] == "pool closed"
    assert shlex.join(events[1]) == "train connect-four --out run --json --minutes 2"
    assert "--rule puct --simulations 600" in shlex.join(events[2])
    assert "| training/connect_four | 3.00% mistakes | 0.50% mistakes |" in capsys.readouterr().out
    assert json.loads(output_path.read_text())["value"] == 0.03


def test_connect_four_alone_requires_positions(events):
    with pytest.raises(CaseSelectionError, match="requires --positions"):
        gpu.run_section("training/conn")


def test_a_failed_command_is_reported_with_its_message(events, monkeypatch, tmp_path, capsys):
    def run_failing_command(directory, command):
        return commands._run_python(directory, "-c", "raise SystemExit('out of' + ' memory')")

    monkeypatch.setattr(strength, "run_jmcts", run_failing_command)
    (result,) = gpu.run_section("training/conn", solved_positions=tmp_path)
    assert "exited with status 1" in result.error
    assert "| failed | 0.50% mistakes | out of memory |" in capsys.readouterr().out


def test_throughput_covers_only_iterations_with_updates(monkeypatch):
    pytest.importorskip("pgx")
    configs = []
    clock = types.SimpleNamespace(seconds=0.0)
    # The seconds and the updates of each iteration. The first that has updates is a warm-up too.
    iterations = itertools.chain([(60, 0), (1, 0), (9, 1)], itertools.repeat((2, 1)))

    class FakeTrainer:
        def __init__(self, env, config):
            configs.append(config)

        def init(self, key):
            return None

        def step(self, state):
            seconds, update_count = next(iterations)
            clock.seconds += seconds
            return state, {"updates": update_count, **dict.fromkeys(FAULT_MESSAGES, 0)}

    monkeypatch.setattr(training, "Trainer", FakeTrainer)
    fake_time = types.SimpleNamespace(perf_counter=lambda: clock.seconds)
    monkeypatch.setattr(training_cases, "time", fake_time)
    settings = {"num_games": 1024, "num_moves": 128, "batch_size": 4096, "replay_size": 2**17}
    measurement = training_cases.measure_throughput(settings | {"num_simulations": 128}, 5)
    assert configs[0].num_updates == 256  # turbozero's epoch
    assert measurement.value == 1024 * 128 * 128 / 2


@pytest.mark.slow
def test_the_training_cases_run_at_small_sizes(monkeypatch, tmp_path):
    pytest.importorskip("pgx")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    path = tmp_path / "positions.csv"
    # Every move draws in the first position. In the second, the move that wins is labelled a loss.
    path.write_text("moves,c1,c2,c3,c4,c5,c6,c7\n44,0,0,0,0,0,0,0\n121212,-1,1,1,1,1,1,1\n")
    mistakes, throughput = gpu.run_section("training/", worker_count=1, solved_positions=path)
    assert (mistakes.error, throughput.error) == (None, None)
    assert mistakes.measurement.value == 0.5
    assert 0 < throughput.measurement.value < math.inf
