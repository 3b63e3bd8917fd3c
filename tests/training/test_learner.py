"""Networks, losses and optimizers, with no self-play."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax, rel_entr

import jmcts
from jmcts import envs, training
from jmcts.training import Batch, Learner
from tests.games import KEY, make_corridor
from tests.training import modules

pytestmark = pytest.mark.compile_bound

ENV = make_corridor(observe=lambda self, state: {"cells": jnp.full(3, 2.0), "time": jnp.int32(0)})
CONFIG = training.Config(batch_size=8)
CELLS = np.random.default_rng(0).normal(3, 2, (8, 3)).astype(np.float32)
BATCH = Batch(
    observation={"cells": CELLS, "time": np.zeros(8, np.int32)},
    value=np.full(8, 2, np.float32),
    policy=np.tile(np.float32([0.25, 0.75]), (8, 1)),
)


class Constant(nn.Module):
    """Its value is its only parameter. `build_output` maps the value [B] to the whole output."""

    build_output: object = lambda value: (jnp.zeros((len(value), 2)), value)

    @nn.compact
    def __call__(self, observations):
        value = self.param("value", nn.initializers.zeros, ())
        return self.build_output(jnp.full(len(observations["time"]), value))


def get_constant(state):
    return state.weights.params["params"]["value"].item()


def run_updates(learner, count, progress=0.0):
    state = learner.init(KEY)
    for _ in range(count):
        state, metrics = learner.update(KEY, state, BATCH, progress)
    return state, metrics


@pytest.mark.jax_versions
@pytest.mark.parametrize("build_network", modules.NORMALIZING_NETWORKS)
def test_batch_norm_and_dropout_follow_the_mode(build_network):
    def report_outputs(outputs, batch):
        normalized = outputs.auxiliary["normalized"]
        metrics = {"square": (normalized**2).mean(), "kept": outputs.auxiliary["kept"].mean()}
        return training.compute_value_loss(outputs, batch), metrics

    network = build_network()
    learner = Learner(ENV, CONFIG, network=network, loss=report_outputs, optimizer=optax.sgd(0.1))
    initial = learner.init(KEY)
    state, metrics = learner.update(KEY, initial, BATCH)
    assert metrics["square"] == pytest.approx(1, abs=1e-3)
    assert 0.4 < metrics["kept"] < 0.6
    assert learner.update(jax.random.key(1), initial, BATCH)[1]["kept"] != metrics["kept"]

    # The momentum is 0, so inference uses the statistics of the last batch.
    assert learner.compute_metrics(state, BATCH)["kept"] == 1
    estimate = learner.evaluator(state).evaluate(KEY, ENV, ENV.init(KEY))
    assert_allclose(estimate.logits, ((2 - CELLS.mean(0)) / CELLS.std(0))[:2], atol=1e-3)
    assert estimate.value[0] == pytest.approx(0.1 * 2 * 2)

    assert jax.tree.all(jax.tree.map(np.array_equal, learner.init(KEY), initial))
    warm = Learner(ENV, CONFIG, network=network, initial_weights=learner.evaluator(state))
    jax.tree.map(assert_array_equal, warm.init(KEY).weights, state.weights)


@pytest.mark.parametrize("build_network", modules.LINEAR_NETWORKS)
def test_a_module_can_supply_the_initial_weights(build_network):
    source = build_network(bias=5.0)
    learner = Learner(ENV, CONFIG, network=build_network(bias=0.0), initial_weights=source)
    evaluator = learner.evaluator(learner.init(KEY))
    assert evaluator.evaluate(KEY, ENV, ENV.init(KEY)).value[0] == 5
    with pytest.raises(ValueError, match=r"\['bias'\] has shape \(2,\), expected \(\)"):
        Learner(ENV, CONFIG, network=source, initial_weights=build_network(bias=np.ones(2)))


@pytest.mark.parametrize("weights", [{"value": 3}, {"params": {"value": np.float64(3)}}])
def test_linen_parameters_can_be_the_initial_weights(weights):
    learner = Learner(ENV, CONFIG, network=Constant(), initial_weights=weights)
    assert get_constant(learner.init(KEY)) == 3


def test_a_linen_module_keeps_any_collection_and_may_sow():
    class Counting(nn.Module):
        @nn.compact
        def __call__(self, observations, is_training):
            count = self.variable("counters", "rows", jnp.zeros, (), jnp.int32)
            self.sow("losses", "cells", observations["cells"])
            if is_training:
                count.value += len(observations["time"])
            return Constant()(observations)

    state, _ = run_updates(Learner(ENV, CONFIG, network=Counting()), 3)
    assert state.weights.params.keys() == {"params", "counters"}
    assert state.weights.params["counters"]["rows"] == 3 * 8


def test_a_value_head_gives_a_value_network():
    config = training.Config(head="value", num_blocks=0, width=4)
    learner = Learner(ENV, config, optimizer=optax.adam(0.05))
    state = learner.fit_scale(learner.init(KEY), np.float32([-300, 300]))
    assert state.weights.scale == 300
    batch = Batch(jax.tree.map(lambda leaf: leaf[None], ENV.observe(None)), value=np.full(1, 200))
    for _ in range(150):
        state, _ = learner.update(KEY, state, batch)
    evaluator = learner.evaluator(state)
    assert isinstance(evaluator, jmcts.ValueNetwork)
    assert evaluator.evaluate(KEY, ENV, ENV.init(KEY)).value[0] == pytest.approx(200, abs=1)


# The loss is (x - 2)^2, from x = 0.
@pytest.mark.jax_versions
@pytest.mark.parametrize(
    ("optimizer", "num_updates", "expected"),
    [
        (optax.sgd(0.25), 2, 1.5),
        (optax.MultiSteps(optax.sgd(0.25), 2), 3, 1),
        (optax.polyak_sgd(), 1, 1),  # a step size of loss / gradient^2 = 1/4
        (optax.chain(optax.sgd(0.25), optax.contrib.reduce_on_plateau()), 2, 1.5),
        (optax.chain(optax.sgd(0.25), optax.scale_by_backtracking_linesearch(3)), 1, 1),
        (optax.lookahead(optax.sgd(0.25), sync_period=2, slow_step_size=0.5), 2, 0.75),
        (optax.contrib.sam(optax.sgd(0.25), optax.sgd(0.25), opaque_mode=True), 1, 1.5),
        (optax.contrib.sophia(0.25, weight_decay=0), 1, 0.25),
    ],
    ids=["sgd", "multi_steps", "polyak", "plateau", "line_search", "lookahead", "sam", "sophia"],
)
def test_a_custom_optimizer_is_applied_as_given(optimizer, num_updates, expected):
    config = training.Config(head="value")
    learner = Learner(ENV, config, network=Constant(lambda value: value), optimizer=optimizer)
    state, _ = run_updates(learner, num_updates, progress=0.9)
    assert get_constant(state) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["adam", "muon", "soap"])
def test_the_default_optimizer_warms_up_and_decays(name):
    """With a constant gradient, Adam's step is the learning rate. For a scalar, all are Adam."""
    config = training.Config(optimizer=name, learning_rate=1e-3, weight_decay=0)
    learner = Learner(ENV, config, network=Constant(), loss=lambda o, b: (-o.value.mean(), {}))
    state, _ = run_updates(learner, 60, progress=0.75)
    expected = 0.25e-3 * sum(min(count / 50, 1) for count in range(1, 61))
    assert get_constant(state) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("scale", [None, 4.0])
