"""A run with the user's env, network, loss and optimizer: what resumes it, and what does not."""

import functools
import shutil
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jmcts
from jmcts import training
from jmcts.training import RunError, loop
from jmcts.training.adapters.network import NetworkAdapter
from jmcts.training.identity.network_probes import compare_network_probes, record_network_probe
from tests.training.helpers import assert_equal_weights, get_trainer, read_files, read_metrics
from tests.training.modules import NORMALIZING_NETWORKS
from tests.training.stubs import PriorSearch

pytestmark = pytest.mark.compile_bound


class Ring:
    """A walk on 4 cells. It counts how often it is traced."""

    num_actions = 2
    num_players = 1

    def __init__(self, rewards=(0.0, 1.0)):
        self.rewards = rewards
        self.trace_count = 0

    def init(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        self.trace_count += 1
        return jmcts.Step((state + action) % 4, jnp.asarray(self.rewards)[action][None], 0.5)

    def legal_actions(self, state):
        return jnp.ones(2, bool)

    def player(self, state):
        return jnp.int32(0)

    def is_terminal(self, state):
        return jnp.bool_(False)

    def observe(self, state):
        return {"cell": jax.nn.one_hot(state, 4)}


class RefactoredRing(Ring):
    def __init__(self):
        self.unit = 1.0

    def step(self, key, state, action):
        return jmcts.Step((state + action) & 3, self.unit * action[None], 0.5)


class LongerStepRing(Ring):
    def step(self, key, state, action):
        return super().step(key, state + (state == 3), action)


class Network(nn.Module):
    activation: Callable = nn.relu
    dropout_rate: float = 0.1

    @nn.compact
    def __call__(self, observations, train):
        features = nn.BatchNorm(not train, momentum=0.5)(nn.Dense(4)(observations["cell"]))
        features = nn.Dropout(self.dropout_rate, deterministic=not train)(features)
        outputs = nn.Dense(3)(self.activation(features))
        return outputs[:, :2], outputs[:, 2]


def compute_loss(outputs, batch):
    return training.compute_value_loss(outputs, batch), {"mean_target": batch.value.mean()}


def build_search(evaluator):
    return PriorSearch(ENV, CONFIG, evaluator)


ENV = Ring()
CONFIG = training.Config(
    num_games=4, num_moves=2, num_updates=2, batch_size=8, replay_size=16, target="search"
)
COMPONENTS = {
    "network": Network(),
    "loss": compute_loss,
    "search": build_search,
    # Its state has a PRNG key.
    "optimizer": optax.chain(optax.add_noise(0.01, 0.5, jax.random.key(0)), optax.sgd(0.1)),
}


def train_run(run_directory, iterations, env=ENV, **changes):
    options = COMPONENTS | changes
    return training.train(
        env, run_directory, CONFIG, iterations=iterations, opponents=(), **options
    )


@pytest.fixture(scope="module")
def custom_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("custom_run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "Trainer", get_trainer)
        train_run(run_directory, 2)
    return run_directory


def test_batch_statistics_and_the_optimizers_key_resume_bit_for_bit(custom_run, tmp_path):
    trainer = get_trainer(ENV, CONFIG, **COMPONENTS)
    state = trainer.init(jax.random.key(CONFIG.seed))
    for _ in range(4):
        state, _ = trainer.step(state)
    run_directory = shutil.copytree(custom_run, tmp_path / "run")
    train_run(run_directory, 4)
    evaluator = training.load(run_directory, network=Network())
    assert_equal_weights(evaluator, trainer.evaluator(state))
    assert np.any(evaluator.params.params["batch_stats"]["BatchNorm_0"]["mean"])
    last_row = read_metrics(run_directory)[-1]
    assert "mean_target" in last_row
    assert "policy_loss" not in last_row


class ThreeCellRing(Ring):
    def observe(self, state):
        return {"cells": jax.nn.one_hot(state, 3)}


@pytest.mark.slow
@pytest.mark.parametrize("build_network", NORMALIZING_NETWORKS)
def test_the_state_of_a_module_of_each_library_is_saved_and_resumed(tmp_path, build_network):
    def train_module(name, iterations):
        env = ThreeCellRing()
        search = functools.partial(PriorSearch, env, CONFIG)
        return train_run(tmp_path / name, iterations, env, network=build_network(), search=search)

    train_module("resumed", 1)
    train_module("resumed", 2)
    evaluator = training.load(tmp_path / "resumed", network=build_network())
    assert_equal_weights(evaluator, train_module("uninterrupted", 2))
    assert len(evaluator.params.params) == 2  # the parameters and the state


def test_a_refactored_env_and_network_are_accepted(custom_run):
    network = type("Renamed", (Network,), {})(lambda x: jnp.maximum(x, 0), dropout_rate=0)
    for env in (Ring(), RefactoredRing()):
        assert training.load(custom_run, env=env, network=network).apply.module is network


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": Ring((0.0, 2.0))}, r"another env: rewards is \[0.0, 1.0\] in run.json"),
        ({"env": LongerStepRing()}, "another env: .*env.step leads to another observation"),
        ({"network": Network(nn.gelu)}, "another network: activation is 'function relu'"),
        ({"network": None}, "trained with a Network; pass it as network="),
    ],
)
def test_another_env_or_network_is_rejected(custom_run, changes, message):
    original_files = read_files(custom_run)
    with pytest.raises(RunError, match=message):
        training.load(custom_run, **{"network": Network()} | changes)
    with pytest.raises(RunError, match=message):
        train_run(custom_run, 3, **changes)
    assert read_files(custom_run) == original_files


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network": Network(dropout_rate=0.5)}, "dropout_rate is 0.1 in run.json, got 0.5"),
        ({"loss": None}, "loss is 'custom' in run.json, got None"),
        ({"optimizer": optax.adam(0.1)}, "the array optimizer_state.* is absent now"),
        ({"initial_weights": "other"}, "initial_weights is None in run.json, got 'other'"),
    ],
)
def test_other_training_components_cannot_resume(custom_run, changes, message):
    with pytest.raises(RunError, match=message):
        train_run(custom_run, 3, **changes)


def test_a_wrong_loss_fails_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match=r"the loss has shape \(8, 1\)"):
        train_run(tmp_path / "run", 2, loss=lambda outputs, batch: (outputs.value, {}))
    assert not list(tmp_path.iterdir())


def test_commands_import_the_env_and_the_network(custom_run, run_command):
    arguments = ["plan", f"{__name__}:Ring", "--run", custom_run, "--simulations", 2]
    assert "--network MODULE:NAME" in run_command(*arguments)[2]
    exit_status, stdout, _ = run_command(*arguments, "--network", f"{__name__}:Network")
    assert (exit_status, "Best: " in stdout) == (0, True)


@pytest.mark.jax_versions
def test_a_network_probe_equals_the_one_that_format_version_2_recorded():
    observation = {"cell": jax.ShapeDtypeStruct((4,), jnp.float32)}
    probe = record_network_probe(NetworkAdapter.from_config(ENV, CONFIG, Network()), observation)
    outputs = {
        "logits": [-0.7575, -0.1041, -0.8493, -0.071, -0.7539, -0.0663, -0.76, -0.0089],
        "values": [-0.0168, 0.006, 0.0065, 0.0421],
    }
    assert not compare_network_probes({"outputs": outputs, "tolerance": 1e-3}, probe), probe
