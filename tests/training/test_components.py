"""How `Trainer` connects its components. A search with no tree keeps compilation short."""

import functools
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from jmcts import envs, training
from jmcts.training import self_play
from jmcts.training.faults import FAULT_MESSAGES
from tests.games import KEY, Corridor, make_corridor
from tests.processes import run_in_subprocess
from tests.training import modules

pytestmark = pytest.mark.compile_bound

TINY_SETTINGS = {
    "width": 4,
    "num_blocks": 0,
    "num_games": 4,
    "num_moves": 2,
    "num_updates": 2,
    "batch_size": 16,
    "replay_size": 16,
    "max_opening_moves": 0,
    "target": "search",
}


class RandomSearch:
    """Plays uniformly at random, and reports the evaluator's value as that of every action."""

    def __init__(self, env, evaluator):
        self.env = env
        self.evaluator = evaluator

    def search_batch(self, key, states):
        values = jax.vmap(lambda state: self.evaluator.evaluate(key, self.env, state).value)(states)
        is_terminal = jax.vmap(self.env.is_terminal)(states)
        legal = jax.vmap(self.env.legal_actions)(states) & ~is_terminal[:, None]
        action = jax.random.categorical(key, jnp.where(legal, 0, -jnp.inf))
        return SimpleNamespace(
            action=jnp.where(legal.any(-1), action, -1),
            policy=legal / jnp.maximum(legal.sum(-1, keepdims=True), 1),
            q=jnp.where(legal, values[:, :1], 0),
            visits=legal.astype(jnp.int32),
            value=jnp.where(legal.any(-1, keepdims=True), values, 0),
            status=jnp.zeros_like(action),
            proof=None,
        )


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def create_trainer(env, settings=None, **options):
    config = training.Config(**TINY_SETTINGS | (settings or {}))
    options.setdefault("search", functools.partial(RandomSearch, env))
    return training.Trainer(env, config, **options)


def run_iterations(trainer, count):
    state = trainer.init(KEY)
    all_metrics = []
    for _ in range(count):
        state, metrics = trainer.step(state)
        all_metrics.append(jax.device_get(metrics))
    return state, all_metrics


def test_the_loss_gets_the_users_targets_as_soon_as_their_episodes_end():
    """Episodes have 5 moves, far fewer than `max_episode_steps`, and iterations have 2."""

    def compute_targets(trajectory):
        ends = trajectory.find_episode_ends()
        return {
            "moves_left": ends - jnp.arange(len(ends)) + 1,
            "final_position": trajectory.next_state["position"][ends],
        }

    def compare_targets(outputs, batch):
        loss, _ = training.compute_loss(outputs, batch)
        length = batch.observation[:, 0] + batch.extras["moves_left"]
        lengths = jnp.stack([length, batch.extras["final_position"]])
        return loss, {"shortest": lengths.min(), "longest": lengths.max()}

    trainer = create_trainer(Corridor(5), loss=compare_targets, targets=compute_targets)
    state, all_metrics = run_iterations(trainer, 12)
    assert [metrics["updates"] for metrics in all_metrics] == [0, 0] + [2] * 10
    for metrics in all_metrics[2:]:
        assert (metrics["shortest"], metrics["longest"]) == (5, 5)
    # The last four of the 24 moves belong to an episode that continues.
    assert state.replay.added == 20
    assert sorted(state.replay.examples.state["position"][0].tolist()) == [1, 2, 3, 4]


@pytest.mark.parametrize("has_symmetric", [False, mark_slow(True)])
def test_the_users_targets_always_match_the_observation(has_symmetric):
    env = envs.TicTacToe()

    def observe_board(trajectory):
        return jax.vmap(env.observe)(trajectory.state)

    def compare_boards(outputs, batch):
        return 0.0, {"difference": jnp.abs(batch.extras - batch.observation).max()}

    observe_board.lookahead = 0
    if has_symmetric:
        observe_board.symmetric = lambda key, board: env.symmetric(key, board)[0]
    trainer = create_trainer(env, loss=compare_boards, targets=observe_board)
    _, [metrics] = run_iterations(trainer, 1)
    assert (metrics["updates"], metrics["difference"]) == (2, 0)


