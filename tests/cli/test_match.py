"""`jmcts match`."""

import itertools
import json
import math

import pytest

from jmcts import MCTS, Reusing, training
from jmcts.cli import match


def build_network(env):
    return f"network for {env.num_actions} actions"


@pytest.mark.parametrize(
    ("agents", "option", "expected"),
    [
        ("custom built-in", "--network", ["network for 2 actions", None]),
        ("custom custom", "--network", ["network for 2 actions"] * 2),
        ("built-in custom", "--second-network", [None, "network for 2 actions"]),
    ],
)
def test_passes_the_network_to_the_runs_that_need_it(
    run_command, monkeypatch, agents, option, expected
):
    networks = []

    def stop_command(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(match, "has_custom_network", lambda run: run.name == "custom")
    monkeypatch.setattr(training, "load", lambda run, env, network: networks.append(network))
    monkeypatch.setattr(training, "match", stop_command)
    exit_status, _, _ = run_command(
        "match", "pig", *agents.split(), option, f"{__name__}:build_network"
    )
    assert (exit_status, networks) == (130, expected)


def test_passes_each_agent_its_options_and_prints_infinite_elo_as_null(run_command, monkeypatch):
    calls = []

    def record_match(key, env, first, second, **options):
        calls.append((first, second, options))
        return training.Match(6, 0, 0, 0, 1.0, (0.6, 1.0), math.inf, (70.0, math.inf), (1.0, -1.0))

    monkeypatch.setattr(training, "match", record_match)
    options = "--simulations 5 --second-simulations 7 --reuse second --games 6 --opening-moves 1"
    report = json.loads(run_command("match", "pig", "uct", "UCT", *options.split(), "--json")[1])
    assert (report["elo"], report["elo_interval"]) == (None, [70, None])
    ((first, second, match_options),) = calls
    assert (type(first), first.num_simulations) == (MCTS, 5)
    assert (type(second), second.num_simulations) == (Reusing, 7)
    assert (match_options["num_games"], match_options["max_opening_moves"]) == (6, 1)
    assert run_command("match", "pig", "uct", "random")[1].splitlines() == [
        "uct against random: 6 won, 0 drawn, 0 lost",
        "Score 100.0% (95% interval 60.0% to 100.0%)",
        "Elo +inf (95% interval +70 to +inf)",
        "Mean returns +1.000 and -1.000",
    ]


@pytest.mark.compile_bound
def test_three_agents_play_a_round_robin(run_command):
    arguments = ["match", "tic-tac-toe", "random", "random", "random", "--games", 20]
    report = json.loads(run_command(*arguments, "--json")[1])
    names = ["random", "random #2", "random #3"]
    pairs = [(match["first"], match["second"]) for match in report["matches"]]
    assert pairs == list(itertools.combinations(names, 2))
    header, _, *rows = run_command(*arguments)[1].strip().splitlines()
    assert header.split() == ["Agent", "Elo", "95%", "interval", "Score", "Won", "Drawn", "Lost"]
    for row, standing in zip(rows, report["standings"], strict=True):
        assert row.strip().startswith(standing["name"])
        assert f"{standing['elo']:+.0f}" in row.split()
        assert standing["wins"] + standing["draws"] + standing["losses"] == 40
