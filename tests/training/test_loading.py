import json

import pytest

from jmcts import envs, training
from jmcts.training import RunError
from tests.games import KEY
from tests.training.helpers import ENV, assert_equal_weights, edit_description, evaluate_state

pytestmark = pytest.mark.compile_bound


def test_a_missing_run_or_checkpoint_is_named(finished_run, tmp_path):
    with pytest.raises(RunError, match="is not a jmcts run"):
        training.load(tmp_path)
    with pytest.raises(RunError, match="has no checkpoint 99"):
        training.load(finished_run, iteration=99)


def test_a_suffix_names_a_checkpoint_unless_it_is_part_of_the_directory(finished_run, copied_run):
    expected = training.load(finished_run, iteration=3)
    assert_equal_weights(training.load(f"{finished_run}@3"), expected)
    with pytest.raises(ValueError, match="names checkpoint 3, but iteration=4"):
        training.load(f"{finished_run}@3", iteration=4)
    renamed_run = copied_run.rename(copied_run.with_name("run@1"))
    assert_equal_weights(training.load(renamed_run), training.load(finished_run))
    assert_equal_weights(training.load(f"{renamed_run}@3"), expected)


def test_another_env_is_rejected(finished_run):
    evaluator = training.load(finished_run, env=ENV)
    other_env = envs.ConnectFour()
    with pytest.raises(RunError, match="trained on another env: name is 'TicTacToe'"):
        training.load(finished_run, env=other_env)
    with pytest.raises(ValueError, match="the network was trained on"):
        evaluate_state(evaluator, other_env, other_env.init(KEY))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "has format version 3, expected at most 2"),
        ({"env": {}}, r"run\.json is damaged"),
        ({"config": {"unknown_setting": 1}}, r"run\.json is damaged"),
    ],
)
def test_an_unreadable_description_is_rejected(copied_run, changes, message):
    edit_description(copied_run, **changes)
    with pytest.raises(RunError, match=message):
        training.load(copied_run)


def test_a_module_for_a_built_in_run_must_equal_its_network(finished_run):
    network = training.MLP(9, width=8, num_blocks=1, line_length=3, name="custom")
    evaluator = training.load(finished_run, network=network)
    assert evaluator.apply.module is network
    assert_equal_weights(evaluator, training.load(finished_run))
    with pytest.raises(
        RunError, match=r"another network: the weight .* has shape \(8,\) in the run"
    ):
        training.load(finished_run, network=network.clone(width=9))


def test_damaged_probes_do_not_make_the_weights_unusable(copied_run, caplog):
    (copied_run / "probes.npz").write_bytes(b"PK")
    training.load(copied_run, env=ENV)
    assert "probes.npz is damaged" in caplog.text


def test_commands_accept_a_run_or_one_of_its_checkpoints(finished_run, run_command):
    _, stdout, _ = run_command("plan", "tic-tac-toe", "--moves", "1425", "--run", finished_run)
    assert "Best: 3" in stdout
    agents = (f"{finished_run}@1", "random")
    _, stdout, _ = run_command("match", "tic-tac-toe", *agents, "--simulations", 2, "--json")
    report = json.loads(stdout)
    assert report["wins"] + report["draws"] + report["losses"] == 200