def test_weights_stay_valid_after_a_warm_start_from_them():
    trainer = create_trainer(Corridor(), optimizer=optax.sgd(1.0))
    first_state, _ = run_iterations(trainer, 1)
    evaluator = trainer.evaluator(first_state)
    expected = jax.tree.map(np.array, evaluator.params)
    trainer.step(trainer.init(KEY)._replace(weights=evaluator.params))
    with jax.transfer_guard("disallow"):
        trainer.step(first_state, 0.5)
    jax.tree.map(assert_array_equal, evaluator.params, expected)
    jax.tree.map(assert_array_equal, first_state.weights, expected)


@pytest.mark.parametrize("head", ["q", mark_slow("policy"), mark_slow("value")])
def test_losses_are_finite_if_every_game_starts_finished(head):
    """A start is terminal or has no legal action, and a step from it has a reward of NaN."""
    env = make_corridor(
        init=lambda self, key: {"position": jax.random.choice(key, jnp.array([-1, 3]))},
        legal_actions=lambda self, state: jnp.full(2, state["position"] >= 0),
        step=lambda self, key, state, action: jmcts.Step(state, jnp.full(1, jnp.nan), 1.0),
    )
    trainer = create_trainer(env, {"head": head, "target": "lambda"})
    state, [metrics] = run_iterations(trainer, 1)
    assert metrics["updates"] == 2
    assert np.isfinite(metrics["loss"])
    assert not any(metrics[name] for name in FAULT_MESSAGES)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.weights))


def test_self_play_avoids_finished_start_states():
    env = make_corridor(init=lambda self, key: {"position": jax.random.randint(key, (), 1, 9)})
    states = jax.jit(lambda key: self_play.sample_start_states(env, key, 64, 2))(KEY)
    assert set(states["position"].tolist()) == {1, 2}


@pytest.mark.parametrize(
    ("env", "options", "cause"),
    [
        mark_slow(Corridor(reward=np.inf), {}, "broken_rewards"),
        (
            make_corridor(observe=lambda _, state: 1 / state["position"][None]),
            {},
            "broken_observations",
        ),
        (
            Corridor(),
            {"loss": lambda outputs, batch: (jnp.log(-batch.policy).mean(), {})},
            "broken_losses",
        ),
    ],
    ids=["reward", "observation", "loss"],
)
def test_a_non_finite_loss_is_attributed_to_its_cause(env, options, cause):
    trainer = create_trainer(env, {"target": "n-step", "num_target_steps": 1}, **options)
    _, all_metrics = run_iterations(trainer, 2)
    faults = [name for metrics in all_metrics for name in FAULT_MESSAGES if metrics[name]]
    assert faults[0] == cause


class TimedCorridor(Corridor):
    """Ends at position `length`, or at the time limit of 2 moves. Action 1 advances."""

    def __init__(self, length=2, time_limit=2):
        super().__init__(length)
        self.time_limit = time_limit

    def init(self, key):
        return {"position": jnp.int32(0), "time": jnp.int32(0), "is_over": jnp.bool_(False)}

    def step(self, key, state, action):
        position = state["position"] + action
        time = state["time"] + 1
        is_over = (position >= self.length) | (time >= self.time_limit)
        return jmcts.Step({"position": position, "time": time, "is_over": is_over}, [1.0], 0.5)

    def is_terminal(self, state):
        return state["is_over"]

    def without_time_limit(self):
        return TimedCorridor(self.length, time_limit=2**30)


