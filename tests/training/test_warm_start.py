import dataclasses
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jmcts import envs, training
from jmcts.training import RunError, loop
from jmcts.training.checkpointing import store
from tests.training.helpers import CONFIG, ENV, NUM_ITERATIONS, assert_equal_weights

pytestmark = pytest.mark.compile_bound


class CountingTrainer(training.Trainer):
    """Its iteration only counts, so a run's checkpoints show the state that it started from."""

    @property
    def phases(self):
        return {"learning": self.count_iteration}

    def start_compilation(self):
        return []

    def count_iteration(self, state, progress):
        assert self._is_warm_start
        return state._replace(iteration=state.iteration + 1), {"updates": 1}


@pytest.fixture(autouse=True)
def _skip_training(monkeypatch, _share_trainers, finished_run):
    monkeypatch.setattr(loop, "Trainer", CountingTrainer)


def start_run(run_directory, config=None, env=ENV, iterations=1, **options):
    return training.train(
        env, run_directory, config, iterations=iterations, opponents=(), **options
    )


def read_state(run_directory, iteration, prefix):
    arrays = store.read_item(run_directory, iteration, store.STATE_ITEM).arrays
    return {name: array for name, array in arrays.items() if name.startswith(prefix)}


def test_initial_weights_transfer_to_another_env_and_resume_without_their_source(
    copied_run, tmp_path
):
    class ScaledTicTacToe(envs.TicTacToe):
        def observe(self, state):
            return 2 * super().observe(state)

    env = ScaledTicTacToe()
    run_directory = tmp_path / "run"
    with pytest.raises(RunError, match="another env"):
        start_run(run_directory, env=env, continue_from=copied_run)
    assert not run_directory.exists()

    source = f"{copied_run}@3"
    expected = training.load(source)
    assert_equal_weights(start_run(run_directory, CONFIG, env, initial_weights=source), expected)
    assert read_state(run_directory, 1, "replay-added")["replay-added"] == 0
    shutil.rmtree(copied_run)
    evaluator = start_run(run_directory, CONFIG, env, iterations=2, initial_weights=source)
    assert_equal_weights(evaluator, expected)


def test_the_default_configuration_has_the_architecture_of_the_source(finished_run, tmp_path):
    warm_start = loop.WarmStart.from_options(finished_run, None)
    config = warm_start.create_config(ENV, tmp_path, {"seed": 5})
    assert config == training.preset(ENV, width=8, num_blocks=1, seed=5)
    warm_start = loop.WarmStart.from_options(None, finished_run)
    assert warm_start.create_config(ENV, tmp_path, {}) == CONFIG


@pytest.mark.parametrize(
    ("changes", "keeps_replay"), [({"learning_rate": 0.5}, True), ({"replay_size": 256}, False)]
)
def test_a_continued_run_keeps_the_state_that_its_settings_allow(
    finished_run, tmp_path, caplog, changes, keeps_replay
):
    config = dataclasses.replace(training.load_config(finished_run), **changes)
    evaluator = start_run(tmp_path, config, continue_from=finished_run)
    assert_equal_weights(evaluator, training.load(finished_run))
    assert store.list_iterations(tmp_path) == [1]
    for prefix in ["optimizer_state", *(["replay", "waiting", "games"] if keeps_replay else [])]:
        expected = read_state(finished_run, NUM_ITERATIONS, prefix)
        assert any(map(np.any, expected.values()))
        jax.tree.map(assert_array_equal, read_state(tmp_path, 1, prefix), expected)
    assert (read_state(tmp_path, 1, "replay-added")["replay-added"] > 0) == keeps_replay
    assert ("cannot reuse the games and the replay buffer" in caplog.text) != keeps_replay


def test_weights_of_another_shape_are_rejected_before_anything_is_written(finished_run, tmp_path):
    config = dataclasses.replace(CONFIG, width=9)
    for source in (finished_run, training.load(finished_run)):
        with pytest.raises(ValueError, match=r"has shape \(8,\), expected \(9,\)"):
            start_run(tmp_path / "run", config, initial_weights=source)
    assert not list(tmp_path.iterdir())