def test_the_built_in_losses_equal_their_definitions(scale):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(2, 3))
    raw_q = rng.normal(size=(2, 3, 2))
    mask = np.array([[True, False, True], [False] * 3])  # the second position has no legal action
    batch = Batch(
        observation=None,
        legal=mask,
        value=rng.uniform(-1, 1, (2, 2)),
        policy=np.array([[0.3, 0, 0.7], [0, 0, 0]]),
        q=np.where(mask, rng.uniform(-1, 1, (2, 3)), np.nan),
        visited=mask,
        action=np.array([2, 0]),
    )

    def compute_errors(raw, target):
        if scale:
            return (raw - target / scale) ** 2
        win_probability = (target + 1) / 2
        return -np.log(expit(2 * raw) ** win_probability * expit(-2 * raw) ** (1 - win_probability))

    outputs = training.Outputs(logits, raw_q[:, 0], None, raw_q[:, 0], scale)
    loss, metrics = jax.jit(training.compute_loss)(outputs, batch, 3.0)
    policy_loss = rel_entr([0.3, 0.7], np.exp(log_softmax(logits[0, [0, 2]]))).sum() / 2
    value_loss = compute_errors(raw_q[:, 0], batch.value).mean()
    assert_allclose(
        [metrics["policy_loss"], metrics["value_loss"]], [policy_loss, value_loss], 1e-5
    )
    assert loss == pytest.approx(policy_loss + 3 * value_loss, rel=1e-5)

    outputs = training.Outputs(None, None, raw_q[..., 0], raw_q, scale)
    current_player_loss = compute_errors(raw_q[0, [0, 2], 0], batch.q[0, [0, 2]]).mean()
    opponent_loss = compute_errors(raw_q[[0, 1], [2, 0], 1], batch.value[:, 1]).sum() / 2
    expected = (current_player_loss + opponent_loss) / 2
    assert jax.jit(training.compute_value_loss)(outputs, batch) == pytest.approx(expected, rel=1e-5)


