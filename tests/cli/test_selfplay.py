"""`jmcts selfplay`, with a stub in place of the search."""

import json
import signal

import pytest
from numpy.testing import assert_array_equal

from jmcts.cli.env_options import EnvOptions
from jmcts.cli.search_options import SearchOptions
from jmcts.training.datasets.shards import ShardWriter
from tests.training.datasets.helpers import ENV, SETTINGS, StubSearch, get_dataset, read_shards

pytestmark = pytest.mark.compile_bound


@pytest.fixture
def run_selfplay(run_command, monkeypatch, tmp_path):
    monkeypatch.setattr(EnvOptions, "build_env", lambda self: ENV)
    monkeypatch.setattr(SearchOptions, "build_search", lambda self, env: StubSearch(env))
    arguments = ["selfplay", "countdown", "--out", tmp_path / "data", "--positions", 600]
    for name, value in SETTINGS.items():
        arguments += ["--" + name.replace("_", "-"), value]
    return lambda *options: run_command(*arguments, *options)


def test_the_shards_hold_the_positions_of_generate_dataset(run_selfplay, tmp_path):
    exit_status, stdout, stderr = run_selfplay("--shard-size", 250, "--json")
    assert (exit_status, json.loads(stdout)) == (0, {"positions": 600, "shards": 3})
    assert "600/600" in stderr

    exit_status, _, stderr = run_selfplay("--seed", 1)
    assert exit_status == 1
    assert "contains other files" in stderr
    columns = read_shards(tmp_path / "data")
    assert_array_equal(columns["observation/tag"], get_dataset().observation["tag"])
    assert_array_equal(columns["value"], get_dataset().value)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_finished_episodes(run_selfplay, monkeypatch, tmp_path, signal_number):
    write_shard = ShardWriter.write_shard

    def signal_and_write(writer, shard):
        if not writer.shard_count:
            signal.raise_signal(signal_number)
        write_shard(writer, shard)

    monkeypatch.setattr(ShardWriter, "write_shard", signal_and_write)
    try:
        exit_status, _, _ = run_selfplay("--positions", 10**12, "--shard-size", 100)
    except SystemExit as error:
        exit_status = error.code
    assert exit_status == 128 + signal_number
    columns = read_shards(tmp_path / "data")
    assert columns["observation/moves/0"][-1] == columns["observation/moves/1"][-1] - 1
    assert_array_equal(columns["value"][:200], get_dataset().value[:200])


@pytest.mark.parametrize("option", ["--positions", "--shard-size", "--num-games"])
def test_an_invalid_option_is_named_and_nothing_is_written(run_selfplay, tmp_path, option):
    assert run_selfplay(option, 0) == (1, "", f"jmcts: {option} must be at least 1, got 0\n")
    assert not list(tmp_path.iterdir())
