"""The loop's decisions, with a simulated clock, trainer and matches."""

import signal
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcts
from jmcts import training
from jmcts.training import description, loop, plots, runner, timing
from jmcts.training.adapters.network import NetworkAdapter
from jmcts.training.checkpointing import store, writer
from jmcts.training.matches import periodic_evaluation
from jmcts.training.matches.timed_match import GameResults
from tests.training.helpers import CONFIG, ENV, read_metrics

ELO_PER_ITERATION = 3


class ImmediateExecutor:
    """Keeps the simulated clock in one thread."""

    def __init__(self, *arguments):
        self.shutdown = lambda: None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


class SimulatedAgent(NamedTuple):
    iteration: float | None = None  # None for an opponent that is not a network
    simulation_budget: int = 0
    compilations: tuple = ()

    def replace_weights(self, weights):
        return self._replace(iteration=float(weights.params["params"]["count"]))

    def limit_simulations(self, simulation_budget):
        return self._replace(simulation_budget=simulation_budget)


class SimulatedMatch:
    """A network gains `ELO_PER_ITERATION`, and any other agent is as strong as the first one."""

    compilations = ()

    def __init__(self, simulation):
        self.simulation = simulation

    def add_agent(self, agent):
        self.simulation.spend("trace")
        return SimulatedAgent()

    def measure_round(self, first, second):
        return self.simulation.durations["match"] * first.simulation_budget / 2 / 10

    def play(self, first, second, *, seed, timeout, is_cancelled):
        kind = "match" if second.iteration is None else "rating"
        duration = self.simulation.durations[kind] * first.simulation_budget / 2
        self.simulation.events.append((kind, min(duration, timeout)))
        if duration > timeout:
            return None
        elo = ELO_PER_ITERATION * (first.iteration - (second.iteration or 0))
        is_win = np.random.default_rng(seed).random((16, 2)) < 1 / (1 + 10 ** (-elo / 400))
        returns = np.where(is_win, 1.0, -1.0)[..., None] * np.array([[1, -1], [-1, 1]])
        return GameResults(returns, np.ones((16, 2), bool), round_count=10)


class CountingState(NamedTuple):
    weights: object
    iteration: jax.Array


class Simulation:
    """The clock and the trainer. `events` lists the kind and the duration of everything done."""

    env = ENV
    config = CONFIG
    mesh = None
    model = NetworkAdapter.from_config(ENV, CONFIG)

    def __init__(self, run_directory):
        self.run_directory = run_directory
        self.durations = {"compile": 4, "trace": 0.5, "save": 0, "rating": 0.1, "match": 0.05}
        self.durations |= {"self-play": 0.75, "learning": 0.25}
        self.phases = {"self_play": self.play_moves, "learning": self.apply_updates}
        self.is_compiled = False
        self.events = []
        self.progress_values = []
        self.first_update = 1

    def monotonic(self):
        return sum(duration for _, duration in self.events)

    def spend(self, kind):
        self.events.append((kind, self.durations[kind]))

    def sum_seconds(self, *kinds):
        return sum(duration for kind, duration in self.events if kind in kinds)

    def init(self, key):
        weights = training.trainer.Weights({"params": {"count": jnp.float32(0)}}, jnp.float32(1))
        return CountingState(weights, jnp.int32(0))

    def start_compilation(self):
        if not self.is_compiled:
            self.spend("compile")
        self.is_compiled = True
        return []

    def play_moves(self, state, progress):
        self.spend("self-play")
        return state, {}

    def apply_updates(self, state, progress):
        self.spend("learning")
        self.progress_values.append(progress)
        iteration = int(state.iteration) + 1
        weights = state.weights._replace(params={"params": {"count": np.float32(iteration)}})
        step_metrics = {"updates": iteration >= self.first_update, "loss": iteration}
        step_metrics["accuracy"] = np.nan if iteration == 1 else 0.5
        return state._replace(weights=weights, iteration=np.int32(iteration)), step_metrics

    def evaluator(self, state):
        return jmcts.Network(self.model, state.weights)

    def shard_state(self, state):
        return state

    def save_checkpoint(self, run_directory, iteration, items, progress):
        self.spend("save")
        (run_directory / f"checkpoints/{iteration}").mkdir(parents=True)
        self.items = {name: store.StoredItem(item, progress) for name, item in items.items()}

    def train(self, **options):
        self.is_compiled = False
        return training.train(ENV, self.run_directory, CONFIG, **options)

    def list_rows_with(self, name):
        return [row["iteration"] for row in read_metrics(self.run_directory) if name in row]


