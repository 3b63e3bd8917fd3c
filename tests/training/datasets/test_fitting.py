"""`train(dataset=...)`."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from jmcts import envs, training
from jmcts.training.datasets.shards import ShardWriter
from jmcts.training.datasets.trainer import DatasetTrainer
from tests.games import KEY, Corridor, make_corridor
from tests.processes import run_in_subprocess
from tests.training.datasets.helpers import ENV, get_dataset, make_countdown, select_rows
from tests.training.helpers import assert_equal_weights, read_files, read_metrics

pytestmark = pytest.mark.compile_bound

CONFIG = training.Config(width=16, num_blocks=0, batch_size=32, num_updates=40, learning_rate=0.03)
OBSERVATION = np.linspace(-1, 1, 200)[:, None]
IS_POSITIVE = OBSERVATION[:, 0] > 0
ARRAYS = {
    "observation": OBSERVATION,
    "value": 1000 * OBSERVATION[:, 0],
    "policy": np.eye(2)[IS_POSITIVE.astype(int)],
    "q": OBSERVATION * [5, np.nan],
    "visited": np.tile([True, False], (200, 1)),
}


def fit_network(run_directory, dataset=ARRAYS, env=None, config=CONFIG, **options):
    options = {"iterations": 4, "opponents": (), "save_iterations": 1} | options
    return training.train(env or Corridor(), run_directory, config, dataset=dataset, **options)


def run_iterations(trainer, iteration_count=4):
    state = trainer.init(KEY)
    for iteration in range(iteration_count):
        state, metrics = trainer.step(state, iteration / iteration_count)
    return trainer.evaluator(state), metrics


def predict_outputs(evaluator, observations=OBSERVATION):
    return jax.jit(evaluator.apply.apply_inference)(evaluator.params, observations)


@pytest.fixture(scope="module")
def fitted_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("fitted_run")
    fit_network(run_directory)
    return run_directory


def test_a_run_learns_the_policy_and_large_values_and_loads(fitted_run):
    outputs = predict_outputs(training.load(fitted_run, env=Corridor()))
    assert_allclose(outputs.value[:, 0], ARRAYS["value"], atol=100)
    assert np.mean(outputs.logits.argmax(-1) == IS_POSITIVE) > 0.95
    first_row, *_, last_row = read_metrics(fitted_run)
    assert last_row["held_out_value_loss"] < first_row["held_out_value_loss"] / 2
    assert "moves" not in last_row


def test_an_interrupted_run_resumes_exactly_from_the_same_rows_in_a_file(fitted_run, tmp_path):
    def stop_training(metrics, evaluator):
        raise training.StopTraining

    fit_network(tmp_path / "run", callbacks=stop_training)
    assert len(read_metrics(tmp_path / "run")) == 1
    np.savez_compressed(tmp_path / "data.npz", **ARRAYS)
    evaluator = fit_network(tmp_path / "run", tmp_path / "data.npz")
    assert_equal_weights(evaluator, training.load(fitted_run))


@pytest.mark.parametrize(
    "options",
    [
        {"dataset": ARRAYS | {"value": np.append(ARRAYS["value"][:-1], 0)}},
        {"dataset": None},
        {"held_out_fraction": 0.5},
    ],
    ids=["one value", "self-play", "split"],
)
def test_a_run_refuses_other_data(fitted_run, tmp_path, options):
    run_directory = shutil.copytree(fitted_run, tmp_path / "run")
    files = read_files(run_directory)
    with pytest.raises(training.RunError, match="another configuration: dataset is"):
        fit_network(run_directory, iterations=5, **options)
    assert read_files(run_directory) == files


def test_a_q_head_learns_only_the_visited_actions():
    trainer = DatasetTrainer(Corridor(), dataclasses.replace(CONFIG, head="q"), ARRAYS)
    evaluator, _ = run_iterations(trainer)
    q = predict_outputs(evaluator).q
    assert_allclose(q[:, 0], ARRAYS["q"][:, 0], atol=0.5)
    assert not q[:, 1].any()


def test_held_out_episodes_are_measured_and_never_trained_on():
    # Each of the two episodes has its own target for the same observation.
    episodes = np.arange(200) // 100
    arrays = {"observation": np.ones((200, 1)), "value": 2 * episodes - 1, "episode": episodes}
    config = dataclasses.replace(CONFIG, head="value")
    evaluator, metrics = run_iterations(DatasetTrainer(Corridor(), config, arrays))
    prediction = abs(predict_outputs(evaluator, np.ones((1, 1))).value.item())
    assert prediction == pytest.approx(1, abs=0.02)
    assert metrics["value_loss"] < 1e-3
    assert metrics["held_out_value_loss"] == pytest.approx((1 + prediction) ** 2, rel=1e-4)


@pytest.mark.parametrize("extras", [None, {"copy": (OBSERVATION,)}], ids=["no extras", "extras"])
def test_symmetries_are_applied_unless_there_are_extras(extras):
    def mirror_observation(self, key, observation):
        return -observation, np.array([1, 0])

    def measure_batch(outputs, batch):
        metrics = {
            "mirrored": np.mean(batch.observation[:, 0] * batch.value[:, 0] < 0),
            "consistent": np.mean((batch.observation[:, 0] > 0) == batch.policy[:, 1]),
        }
        if extras:
            metrics["consistent"] *= (batch.extras["copy"][0] == batch.observation).all()
        return outputs.value.mean(), metrics

    trainer = DatasetTrainer(
        make_corridor(symmetric=mirror_observation),
        CONFIG,
        training.Batch(**ARRAYS, extras=extras),
        held_out_fraction=0,
        loss=measure_batch,
    )
    _, metrics = run_iterations(trainer, 1)
    assert (metrics["mirrored"], metrics["consistent"]) == (extras is None, 1)
    assert "held_out_loss" not in metrics


def test_shards_with_pytree_observations_equal_the_dataset_in_memory(tmp_path):
    for name, rows in (("first", slice(250)), ("second", slice(250, None))):
        ShardWriter(tmp_path / name).write_shard(select_rows(get_dataset(), rows))
    in_memory, in_files = (
        DatasetTrainer(ENV, CONFIG, dataset)
        for dataset in (get_dataset(), [tmp_path / "first", str(tmp_path / "second")])
    )
    assert in_memory.dataset_description == in_files.dataset_description
    (batch,) = in_files._held_out_batches
    position, length = batch.observation["moves"]
    assert_array_equal(batch.value.min(-1), 0.5 ** (length - position - 1))


def replace_entry(name, index, value):
    array = ARRAYS[name].copy()
    array[index] = value
    return {name: array}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observation": np.zeros((200, 3))}, "observation has shape (200, 3), expected (200, 1)"),
        ({"policy": ARRAYS["policy"][:9]}, "policy has shape (9, 2), expected (200, 2)"),
        ({"value": np.float32(1)}, "value has shape (), expected (200, 1)"),
        ({"visited": np.ones((200, 2))}, "visited has dtype float64, expected bool"),
        ({"extras": np.full(200, "a")}, "extras has dtype <U1"),
        ({"observation": None}, "lacks observation, of shape (N, 1); it has"),
        ({"values": ARRAYS["value"]}, "has the unknown array 'values'"),
        (replace_entry("value", 150, np.nan), "value[150] is nan, expected a finite float32"),
        (replace_entry("observation", 7, 1e300), "observation[7, 0] is 1.e+300, expected a finite"),
        (replace_entry("q", (3, 0), np.inf), "q[3, 0] is inf"),
        (replace_entry("policy", 5, [3, 1]), "policy[5] is [3. 1.], expected probabilities"),
        (replace_entry("policy", 5, [2, -1]), "policy[5, 1] is -1., expected a probability"),
        ({"legal": ARRAYS["visited"]}, "policy[100, 1] is 1., expected 0 for an illegal action"),
        ({"action": np.arange(200)}, "action[2] is 2, expected an index from 0 to 1"),
        ({"action": np.full(200, 2**32)}, "action[0] is 4294967296, expected a value in the range"),
        ({name: array[:0] for name, array in ARRAYS.items()}, "has no positions"),
    ],
)
def test_a_bad_array_is_named_before_anything_is_written(tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr(DatasetTrainer, "_check_loss", lambda self: None)  # saves its tracing
    arrays = {name: array for name, array in (ARRAYS | changes).items() if array is not None}
    np.savez(tmp_path / "data.npz", **arrays)
    for dataset, origin in ((arrays, "dataset"), (tmp_path, str(tmp_path / "data.npz"))):
        with pytest.raises((ValueError, TypeError)) as error:
            fit_network(tmp_path / "run", dataset)
        assert str(error.value).startswith(origin)
        assert message in str(error.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": ARRAYS | {"policy": None}}, r"lacks policy, of shape \(N, 2\).*head='q'"),
        ({"dataset": [ARRAYS, ARRAYS | {"q": None}]}, r"dataset\[1\] lacks q"),
        ({"dataset": [ARRAYS | {"q": None}, ARRAYS]}, r"dataset\[1\] has q"),
        ({"dataset": (OBSERVATION, ARRAYS["value"])}, "a dict of arrays"),
        ({"dataset": "missing"}, "dataset missing does not exist"),
        ({"dataset": "."}, r"contains no \.npz file"),
        ({"dataset": "gs://bucket/data"}, "dataset must be a local path"),
        ({"search": jmcts.MCTS}, "targets and search apply to self-play"),
        ({"held_out_fraction": 1}, "held_out_fraction must be below 1"),
        ({"config": dataclasses.replace(CONFIG, bounded=True)}, r"value\[0\] is -1000.*bounded"),
    ],
)
def test_bad_options_are_rejected(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        fit_network("run", **options)
    assert not list(tmp_path.iterdir())


def test_data_from_another_env_with_the_same_shapes_is_rejected(tmp_path):
    ShardWriter(tmp_path / "data").write_shard(get_dataset())
    for dataset in (get_dataset(), tmp_path / "data"):
        with pytest.raises(ValueError, match=r"another env: its reward is 1\.0, expected 2\.0"):
            fit_network(tmp_path / "run", dataset, make_countdown(reward=2.0))
    with pytest.raises(ValueError, match=r"000\.npz .* is 'Countdown', expected 'Pig'"):
        fit_network(tmp_path / "run", tmp_path / "data", envs.Pig())


def compare_meshes():
    (expected, expected_metrics), (actual, metrics) = (
        run_iterations(DatasetTrainer(Corridor(), CONFIG, ARRAYS, mesh=mesh), 1)
        for mesh in (None, jax.make_mesh((2,), ("batch",)))
    )
    jax.tree.map(lambda *means: assert_allclose(*means, rtol=1e-3), metrics, expected_metrics)
    jax.tree.map(lambda *leaves: assert_allclose(*leaves, atol=1e-3), actual, expected)


@pytest.mark.slow
def test_two_devices_fit_the_same_network_as_one():
    run_in_subprocess(compare_meshes, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
