"""The options and output of `jmcts train`. The tests of `training` cover the training itself."""

import json

import pytest

from jmcts import envs, training

METRICS = {
    "iteration": 3,
    "seconds": 2.0,
    "moves_per_second": 1500.0,
    "loss": 1.25,
    "score": 0.75,
    "elo": 120.0,
    "elo_lower": 80.0,
    "elo_upper": 160.0,
    "compilation_seconds": 0.5,
    "self_play_seconds": 1.5,
}


@pytest.fixture
def train_calls(monkeypatch):
    """Replaces `training.train` by a function that reports `METRICS` and records its arguments."""
    calls = []

    def record_train(env, out, config, *, report, **options):
        calls.append({"config": config, **options})
        report(METRICS)

    monkeypatch.setattr(training, "train", record_train)
    return calls


def test_options_override_the_preset(run_command, train_calls, tmp_path):
    options = "--players 3 --width 24 --zero-sum False --iterations 3 --json"
    _, stdout, stderr = run_command("train", "pig", "--out", tmp_path, *options.split())
    (call,) = train_calls
    assert call["config"] == training.preset(envs.Pig(num_players=3), width=24, zero_sum=False)
    assert (call["iterations"], call["minutes"]) == (3, None)
    assert json.loads(stdout) == METRICS
    assert stderr.startswith("Device: ")
    assert "1,500 moves/s  loss 1.250  Elo +120 +/- 40  75% against UCT" in stderr


def test_default_budget_is_ten_minutes(run_command, train_calls, tmp_path):
    exit_status, stdout, stderr = run_command("train", "pig", "--out", tmp_path)
    assert (exit_status, stdout) == (0, f"Saved in {tmp_path}\n")
    assert stderr.endswith("Time: compilation 0.5 s (25.0%), self-play 1.5 s (75.0%)\n")
    assert (train_calls[0]["iterations"], train_calls[0]["minutes"]) == (None, 10)


def test_interrupt_exits_with_130(run_command, monkeypatch, tmp_path):
    def interrupt_training(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(training, "train", interrupt_training)
    exit_status, stdout, stderr = run_command("train", "pig", "--out", tmp_path)
    assert (exit_status, stdout) == (130, "")
    assert "The same command resumes" in stderr


def test_intervals_and_opponents_are_passed_on(run_command, train_calls, tmp_path):
    options = "--save-iterations 5 --evaluate-seconds 9 --opponents random runs/old@3"
    _, _, stderr = run_command("train", "pig", "--out", tmp_path, *options.split())
    (call,) = train_calls
    assert (call["save_iterations"], call["evaluate_seconds"]) == (5, 9)
    assert call["opponents"] == ("random", "runs/old@3")
    assert "75% against random" in stderr


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("train pig --out gs://bucket/run", "--out"),
        ("study gridworld --out=s3://bucket/results", "--out"),
        ("plan pig --tree gs://bucket/tree.dot", "--tree"),
        ("match pig --games=2 gs://bucket/run uct", "each file and directory"),
    ],
)
def test_every_command_rejects_a_url(run_command, monkeypatch, tmp_path, command, name):
    monkeypatch.chdir(tmp_path)
    exit_status, _, stderr = run_command(*command.split())
    assert exit_status == 1
    assert stderr.startswith(f"jmcts: {name} must be a local path")
    assert not list(tmp_path.iterdir())


def build_network(num_actions, width=3):
    return training.MLP(num_actions, width=width)


def build_search(env, evaluator):
    return env, evaluator


def test_components_are_imported(run_command, train_calls, tmp_path):
    options = (
        f"--network {__name__}:build_network --search {__name__}:build_search "
        "--optimizer optax:identity --loss jmcts.training:compute_loss --callbacks builtins:print"
    )
    assert run_command("train", "pig", "--out", tmp_path, *options.split())[0] == 0
    (call,) = train_calls
    assert call["config"] == training.preset(envs.Pig())
    assert call["network"] == training.MLP(2, width=3)
    assert call["search"]("evaluator") == (envs.Pig(), "evaluator")
    assert (call["loss"], call["callbacks"]) == (training.compute_loss, [print])
    assert call["optimizer"].update(1, ()) == (1, ())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train pig --out run --network cnn", "--network must be one of"),
        (
            "train pig --out run --network flax.linen:Dense",
            "missing a required argument: 'features'",
        ),
        ("train pig --out run --loss losses", "--loss must be MODULE:NAME"),
        ("train pig --out run --continue-from missing", "missing is not a jmcts run"),
        ("plan pig --network flax.linen:Dense", "--network needs --run"),
        ("match pig uct uct --network flax.linen:Dense", "--network needs an agent"),
    ],
)
def test_an_invalid_component_is_named(run_command, monkeypatch, tmp_path, command, message):
    monkeypatch.chdir(tmp_path)
    exit_status, _, stderr = run_command(*command.split())
    assert exit_status == 1
    assert message in stderr


def test_dataset_options_are_passed_on(run_command, train_calls, tmp_path):
    arguments = ["train", "pig", "--out", tmp_path, "--held-out-fraction", 0.2]
    assert run_command(*arguments)[2] == "jmcts: --held-out-fraction requires --dataset\n"
    run_command(*arguments, "--dataset", tmp_path / "first", tmp_path / "second")
    (call,) = train_calls
    assert call["dataset"] == (tmp_path / "first", tmp_path / "second")
    assert call["held_out_fraction"] == 0.2
