"""The study of ensembles."""

from jmcts.studies import ensemble, problems


def test_disagreement_predicts_mistakes(run_study, solved_positions_path, monkeypatch):
    monkeypatch.setattr(ensemble, "PROBLEMS", {problems.CONNECT_FOUR: None})
    monkeypatch.setattr(ensemble, "TREE_COUNTS", [4])
    rows = run_study("ensemble", "--positions", solved_positions_path, "--simulations", 256)
    assert [row["merge"] for row in rows] == ["visits", "weighted-q", "mean-q", "vote"]
    assert all(0.05 < row["mistakes"]["mean"] < 0.2 for row in rows)
    assert all(row["disagreement_AUC"]["low"] > 0.5 for row in rows)
