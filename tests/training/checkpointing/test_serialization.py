"""Runs of every format version load and resume.

The runs in `tests/data/run-v1` were written by jmcts 0.1.0, and must never be regenerated, nor must
the one in `tests/data/run-v2`. `<name>.json` has that version's evaluation after action 0.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jmcts import envs, training
from jmcts.training import self_play
from jmcts.training.checkpointing import serialization, store
from jmcts.training.distributed import ProcessGroup
from tests.games import play_actions
from tests.training.helpers import (
    ENV,
    edit_description,
    evaluate_state,
    get_trainer,
    read_files,
    read_logged_iterations,
)
from tests.training.stubs import PriorSearch

pytestmark = pytest.mark.compile_bound

STORED_RUNS_DIRECTORY = Path(__file__).parents[2] / "data/run-v1"
STORED_ITERATION = 4
ENVS = {
    "tic-tac-toe": ENV,
    "connect-four": envs.ConnectFour(),
    "pig": envs.Pig(3, target=20),
    "gridworld": envs.GridWorld(),
}


@pytest.fixture(params=ENVS)
def run_name(request, monkeypatch):
    """The name of each stored run. Only tic-tac-toe, whose programs other tests share, searches.

    The search reads only the weights and the env states, as `PriorSearch` does.
    """
    if request.param != "tic-tac-toe":
        monkeypatch.setattr(self_play, "build_self_play_search", PriorSearch)
    return request.param


def copy_stored_run(name, destination):
    """Returns the copy's directory and its configuration."""
    run_directory = shutil.copytree(STORED_RUNS_DIRECTORY / name, destination / name)
    return run_directory, training.load_config(run_directory)


def load_without_pickle(name):
    with pytest.MonkeyPatch.context() as patch:
        for attribute in ("load", "loads", "Unpickler"):
            patch.delattr(f"pickle.{attribute}")
        return training.load(STORED_RUNS_DIRECTORY / name, env=ENVS[name])


def test_the_stored_tic_tac_toe_network_gives_its_original_value():
    estimate = evaluate_state(load_without_pickle("tic-tac-toe"), ENV, play_actions(ENV, 4))
    assert estimate.value[0] == pytest.approx(0.105876, abs=1e-5)


@pytest.mark.parametrize("name", ["connect-four", "pig", "gridworld"])
def test_a_stored_network_gives_its_original_estimate(name):
    env = ENVS[name]
    expected = json.loads((STORED_RUNS_DIRECTORY / f"{name}.json").read_text())
    estimate = evaluate_state(load_without_pickle(name), env, play_actions(env, 0))
    assert_allclose(estimate.value, expected["value"], atol=1e-6)
    assert_allclose(estimate.logits, expected["logits"], atol=1e-6)
    assert estimate.q is expected["q"] is None


def test_every_array_of_a_stored_state_is_restored(run_name, tmp_path):
    run_directory, config = copy_stored_run(run_name, tmp_path)
    checkpoint_directory = run_directory / f"checkpoints/{STORED_ITERATION}"
    with ocp.PyTreeCheckpointer() as checkpointer:
        stored_weights = checkpointer.restore(checkpoint_directory / "weights")
        stored_arrays = checkpointer.restore(checkpoint_directory / "state")
    manifest = json.loads((checkpoint_directory / "manifest.json").read_text())

    trainer = get_trainer(ENVS[run_name], config)
    restored = serialization.restore_run_state(run_directory, trainer, ProcessGroup(None))
    assert restored[1:] == (STORED_ITERATION, manifest["seconds"], True)
    state = restored.state._replace(key=jax.random.key_data(restored.state.key))
    jax.tree.map(assert_array_equal, state.weights._asdict(), stored_weights)
    restored_arrays = {
        jax.tree_util.keystr(path, simple=True, separator="-"): leaf
        for path, leaf in jax.tree.leaves_with_path(state._replace(weights=None, max_reward=None))
    }
    assert restored_arrays.keys() == stored_arrays.keys()
    for array_name, stored_array in stored_arrays.items():
        assert_array_equal(restored_arrays[array_name], stored_array, array_name, strict=True)