def test_a_time_limit_truncates_unless_the_step_is_also_terminal():
    env = TimedCorridor()
    search = RandomSearch(env, jmcts.ValueNetwork(lambda _, observation: 7.0))
    config = training.Config(num_moves=2, max_opening_moves=0)

    @jax.jit
    def play():
        games = self_play.SelfPlayState(training.openings(env, KEY, 32, 0), jnp.zeros(32, int))
        return self_play.generate_trajectory(KEY, search, config, games)[:2]

    games, trajectory = jax.device_get(play())
    has_reached_end = trajectory.action.sum(1) == 2
    assert 0 < has_reached_end.sum() < 32
    assert_array_equal(trajectory.ended.T, [np.zeros(32), has_reached_end])
    assert_array_equal(trajectory.cut.T, [np.zeros(32), ~has_reached_end])
    assert not games.states["time"].any()


def test_q_learning_bootstraps_at_a_time_limit():
    """Waiting for ever returns 1 / (1 - 0.5) = 2, and ending the episode returns 1."""
    env = TimedCorridor(length=1)
    learner = training.QLearner(jmcts.MCTS(env), optimizer=optax.adam(0.02))
    episodes = jmcts.run_episodes(KEY, env, training.RandomAgent(), num_episodes=32, max_steps=2)
    learned = learner.pretrain(KEY, learner.init(KEY), episodes)
    estimate = jax.jit(lambda: learner.evaluator(learned).evaluate(KEY, env, env.init(KEY)))()
    assert_allclose(estimate.q, [2, 1], atol=0.05)


def check_batch_statistics_on_two_devices():
    """Each device contributes one row, whose variance alone is 0."""

    def observe(self, state):
        return {"cells": jnp.full(3, state["position"], jnp.float32)}

    def report_variance(outputs, batch):
        return 0.0, {"variance": batch.observation["cells"].var()}

    env = make_corridor(
        10**6,
        init=lambda self, key: {"position": jax.random.randint(key, (), 0, 100)},
        observe=observe,
    )
    mesh = jax.make_mesh((2,), ("devices",))
    trainer = create_trainer(
        env,
        {"batch_size": 2, "num_updates": 1},
        network=modules.LinenNormalizer(),
        loss=report_variance,
        mesh=mesh,
    )
    with jax.set_mesh(mesh):
        state, [metrics] = run_iterations(trainer, 1)
    assert metrics["variance"] > 1
    for shard in state.weights.params["batch_stats"]["BatchNorm_0"]["var"].addressable_shards:
        assert_allclose(shard.data, metrics["variance"], rtol=1e-3)
    assert not {"flax.nnx", "equinox"} & sys.modules.keys()


@pytest.mark.jax_versions
def test_batch_statistics_cover_all_devices_and_linen_imports_no_other_library():
    run_in_subprocess(
        check_batch_statistics_on_two_devices, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2"
    )


@pytest.mark.jax_versions
def test_a_step_traces_under_strict_promotion():
    settings = {"head": "q", "line_length": 3, "target": "lambda"}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        trainer = create_trainer(envs.TicTacToe(), settings, search=None)
        state = jax.eval_shape(trainer.init, KEY)
        assert jax.eval_shape(trainer.step, state)[0] == state


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search": jmcts.MCTS(Corridor())}, "search must be a function from an evaluator"),
        ({"search": lambda evaluator: evaluator}, "result of search is a Network, which lacks"),
        (
            {"targets": lambda trajectory: {"total": trajectory.reward.sum(0)}},
            r"targets\(trajectory\)\['total'\] has shape \(1,\), expected \(2,\)",
        ),
        ({"loss": lambda outputs, batch: (batch.value, {})}, r"shape \(16, 1\), expected \(\)"),
        ({"loss": lambda outputs, batch: (0.0, {"episodes": 1})}, r"metrics \['episodes'\]"),
    ],
)
def test_a_wrong_component_is_refused_by_the_constructor(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_trainer(Corridor(), **options)
