"""The study of parallel schemes."""

import pytest

import jmcts
from jmcts import training
from jmcts.studies import measures, parallel, problems


@pytest.mark.compile_bound
def test_measures_decisions_episodes_and_speed_up(run_study, monkeypatch):
    pytest.importorskip("pgx")
    monkeypatch.setattr(parallel, "PROBLEMS", {"bandit": problems.make_bandit_positions})
    monkeypatch.setattr(parallel, "WORKER_COUNTS", [8])
    monkeypatch.setattr(parallel, "SCHEMES", ["WU-UCT", "VL-UCT hard"])
    monkeypatch.setattr(parallel, "GAMES", ["breakout"])
    monkeypatch.setattr(parallel, "GAME_SCHEMES", [])
    monkeypatch.setattr(parallel, "GAME_MOVES", 15)
    resnet_type = training.ResNet
    monkeypatch.setattr(
        training,
        "ResNet",
        lambda num_actions, width: resnet_type(num_actions, width=4, num_blocks=0),
    )
    timed_calls = []
    measure_speed_up = measures.speed_up

    def record_speed_up(key, search, state):
        ratios = measure_speed_up(key, search, state, num_repeats=2)
        timed_calls.append((search, ratios))
        return ratios

    monkeypatch.setattr(measures, "speed_up", record_speed_up)
    rows = run_study("parallel", "--seeds", 64, "--simulations", 64)
    sequential, wu_uct, hard_loss, game, speed = rows
    assert sequential["excess_regret"]["mean"] == 0
    assert hard_loss["gap"]["low"] > wu_uct["gap"]["high"]
    assert game["score"]["mean"] > 0

    ((search, ratios),) = timed_calls
    assert isinstance(search.evaluator, jmcts.Network)
    assert (search.parallel.num_workers, search.num_simulations) == (8, 64)
    assert (speed["scheme"], speed["workers"]) == ("WU-UCT", 8)
    assert speed["speed_up"]["mean"] == pytest.approx(ratios.mean())
    assert (ratios > 0).all()
