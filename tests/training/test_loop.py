"""`train` loses no work to crashes, full disks, interrupts, damaged files or divergence."""

import dataclasses
import errno
import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jmcts
from jmcts import training
from jmcts.training import RunError
from jmcts.training.checkpointing import store
from jmcts.training.matches.opponents import build_opponents
from tests.training.helpers import (
    CONFIG,
    ENV,
    NUM_ITERATIONS,
    assert_equal_weights,
    get_trainer,
    read_files,
    read_logged_iterations,
    read_metrics,
    train_small_run,
)

pytestmark = pytest.mark.compile_bound

ALL_ITERATIONS = list(range(1, NUM_ITERATIONS + 1))


def test_a_run_writes_metrics_a_plot_and_checkpoints(finished_run):
    assert read_logged_iterations(finished_run) == ALL_ITERATIONS
    row = read_metrics(finished_run)[-1]
    assert set(row) == {
        *("iteration", "seconds", "moves", "moves_per_second", "episodes_per_iteration"),
        *("loss", "policy_loss", "value_loss"),
        *("score", "mean_return", "simulations", "elo", "elo_lower", "elo_upper"),
        *("compilation_seconds", "self_play_seconds", "learning_seconds"),
        *("evaluation_seconds", "saving_seconds", "other_seconds"),
    }
    assert row["elo_lower"] < row["elo"] < row["elo_upper"]
    assert (finished_run / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert store.list_iterations(finished_run) == ALL_ITERATIONS


def test_tensorboard_events_are_written(copied_run):
    pytest.importorskip("tensorboardX")
    train_small_run(copied_run, NUM_ITERATIONS + 1, tensorboard=True)
    event_files = read_files(copied_run / "tensorboard")
    assert any(b"value_loss" in content for content in event_files.values())


def test_resuming_after_a_crash_a_full_disk_and_an_interrupt_is_bit_exact(
    finished_run, tmp_path, monkeypatch
):
    original_directory = tmp_path / "original"
    run_directory = tmp_path / "crashed"

    async def copy_run_and_fail(handler, directory, *arguments, **options):
        # The copy has the files that SIGKILL would leave in the middle of the third save.
        shutil.copytree(original_directory, run_directory)
        raise OSError("killed")

    def fail_in_third_save(metrics, evaluator):
        if metrics["iteration"] == 2:
            patch.setattr(ocp.JsonCheckpointHandler, "async_save", copy_run_and_fail)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="killed"):
        train_small_run(original_directory, callbacks=fail_in_third_save)
    assert store.list_iterations(run_directory) == [1, 2]
    assert list(run_directory.glob("checkpoints/3*"))
    assert read_logged_iterations(run_directory) == [1, 2, 3]
    with (run_directory / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 4, "sec')

    def raise_no_space(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(store, "sync_to_disk", raise_no_space)
        with pytest.raises(RunError, match="the disk is full; checkpoint 2 is intact"):
            train_small_run(run_directory)

    def interrupt_at_iteration_four(row):
        if row["iteration"] == 4:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train_small_run(run_directory, report=interrupt_at_iteration_four)
    assert store.list_iterations(run_directory)[-1] == 4

    assert_equal_weights(train_small_run(run_directory), training.load(finished_run))
    assert read_logged_iterations(run_directory) == ALL_ITERATIONS


def test_a_damaged_checkpoint_is_skipped_and_recomputed(finished_run, copied_run, caplog):
    weights_directory = copied_run / f"checkpoints/{NUM_ITERATIONS}/weights"
    for path, content in read_files(weights_directory).items():
        if path.parent.name == "d":
            path.write_bytes(content[::-1])
    previous_evaluator = training.load(finished_run, iteration=NUM_ITERATIONS - 1)
    assert_equal_weights(training.load(copied_run), previous_evaluator)
    assert f"checkpoint {NUM_ITERATIONS} of {copied_run} is damaged" in caplog.text

    train_small_run(copied_run)
    recomputed_evaluator = training.load(copied_run, iteration=NUM_ITERATIONS)
    assert_equal_weights(recomputed_evaluator, training.load(finished_run))
    assert (copied_run / "checkpoints/damaged/weights").exists()


@pytest.mark.parametrize(
    ("corrupted_field", "message"),
    [("optimizer_state", "the loss diverged"), ("weights", "the search met NaN or infinity")],
)
def test_divergence_stops_the_run_and_is_not_saved(
    copied_run, monkeypatch, corrupted_field, message
):
    trainer = get_trainer()
    original_step = trainer._dispatch_self_play

    def fill_with_nan(leaf):
        return np.full(leaf.shape, np.nan, leaf.dtype) if leaf.dtype == np.float32 else leaf

    def step_from_corrupted_state(state, progress):
        corrupted = jax.tree.map(fill_with_nan, getattr(state, corrupted_field))
        return original_step(state._replace(**{corrupted_field: corrupted}), progress)

    monkeypatch.setattr(trainer, "_dispatch_self_play", step_from_corrupted_state)
    with pytest.raises(RunError, match=f"{message}.*checkpoint {NUM_ITERATIONS} is intact"):
        train_small_run(copied_run, NUM_ITERATIONS + 1)
    assert store.list_iterations(copied_run) == ALL_ITERATIONS


def test_a_run_that_fails_before_its_first_checkpoint_leaves_an_empty_directory(tmp_path):
    with pytest.raises(ValueError, match="line_length is 5, which does not fit"):
        train_small_run(tmp_path, config=dataclasses.replace(CONFIG, line_length=5))
    assert not list(tmp_path.iterdir())


def test_an_expired_time_budget_still_gives_one_update_phase(tmp_path):
    evaluator = training.train(ENV, tmp_path, CONFIG, minutes=1, seconds_spent=60)
    assert store.list_iterations(tmp_path) == [2]
    assert np.any(evaluator.params.params["params"]["heads"]["kernel"])  # initially 0


def test_a_run_with_no_update_fails_logs_no_loss_and_can_be_extended(tmp_path):
    for _ in range(2):
        with pytest.raises(RunError, match="before the first update, so the network is untrained"):
            train_small_run(tmp_path, 1)
    train_small_run(tmp_path, 2)
    assert ["value_loss" in row for row in read_metrics(tmp_path)] == [False, True]


def test_each_opponent_gets_its_own_metrics(copied_run):
    opponents = {"first": "random", "uct": "UCT", "old": f"{copied_run}@2"}
    train_small_run(copied_run, NUM_ITERATIONS + 1, opponents=opponents, evaluate_iterations=1)
    row = read_metrics(copied_run)[-1]
    for suffix in ("", "_uct", "_old"):
        # A win returns 1 and a loss -1.
        assert row[f"mean_return{suffix}"] == pytest.approx(2 * row[f"score{suffix}"] - 1)


def test_opponents_are_built_from_their_names(finished_run):
    agents = build_opponents(ENV, CONFIG, ["random", "UCT", finished_run], None)
    assert isinstance(agents["random"].agent, training.RandomAgent)
    assert isinstance(agents["UCT"].search.evaluator, jmcts.Rollout)
    assert_equal_weights(agents[str(finished_run)].search.evaluator, training.load(finished_run))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opponents": [3]}, "an opponent"),
        ({"opponents": "utc"}, "utc is not a jmcts run"),
        ({"opponents": ["uct", "uct"]}, "distinct names"),
        ({"callbacks": [None]}, "callbacks must be functions"),
        ({"evaluate_iterations": 0}, "evaluate_iterations"),
    ],
)
def test_an_invalid_option_is_rejected_before_anything_is_written(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train_small_run(tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run"), "file:///run"])
def test_a_url_is_rejected(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="out must be a local path"):
        train_small_run(url)
    with pytest.raises(ValueError, match="run must be a local path"):
        training.load(url)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("budget", [{}, {"minutes": 1, "iterations": 1}])
def test_exactly_one_budget_is_required(tmp_path, budget):
    with pytest.raises(ValueError, match="give either minutes or iterations"):
        training.train(ENV, tmp_path, CONFIG, **budget)