def test_a_symmetry_reorders_the_targets_with_the_board():
    env = envs.TicTacToe()
    cells = np.tile(np.arange(9, dtype=np.float32), (32, 1))
    boards = np.stack([cells, cells], -1).reshape(32, 3, 3, 2)
    batch = Batch(boards, legal=cells == 1, policy=cells, q=-cells, action=np.ones(32, np.int32))
    batch = jax.jit(lambda batch: batch.apply_symmetry(KEY, env))(batch)
    moved_cells = np.asarray(batch.observation)[..., 0].reshape(32, 9)
    assert set(batch.action.tolist()) == {1, 3, 5, 7}
    assert_array_equal(batch.action, np.argmax(moved_cells == 1, axis=1))
    assert_array_equal(batch.legal, moved_cells == 1)
    assert_array_equal([batch.policy, -batch.q], [moved_cells] * 2)


@pytest.mark.parametrize(
    ("options", "batch_changes", "message"),
    [
        ({"network": Constant}, {}, "network is the class Constant"),
        ({"network": len}, {}, "must be a Flax Linen, Flax NNX or Equinox module"),
        (
            {"network": Constant(lambda value: (jnp.zeros((len(value), 5)), value))},
            {},
            r"logits has shape \(8, 5\), expected \(8, 2\)",
        ),
        ({"network": Constant(lambda value: value)}, {}, r'\(8,\), expected \(8, 2\).*"value"'),
        ({"loss": lambda o, b: (o.value, {})}, {}, r"the loss has shape \(8, 1\), expected \(\)"),
        ({"loss": lambda o, b: (0.0, {"v": b.policy})}, {}, r"'v' has shape \(8, 2\), expected"),
        ({"loss": lambda o, b: o.value.sum()}, {}, r"expected \(scalar, \{name: scalar\}\)"),
        ({"optimizer": optax.adam}, {}, "optimizer is a function, which lacks init, update"),
        ({"initial_weights": {"value": np.ones(3)}}, {}, r"'value'\] has shape \(3,\), expected"),
        ({"initial_weights": {"other": 1}}, {}, r"\['value'\] is missing, expected shape \(\)"),
        ({"initial_weights": "runs/old"}, {}, "initial_weights must be an evaluator"),
        ({}, {"policy": np.ones((8, 3))}, r"batch.policy has shape \(8, 3\), expected \(8, 2\)"),
        ({}, {"value": None}, "requires batch.value, got None"),
        ({}, {"extras": {"a": np.ones((7, 2))}}, r"\['a'\] has shape \(7, 2\), expected \(8, 2\)"),
    ],
)
def test_a_wrong_component_or_batch_is_named(options, batch_changes, message):
    options = {"network": Constant()} | options
    with pytest.raises((TypeError, ValueError), match=message):
        Learner(ENV, CONFIG, **options).check_batch(BATCH._replace(**batch_changes))
