"""Running, resuming and writing a study."""

import json
import threading

import jax
import pytest

from jmcts.studies import intervals, runner
from jmcts.studies.experiments import Experiment, Study


def build_study(measured_sizes, *, seed=0, failing_size=None):
    def make_experiment(size):
        def measure():
            if size == failing_size:
                raise KeyboardInterrupt
            measured_sizes.append(size)
            return {"mean_size": intervals.estimate_mean([size, size])}

        return Experiment({"table": "one", "size": size}, measure)

    experiments = [make_experiment(size) for size in (1, 20, 3000)]
    return Study("demo", {"seed": seed}, experiments, lambda figure, measurements: None)


def test_finished_experiments_survive_an_interrupt_but_not_a_change_of_settings(tmp_path):
    measured_sizes = []
    with pytest.raises(KeyboardInterrupt):
        runner.run_study(build_study(measured_sizes, failing_size=20), tmp_path)
    assert measured_sizes == [1]
    with (tmp_path / "demo.cells.jsonl").open("a") as journal:
        journal.write('\n{"truncated li')

    for _ in range(2):
        measurements = runner.run_study(build_study(measured_sizes), tmp_path)
        assert [m.metrics["mean_size"]["mean"] for m in measurements] == [1, 20, 3000]
        assert measured_sizes == [1, 20, 3000]
    runner.run_study(build_study(measured_sizes, seed=1), tmp_path)
    assert measured_sizes == [1, 20, 3000] * 2


def test_timed_experiments_run_last_and_workers_inherit_the_default_device(tmp_path):
    calls = []

    def make_experiment(name, is_timed):
        def measure():
            calls.append((name, threading.current_thread(), jax.config.jax_default_device))
            return {}

        return Experiment({"table": name}, measure, is_timed)

    study = Study(
        "demo", {}, [make_experiment("timed", True), make_experiment("other", False)], None
    )
    device = jax.devices("cpu")[0]
    with jax.default_device(device):
        measurements = runner.run_study(study, tmp_path)
    assert [measurement.labels["table"] for measurement in measurements] == ["timed", "other"]
    names, threads, default_devices = zip(*calls, strict=True)
    assert names == ("other", "timed")
    assert threads[0] is not threads[1]
    assert default_devices == (device, device)


def test_writes_json_markdown_and_a_plot(tmp_path):
    study = build_study([])
    report = runner.write_results(study, runner.run_study(study, tmp_path), tmp_path)
    assert report == json.loads((tmp_path / "demo.json").read_text())
    assert (report["study"], report["settings"]) == ("demo", {"seed": 0})
    interval = {"mean": 1, "low": 1, "high": 1}
    assert report["rows"][0] == {"table": "one", "size": 1, "mean_size": interval}
    assert (tmp_path / "demo.md").read_text() == (
        "## table: one\n\n"
        "| size | mean size |\n"
        "| --- | --- |\n"
        "| 1 | 1.000 [1.000, 1.000] |\n"
        "| 20 | 20.0 [20.0, 20.0] |\n"
        "| 3000 | 3,000 [3,000, 3,000] |\n"
    )
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
