"""Fixtures for the tests of whole studies."""

import json

import pytest


@pytest.fixture
def run_study(run_command, tmp_path):
    """A function that runs `jmcts study`, checks the output files, and returns the rows."""

    def run(name, *options):
        exit_status, stdout, stderr = run_command(
            "study", name, *options, "--out", tmp_path, "--json"
        )
        assert exit_status == 0, stderr
        assert stderr.startswith("Device: ")
        report = json.loads(stdout)
        assert report == json.loads((tmp_path / f"{name}.json").read_text())
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return report["rows"]

    return run