@pytest.fixture
def simulation(tmp_path, monkeypatch):
    simulation = Simulation(tmp_path)
    for module in (loop, runner, periodic_evaluation, timing, writer):
        monkeypatch.setattr(module, "time", simulation)
    monkeypatch.setattr(loop, "Trainer", lambda *arguments, **options: simulation)
    monkeypatch.setattr(loop.size_limits, "check_training_memory", lambda *args, **options: None)
    monkeypatch.setattr(periodic_evaluation, "TimedMatch", lambda *_: SimulatedMatch(simulation))
    monkeypatch.setattr(runner, "ThreadPoolExecutor", ImmediateExecutor)
    monkeypatch.setattr(writer, "ThreadPoolExecutor", ImmediateExecutor)
    monkeypatch.setattr(plots, "import_plotting", lambda: None)
    monkeypatch.setattr(plots, "save_plot", lambda *arguments: None)
    monkeypatch.setattr(store, "save_checkpoint", simulation.save_checkpoint)
    monkeypatch.setattr(store, "read_item", lambda run, iteration, name: simulation.items[name])
    monkeypatch.setattr(description, "record_env_probes", lambda env: {})
    monkeypatch.setattr(loop.compatibility, "require_same_env", lambda *arguments: None)
    return simulation


@pytest.mark.parametrize(
    ("durations", "min_rating_count", "has_score"),
    [
        ({}, 15, True),
        ({"rating": 0.6, "match": 0.5}, 6, True),
        ({"match": 10_000}, 15, False),
        ({"rating": 10_000, "match": 10_000}, 0, False),
        ({"self-play": 25}, 6, True),
        ({"save": 1}, 15, True),
        ({"compile": 90, "trace": 20}, 0, False),
    ],
)
def test_the_time_budget_holds_and_overhead_is_under_five_percent(
    simulation, caplog, durations, min_rating_count, has_score
):
    simulation.durations |= durations
    simulation.train(minutes=4)
    assert 200 < simulation.monotonic() <= 240
    assert simulation.sum_seconds("trace", "rating", "match", "save") < 0.05 * 240
    last_iteration = len(simulation.progress_values)
    assert store.list_iterations(simulation.run_directory)[-1] == last_iteration
    assert len(simulation.list_rows_with("elo")) >= min_rating_count
    assert (last_iteration in simulation.list_rows_with("elo")) == (min_rating_count > 0)
    assert (last_iteration in simulation.list_rows_with("score")) == has_score
    assert ("no score was logged against uct" in caplog.text) != has_score
    assert 0.4 < max(simulation.progress_values) < 1

    event_count = len(simulation.events)
    simulation.train(minutes=4)
    assert len(simulation.events) == event_count


@pytest.mark.parametrize(("save_seconds", "expected_count"), [(0.1, 20), (2, 4)])
def test_slow_checkpoints_are_spaced_out_and_the_last_fits_the_budget(
    simulation, save_seconds, expected_count
):
    simulation.durations |= {"save": save_seconds, "self-play": 2.75}
    simulation.train(minutes=10, opponents=())
    saved_count = len(store.list_iterations(simulation.run_directory))
    assert saved_count == pytest.approx(expected_count, abs=1)
    assert simulation.monotonic() <= 600


def test_training_continues_during_a_default_checkpoint(simulation, monkeypatch):
    has_continued = threading.Event()

    def save_when_continued(run_directory, iteration, items, progress):
        assert has_continued.wait(timeout=30)
        simulation.save_checkpoint(run_directory, iteration, items, progress)

    def signal_progress(metrics, evaluator):
        if metrics["iteration"] == 35:
            has_continued.set()

    monkeypatch.setattr(writer, "ThreadPoolExecutor", ThreadPoolExecutor)
    monkeypatch.setattr(store, "save_checkpoint", save_when_continued)
    simulation.train(iterations=40, opponents=(), callbacks=signal_progress)
    first_iteration, last_iteration = store.list_iterations(simulation.run_directory)
    assert first_iteration < 35 < last_iteration == 40


def test_a_failure_in_the_background_stops_the_run(simulation, monkeypatch):
    def raise_disk_full(*arguments):
        raise training.RunError("the disk is full")

    monkeypatch.setattr(store, "save_checkpoint", raise_disk_full)
    with pytest.raises(training.RunError, match="the disk is full; no checkpoint had been saved"):
        simulation.train(iterations=100)
    assert len(simulation.progress_values) < 35


def test_the_time_breakdown_is_exact_and_survives_resuming(simulation):
    simulation.durations["save"] = 0.2
    simulation.train(iterations=40, seconds_spent=3)
    simulation.train(iterations=50, seconds_spent=2)
    row = read_metrics(simulation.run_directory)[-1]
    expected = {
        "compilation_seconds": simulation.sum_seconds("compile", "trace"),
        "self_play_seconds": 50 * 0.75,
        "learning_seconds": 50 * 0.25,
        "evaluation_seconds": simulation.sum_seconds("rating", "match"),
        "saving_seconds": simulation.sum_seconds("save"),
        "other_seconds": 5,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=0.01)


