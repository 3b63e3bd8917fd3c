"""`jmcts eval`."""

import json
import os
import threading

import pytest

from jmcts import backend
from jmcts.cli import devices, evaluate
from tests.cli.test_positions import TABLE


@pytest.fixture
def table_path(tmp_path):
    path = tmp_path / "positions.csv"
    path.write_text(TABLE)
    return path


@pytest.fixture
def run_eval(run_command):
    def run(path, *options):
        arguments = ["connect-four", "--positions", path, "--simulations", 20, "--batch-size", 2]
        return run_command("eval", *arguments, *options)

    return run


@pytest.mark.compile_bound
def test_counts_mistakes_by_set(run_eval, table_path):
    report = json.loads(run_eval(table_path, "--json")[1])
    assert {name: row["mistakes"] for name, row in report["sets"].items()} == {"a": 0, "[b]": 1}
    assert (report["positions"], report["mistake_rate"], report["simulations"]) == (3, 1 / 3, 20)


@pytest.mark.compile_bound
def test_prints_set_names_literally_and_progress_on_stderr(run_eval, table_path):
    _, stdout, stderr = run_eval(table_path)
    assert "[b]" in stdout
    assert "simulations/s" in stdout
    assert "3/3" in stderr


@pytest.mark.compile_bound
def test_reads_a_pipe_once(run_eval, tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    threading.Thread(target=path.write_text, args=(TABLE,), daemon=True).start()
    assert json.loads(run_eval(path, "--json")[1])["positions"] == 3


@pytest.mark.compile_bound
def test_reports_an_invalid_row_before_searching(run_eval, table_path):
    table_path.write_text(TABLE + "a,1111111,0,0,0,0,0,0,0,0")
    expected_error = f"jmcts: {table_path}, line 5: move 7 (1) is not legal\n"
    assert run_eval(table_path) == (1, "", expected_error)


@pytest.mark.parametrize(
    ("name", "simulations", "size_per_device"),
    [("cpu", 100, 250), ("lockstep", 100, 8192), ("lockstep", 2**20, 4), ("cpu", 2**24, 1)],
)
def test_default_batch_size_follows_the_backend(name, simulations, size_per_device):
    with backend.override(name):
        batch_size = evaluate._get_batch_size(None, simulations)
    assert batch_size == size_per_device * devices.count_devices()


def test_uct_is_as_accurate_as_open_spiel(measure_mistake_rate):
    """OpenSpiel makes 7.2% mistakes. The standard deviation over seeds is 0.22 points."""
    assert 0 < measure_mistake_rate() <= 0.072 + 3 * 0.0022