def test_a_stored_run_resumes(run_name, tmp_path):
    env = ENVS[run_name]
    run_directory, config = copy_stored_run(run_name, tmp_path)
    stored_rows = read_logged_iterations(run_directory)
    stored_kernel = training.load(run_directory).params.params["params"]["Dense_0"]["kernel"]

    evaluator = training.train(
        env, run_directory, config, iterations=STORED_ITERATION + 1, opponents=()
    )
    assert store.list_iterations(run_directory) == [STORED_ITERATION, STORED_ITERATION + 1]
    assert read_logged_iterations(run_directory) == [*stored_rows, STORED_ITERATION + 1]
    kernel = evaluator.params.params["params"]["Dense_0"]["kernel"]
    # Adam moves a weight by about the learning rate per update, times the decay factor 0.2.
    max_change = np.abs(np.asarray(kernel) - np.asarray(stored_kernel)).max()
    assert 0 < max_change < 0.5 * config.num_updates * config.learning_rate

    # The run now has the current format, and its older checkpoint is still readable.
    assert json.loads((run_directory / "run.json").read_text())["format_version"] == 2
    assert (run_directory / "probes.npz").exists()
    older_evaluator = training.load(run_directory, iteration=STORED_ITERATION)
    assert_array_equal(older_evaluator.params.params["params"]["Dense_0"]["kernel"], stored_kernel)


@pytest.mark.parametrize(
    ("name", "env", "message"),
    [
        ("gridworld", envs.GridWorld("...X\n.#.G\nS..."), "layout is"),
        ("pig", envs.Pig(3, target=21), "target is 20 in run.json, got 21"),
        ("tic-tac-toe", type("Renamed", (envs.TicTacToe,), {})(), "name is 'TicTacToe'"),
    ],
)
def test_what_version_1_stores_of_an_env_is_checked(tmp_path, name, env, message):
    run_directory, config = copy_stored_run(name, tmp_path)
    original_files = read_files(run_directory)
    with pytest.raises(training.RunError, match=message):
        training.load(run_directory, env=env)
    if name == "gridworld":
        with pytest.raises(training.RunError, match=message):
            training.train(env, run_directory, config, iterations=STORED_ITERATION + 1)
    assert read_files(run_directory) == original_files


def test_a_custom_network_of_version_1_is_checked_by_name_and_shapes(tmp_path):
    run_directory, _ = copy_stored_run("tic-tac-toe", tmp_path)
    network = training.MLP(9, width=8, num_blocks=1, line_length=3)
    edit_description(run_directory, own_network="MLP")
    assert training.load(run_directory, network=network).apply.module is network
    with pytest.raises(training.RunError, match="trained with a MLP; pass it as network="):
        training.load(run_directory)
    with pytest.raises(training.RunError, match="another network: the weight"):
        training.load(run_directory, network=network.clone(num_blocks=0))
    edit_description(run_directory, own_network="Other")
    with pytest.raises(training.RunError, match="another network: name is 'Other'"):
        training.load(run_directory, network=network)


@pytest.mark.jax_versions
def test_the_stored_run_of_version_2_loads_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(self_play, "build_self_play_search", PriorSearch)
    stored_directory = STORED_RUNS_DIRECTORY.with_name("run-v2")
    run_directory = shutil.copytree(stored_directory / "gridworld", tmp_path / "run")
    env = ENVS["gridworld"]
    expected = json.loads((stored_directory / "gridworld.json").read_text())
    estimate = evaluate_state(training.load(run_directory, env=env), env, play_actions(env, 0))
    assert_allclose(estimate.value, expected["value"], atol=1e-6)
    assert_allclose(estimate.logits, expected["logits"], atol=1e-6)
    config = training.load_config(run_directory)
    training.train(env, run_directory, config, iterations=STORED_ITERATION + 1, opponents=())
    assert store.list_iterations(run_directory) == [STORED_ITERATION, STORED_ITERATION + 1]


def test_a_state_with_another_structure_is_rejected(tmp_path):
    run_directory, _ = copy_stored_run("pig", tmp_path)
    with pytest.raises(training.RunError, match="another network, optimizer or env state"):
        serialization.restore_run_state(run_directory, get_trainer(), ProcessGroup(None))
