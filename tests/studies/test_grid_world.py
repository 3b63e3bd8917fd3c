"""The grid world study."""

import pytest

from jmcts.studies import grid_world


@pytest.mark.compile_bound
def test_exact_q_reaches_the_goal(run_study, run_command, tmp_path, monkeypatch):
    method_name = "rollout 5, perfect Q"
    monkeypatch.setattr(grid_world, "METHODS", {method_name: grid_world.METHODS[method_name]})
    monkeypatch.setattr(grid_world, "SLIP_PROBABILITIES", [0.0])
    (row,) = run_study("gridworld", "--seeds", 8)
    assert row["success"]["mean"] == 1
    assert 0.4 < row["return"]["mean"] <= 0.9**5 + 1e-6
    assert row["simulations"]["mean"] == 50 * row["moves"]["mean"]
    assert method_name in (tmp_path / "gridworld.md").read_text()
    assert "slip: 0.0" in run_command("study", "gridworld", "--seeds", 8, "--out", tmp_path)[1]