def test_ratings_follow_the_true_strength_across_a_resume(simulation):
    simulation.train(iterations=200)
    simulation.train(iterations=400)
    rows = [row for row in read_metrics(simulation.run_directory) if "elo" in row]
    assert rows[-1]["iteration"] == 400
    for row in rows:
        half_width = row["elo_upper"] - row["elo"]
        assert half_width < 300
        assert abs(row["elo"] - ELO_PER_ITERATION * row["iteration"]) < 2 * half_width
    # The opponent was beaten long before, so only the final evaluations played it.
    assert [index for index in simulation.list_rows_with("score") if index > 330] == [400]
    assert len(list(simulation.run_directory.glob("ratings/*"))) < 10


@pytest.mark.parametrize(("match_seconds", "expected"), [(0.05, 4), (0.5, 2)])
def test_a_slow_opponent_is_played_with_fewer_simulations(simulation, match_seconds, expected):
    simulation.durations["match"] = match_seconds
    simulation.train(minutes=4)
    simulation.durations["match"] = 0.01
    simulation.train(minutes=5)
    rows = read_metrics(simulation.run_directory)
    assert {row["simulations"] for row in rows if "score" in row} == {expected}


def test_an_endless_match_is_bounded_under_an_iteration_budget(simulation):
    simulation.durations |= {"rating": 10_000, "match": 10_000}
    simulation.train(iterations=100)
    assert simulation.sum_seconds("rating", "match") <= 20 + 0.05 * simulation.monotonic()


def test_a_time_budget_that_ends_before_any_update_is_an_error(simulation):
    simulation.first_update = 1000
    with pytest.raises(training.RunError, match="before the first update"):
        simulation.train(minutes=0.5)
    assert simulation.monotonic() <= 30
    assert not simulation.list_rows_with("loss")
    assert store.list_iterations(simulation.run_directory)


def test_checkpoints_and_evaluations_follow_their_own_intervals(simulation):
    simulation.durations |= {"rating": 20, "match": 20}
    simulation.train(iterations=10, save_seconds=1e6, save_iterations=4, evaluate_iterations=3)
    assert simulation.list_rows_with("score") == [3, 6, 9, 10]
    assert store.list_iterations(simulation.run_directory) == [4, 8, 10]


def test_a_row_averages_the_iterations_with_updates(simulation):
    simulation.durations |= {"compile": 0, "self-play": 0.05, "learning": 0.05}
    simulation.first_update = 3
    simulation.train(iterations=5, opponents=())
    (row,) = read_metrics(simulation.run_directory)
    row = {name: value for name, value in row.items() if not name.endswith("_seconds")}
    assert row == {"iteration": 5, "seconds": pytest.approx(0.5), "loss": 4, "accuracy": 0.5}


def test_callbacks_see_each_iteration_add_metrics_and_stop_the_run(simulation):
    calls = []

    def add_count(metrics, evaluator):
        return {"count": evaluator.params.params["params"]["count"]}

    def stop_on_score(metrics, evaluator):
        calls.append((metrics["iteration"], metrics["loss"], metrics["count"]))
        metrics["double"] = 2 * metrics["count"]
        if "score" in metrics:
            raise training.StopTraining

    simulation.train(iterations=100, evaluate_iterations=3, callbacks=[add_count, stop_on_score])
    assert calls == [(1, 1, 1), (2, 2, 2), (3, 3, 3)]
    assert [row["double"] for row in read_metrics(simulation.run_directory)] == [2, 4, 6]
    assert simulation.list_rows_with("accuracy") == [2, 3]
    assert store.list_iterations(simulation.run_directory) == [3]


@pytest.mark.parametrize(
    ("callback", "error_type", "message"),
    [
        (lambda metrics, evaluator: metrics["missing"], KeyError, "missing"),
        (lambda metrics, evaluator: True, TypeError, "raise training.StopTraining"),
        (lambda metrics, evaluator: {"q": np.ones(2)}, TypeError, "must be numbers.*'q'"),
        (lambda metrics, evaluator: {"iteration": 7}, ValueError, "must not change"),
    ],
)
def test_a_failing_callback_loses_no_work(simulation, callback, error_type, message):
    with pytest.raises(error_type, match=message):
        simulation.train(iterations=5, callbacks=callback)
    assert store.list_iterations(simulation.run_directory) == [1]


def test_sigterm_saves_calls_the_previous_handler_and_exits_with_143(simulation):
    def terminate_twice(metrics, evaluator):
        if metrics["iteration"] == 2:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)

    saved_iterations = []

    def record_checkpoints(signal_number, frame):
        saved_iterations.append(store.list_iterations(simulation.run_directory))

    original_handler = signal.signal(signal.SIGTERM, record_checkpoints)
    try:
        with pytest.raises(SystemExit) as exit_info:
            simulation.train(iterations=5, evaluate_iterations=4, callbacks=terminate_twice)
    finally:
        assert signal.signal(signal.SIGTERM, original_handler) is record_checkpoints
    assert (exit_info.value.code, saved_iterations) == (143, [[2]])
    assert not simulation.sum_seconds("rating", "match")
