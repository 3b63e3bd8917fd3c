"""`jmcts plan`."""

import json
import time

import jax
import numpy as np
import pytest

from jmcts import MCTS, Stream, envs
from jmcts.cli import plan
from jmcts.cli.moves import parse_moves, replay_moves
from jmcts.strategies.merge import merge_results
from jmcts.utils.validation import MAX_SIMULATIONS
from tests.games import KEY
from tests.oracles import has_line, solve_tic_tac_toe

pytestmark = pytest.mark.compile_bound


@pytest.fixture
def run_plan(run_command):
    """A function from the arguments of `jmcts plan` to its JSON report."""

    def run(*arguments):
        exit_status, stdout, stderr = run_command("plan", *arguments, "--json")
        assert exit_status == 0, stderr
        return json.loads(stdout)

    return run


def test_shows_the_position_and_blocks_a_threat(run_command):
    exit_status, stdout, _ = run_command("plan", "tic-tac-toe", "--moves", "152")
    assert exit_status == 0
    assert "X X .\n. O ." in stdout
    assert "Player 2 to move. Best: 3" in stdout


def test_json_has_visits_values_lines_and_proofs(run_plan):
    report = run_plan("tic-tac-toe", "--moves", "1, 2, 5, 9")
    assert sum(action["visits"] for action in report["actions"]) == report["simulations"] == 1000
    assert (report["solved"], report["value"], report["player"]) == (True, [1, -1], 0)
    assert report["best"] == report["actions"][0]["name"]
    assert report["best"] in ("4", "7")
    assert report["actions"][0]["proof"].startswith("win in ")
    assert all(action["line"][0] == action["name"] for action in report["actions"])
    assert any(len(action["line"]) > 1 for action in report["actions"])


def assert_lines_are_proofs(moves, action_reports):
    """Checks that each proven line of tic-tac-toe is optimal play that ends as its proof says."""
    proven_reports = [report for report in action_reports if report["proof"]]
    assert proven_reports
    for report in proven_reports:
        cells = [int(move) - 1 for move in [*moves, *report["line"]]]
        expected_value = report["value"]
        for index in range(len(moves), len(cells)):
            earlier_cells = cells[:index][::-1]
            position = (frozenset(earlier_cells[1::2]), frozenset(earlier_cells[::2]))
            assert solve_tic_tac_toe(*position)[cells[index]] == expected_value, report
            expected_value = -expected_value
        assert has_line(frozenset(cells[::-2])) or len(cells) == 9, report
        assert report["proof"].endswith(f" in {len(report['line'])}"), report


@pytest.mark.parametrize("moves", ["12", "52", "159", "286", "1358", "91"])
def test_line_of_a_proven_action_is_its_proof(run_plan, moves):
    assert_lines_are_proofs(moves, run_plan("tic-tac-toe", "--moves", moves)["actions"])


def test_ensemble_line_comes_from_the_member_with_the_proof():
    env = envs.TicTacToe()
    states = jax.device_get(replay_moves(env, KEY, [[], parse_moves(env, "159")]))
    state = jax.tree.map(lambda leaf: leaf[1], states)
    solved_result = jax.device_get(MCTS(env, num_simulations=1000).search(KEY, state))
    # The first member selects the same action, but has no proof and no node below its root.
    shallow_result = solved_result._replace(
        proof=jax.tree.map(np.zeros_like, solved_result.proof),
        tree=solved_result.tree._replace(size=np.int32(1)),
    )
    members = jax.tree.map(
        lambda *leaves: np.stack(leaves), shallow_result, solved_result, shallow_result
    )
    merge = jax.jit(merge_results, static_argnums=1)
    result = jax.device_get(merge(members, "visits", Stream.of(KEY)))
    assert_lines_are_proofs("159", plan._build_report(env, state, result)["actions"])


def test_reports_a_finished_game(run_command):
    assert "The game is over." in run_command("plan", "tic-tac-toe", "--moves", "14253")[1]


def test_timed_search_reports_proofs_and_stops_at_its_simulation_limit(run_plan):
    report = run_plan("tic-tac-toe", "--moves", "1259", "--seconds", 600, "--simulations", 1000)
    assert (report["solved"], report["simulations"]) == (True, 1000)
    assert report["actions"][0]["proof"].startswith("win in ")


def test_timed_search_stops_at_its_time_limit(run_plan):
    arguments = ["tests.games:Corridor", "--seconds", 0.5]
    run_plan(*arguments)  # Compiles the search.
    start_time = time.perf_counter()
    report = run_plan(*arguments)
    # The search stops once the remaining time is less than one call takes, so after half at least.
    assert 0.25 < time.perf_counter() - start_time < 10
    assert report["best"] == "2"
    assert report["simulations"] < MAX_SIMULATIONS


def test_searches_an_ensemble_with_workers(run_plan):
    options = "--moves 12121 --trees 3 --merge vote --workers 4 --simulations 200"
    report = run_plan("connect-four", *options.split())
    assert (report["best"], report["simulations"], report["disagreement"]) == ("1", 600, 0)


def test_draws_the_route_and_the_tree_on_a_custom_map(run_command, run_plan, tmp_path):
    map_path = tmp_path / "map.txt"
    map_path.write_text("X.S..G\n")
    tree_path = tmp_path / "tree.dot"
    arguments = ["GridWorld", "--map", map_path, "--slip", 0, "--moves", "Right"]
    exit_status, stdout, _ = run_command("plan", *arguments, "--tree", tree_path)
    assert exit_status == 0
    assert "X . S @ . G" in stdout
    assert "right right terminate" in stdout
    assert "One episode, 2 moves, return +0.810: > >" in stdout
    assert "> > G" in stdout.partition("each cell")[2]
    assert tree_path.read_text().count("shape=box") == 25

    report = run_plan(*arguments)
    assert [step["cell"] for step in report["path"]] == [[0, 3], [0, 4], [0, 5]]
    assert (report["path_return"], report["path_finished"]) == (pytest.approx(0.81), True)
    assert report["policy"][0].endswith("> > G")


@pytest.mark.parametrize(
    ("package", "env_name", "expected_text"),
    [("pgx", "tic_tac_toe", ". . ."), ("gymnax", "MountainCar-v0", "position")],
)
def test_searches_an_adapted_env(run_plan, package, env_name, expected_text):
    pytest.importorskip(package)
    report = run_plan(f"{package}:{env_name}", "--simulations", 20)
    assert expected_text in report["position"]
    assert report["simulations"] == 20
