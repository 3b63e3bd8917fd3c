"""`generate_dataset`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jmcts
from jmcts import envs, training
from jmcts.training.datasets import generation
from tests.compilation import record_compilations
from tests.games import KEY, make_corridor
from tests.processes import run_in_subprocess
from tests.training.datasets.helpers import (
    DISCOUNT,
    ENV,
    SEARCH_Q,
    SETTINGS,
    StubSearch,
    assert_equal_rows,
    generate_countdown,
    get_dataset,
    make_countdown,
    select_rows,
)

pytestmark = pytest.mark.compile_bound


def test_every_position_has_the_outcome_of_its_episode_for_the_current_player_first():
    dataset = get_dataset()
    position, length = dataset.observation["moves"]
    rewards = 1 + (position[:, None] + np.arange(3)) % 3
    assert len(dataset) == 600
    assert_allclose(dataset.value, DISCOUNT ** (length - position - 1)[:, None] * rewards)
    assert_array_equal(dataset.player, position % 3)
    assert (dataset.legal == [True, True, False]).all()
    assert (dataset.visited == dataset.legal).all()
    assert (dataset.policy == [0.5, 0.5, 0]).all()
    assert (dataset.q == [SEARCH_Q, SEARCH_Q, 0]).all()
    assert set(dataset.action) == {0, 1}


def test_episodes_are_whole_consecutive_and_numbered():
    dataset = get_dataset()
    position, length = dataset.observation["moves"]
    is_last = (position == length - 1)[:-1]
    assert_array_equal(position, [0, *np.where(is_last, 0, position[:-1] + 1)])
    assert_array_equal(dataset.episode, [0, *np.cumsum(is_last)])
    assert_array_equal(np.diff(dataset.observation["tag"]) != 0, is_last)


def test_short_episodes_are_not_favoured():
    # 40 positions are fewer than the short episodes that end before any long one does.
    lengths = []
    for seed in range(40):
        dataset = training.generate_dataset(
            jax.random.key(seed), StubSearch(ENV), num_positions=40, **SETTINGS
        )
        position, length = dataset.observation["moves"]
        lengths += length[position == 0].tolist()
    assert np.mean(np.equal(lengths, 1)) == pytest.approx(0.5, abs=0.1)


def test_parts_do_not_change_the_positions_and_an_early_stop_keeps_whole_episodes():
    generator = generation.DatasetGenerator(KEY, StubSearch(ENV), 600, None, SETTINGS)
    parts = list(generator.generate_parts(7))
    assert [len(part) for part in parts] == [7] * 85 + [5]
    assert_equal_rows(jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts), get_dataset())

    (part,) = generator.generate_parts(None, lambda move_count: move_count < 500)
    position, length = part.observation["moves"]
    assert 100 <= len(part) < 600
    assert position[-1] == length[-1] - 1
    assert_equal_rows(part, select_rows(get_dataset(), slice(len(part))))


def test_new_values_compile_only_the_observation():
    get_dataset()
    with record_compilations() as compilations:
        dataset = generate_countdown(500, make_countdown((2, 9), reward=5.0), q=1.0)
    assert len(compilations) <= 1
    assert dataset.value.max() == 7


def test_a_truncated_episode_bootstraps_from_the_search():
    dataset = generate_countdown(40, make_countdown((100, 100)))
    position, _ = dataset.observation["moves"]
    assert_array_equal(position, np.arange(40) % 16)
    assert_allclose(dataset.value[:, 0], SEARCH_Q * DISCOUNT ** (15 - position))


def test_an_endless_episode_is_played_only_as_far_as_its_targets_require(monkeypatch):
    play_moves = generation._play_moves
    move_counts = []

    def count_moves(*arguments):
        results = play_moves(*arguments)
        move_counts.append(results[2].action.size)
        return results

    monkeypatch.setattr(generation, "_play_moves", count_moves)
    dataset = training.generate_dataset(
        KEY,
        StubSearch(make_countdown((2**30, 2**30))),
        num_positions=23,
        target="n-step",
        num_target_steps=3,
        max_episode_steps=10**9,
    )
    assert_allclose(dataset.value, np.full((23, 3), SEARCH_Q * DISCOUNT**3))
    assert sum(move_counts) == 32


def test_episodes_that_start_finished_are_skipped():
    dataset = generate_countdown(50, make_countdown((0, 2)))
    assert_array_equal(dataset.observation["moves"][0], np.arange(50) % 2)
    with pytest.raises(ValueError, match="no position to search"):
        generate_countdown(50, make_countdown((0, 0)))


def test_rollout_search_labels_varied_tic_tac_toe_positions():
    search = jmcts.MCTS(envs.TicTacToe(), num_simulations=20)
    dataset = training.generate_dataset(KEY, search, num_positions=300)
    boards = dataset.observation.reshape(300, 9, 2)
    assert_array_equal(dataset.legal, boards.sum(-1) == 0)
    is_first = np.diff(dataset.episode, prepend=-1) != 0
    assert len(np.unique(boards[is_first], axis=0)) > is_first.sum() / 2

    lines = np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 4, 8], [2, 4, 6]])
    lines = np.concatenate([lines, lines[:3].T])
    stones = boards[..., 0] + np.eye(9)[dataset.action]
    is_win = stones[:, lines].all(-1).any(-1)
    assert is_win.sum() > 20
    assert (dataset.value[is_win] == [1, -1]).all()


@pytest.mark.parametrize(
    ("generate", "error_type", "message"),
    [
        (lambda: generate_countdown(0), ValueError, "num_positions must be at least 1"),
        (lambda: generate_countdown(10**14), MemoryError, "jmcts selfplay"),
        (lambda: generate_countdown(9, num_games=2**28 - 1), MemoryError, "num_games=268,435,455"),
        (lambda: generate_countdown(9, width=3), TypeError, "unknown setting 'width'"),
        (lambda: generate_countdown(9, q=np.nan), ValueError, "the search met NaN"),
        (lambda: generate_countdown(9, make_countdown(reward=np.inf)), ValueError, "a reward"),
        (
            lambda: generate_countdown(9, make_corridor(observe=lambda *_: jnp.full(1, jnp.nan))),
            ValueError,
            "env.observe returned NaN",
        ),
        (
            lambda: training.generate_dataset(KEY, ENV, num_positions=9),
            TypeError,
            "search is a Countdown, which lacks search_batch",
        ),
    ],
)
def test_errors_name_their_cause(generate, error_type, message):
    with pytest.raises(error_type, match=message):
        generate()


def compare_meshes():
    search = jmcts.Ensemble(jmcts.MCTS(envs.Pig(num_players=3, target=10), num_simulations=8), 2)
    expected, actual = (
        training.generate_dataset(KEY, search, num_positions=200, num_games=5, mesh=mesh)
        for mesh in (None, jax.make_mesh((2,), ("batch",)))
    )
    assert expected.value.shape == (200, 3)
    jax.tree.map(lambda *leaves: assert_allclose(*leaves, atol=1e-5), actual, expected)


@pytest.mark.slow
def test_a_mesh_does_not_change_the_positions_of_an_ensemble_with_chance():
    run_in_subprocess(compare_meshes, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cartpole", "pgx", "gymnax"])
def test_datasets_of_other_envs_can_be_fitted(name, tmp_path):
    if name != "cartpole":
        pytest.importorskip(name)
    env = {
        "cartpole": envs.CartPole,
        "pgx": lambda: envs.from_pgx("tic_tac_toe"),
        "gymnax": lambda: envs.from_gymnax("MountainCar-v0"),
    }[name]()
    search = jmcts.MCTS(env, evaluator=jmcts.Rollout(max_steps=10), num_simulations=4)
    dataset = training.generate_dataset(KEY, search, num_positions=1200)
    if name == "gymnax":  # Every step costs 1, and the time limit is no terminal state.
        assert dataset.value.max() < -5
    rows = []
    config = training.preset(env, width=8, batch_size=32)
    training.train(
        env, tmp_path, config, dataset=dataset, iterations=2, opponents=(), report=rows.append
    )
    assert rows[-1]["held_out_loss"] > 0
