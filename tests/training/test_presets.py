import dataclasses
import json
import types

import jax
import jax.numpy as jnp
import pytest

from jmcts import envs, training
from jmcts.training import presets
from jmcts.training.hardware import Hardware
from jmcts.utils.pytrees import count_bytes
from tests.games import KEY, Corridor, make_corridor
from tests.training.helpers import ENV, NUM_ITERATIONS, SETTINGS, read_logged_iterations


def describe_accelerators(kind="NVIDIA H100", count=1, gigabytes=60, capability="9.0"):
    device = types.SimpleNamespace(
        platform="gpu",
        device_kind=kind,
        compute_capability=capability,
        memory_stats=lambda: {"bytes_limit": gigabytes * 10**9},
    )
    return Hardware.from_device(device, count)


def make_env(state_bytes):
    return make_corridor(
        init=lambda self, key: jnp.zeros(state_bytes // 4 - 2, jnp.float32),
        observe=lambda self, state: state[:4],
    )


def count_samples_per_move(config):
    return config.batch_size * config.num_updates / config.moves_per_iteration


def test_changes_override_a_built_in_preset():
    config = training.preset(envs.TicTacToe(), width=5)
    assert (config.width, config.line_length, config.bounded) == (5, 3, True)


def test_a_custom_env_gets_no_preset_even_with_a_built_in_name():
    env = type("TicTacToe", (Corridor,), {})()
    assert presets.create_preset(env, Hardware(False, 1, 2**34), {}) == training.Config()


def test_a_custom_game_gets_the_board_game_settings_once_its_returns_are_declared():
    env = type("Game", (envs.ConnectFour,), {"__module__": __name__})()
    assert training.preset(env).network == "mlp"
    config = training.preset(env, bounded=True, zero_sum=True)
    assert (config.network, config.line_length) == ("gated-mlp", 0)


@pytest.mark.parametrize(
    ("hardware", "max_bytes"),
    [
        (Hardware(False, 2, 2**36), 2**28),
        (Hardware(False, 2, 2**32), 2**27),
        (describe_accelerators(gigabytes=16), 16e9 / 32),
        (describe_accelerators(count=4), 4 * 60e9 / 32),
    ],
)
def test_large_states_shrink_the_replay_buffer_and_the_iteration(hardware, max_bytes):
    config = presets.create_preset(make_env(2**15), hardware, {})
    assert max_bytes / 2 < 2**15 * config.replay_size <= max_bytes
    assert config.replay_size >= 8 * config.moves_per_iteration
    unlimited = presets.create_preset(make_env(16), hardware, {})
    assert count_samples_per_move(config) == count_samples_per_move(unlimited)


def test_the_replay_buffer_follows_changes_of_the_other_settings():
    assert training.preset(make_env(2**16), replay_size=2**15).replay_size == 2**15
    assert training.preset(envs.Pig(), num_games=2**15).replay_size == 2**18
    with pytest.raises(TypeError, match="num_games"):
        training.preset(envs.Pig(), num_games="many")


@pytest.mark.parametrize("is_accelerator", [False, True])
def test_more_devices_play_more_games_and_learn_from_each_as_often(is_accelerator):
    few, many = (
        presets.create_preset(envs.ConnectFour(), Hardware(is_accelerator, count, 2**36, 1e14), {})
        for count in (2, 32)
    )
    assert (many.num_games, many.replay_size) == (16 * few.num_games, 16 * few.replay_size)
    assert count_samples_per_move(many) == count_samples_per_move(few)


def test_the_network_follows_the_device_and_the_observation():
    def describe_network(env, hardware):
        config = presets.create_preset(env, hardware, {})
        return config.network, config.num_blocks, config.width, config.bfloat16

    game = envs.ConnectFour()
    old_gpu = describe_accelerators("Tesla T4", capability="7.5")
    assert describe_network(game, describe_accelerators()) == ("pooled-resnet", 6, 128, True)
    assert describe_network(game, describe_accelerators("A100")) == ("pooled-resnet", 6, 64, True)
    assert describe_network(game, old_gpu) == ("pooled-resnet", 3, 32, False)
    assert describe_network(Corridor(), describe_accelerators())[0] == "gated-mlp"


def test_every_setting_that_depends_on_the_hardware_is_restored():
    for env in (envs.ConnectFour(), make_env(2**15)):
        stored = presets.create_preset(env, describe_accelerators(count=8), {"seed": 3})
        names = presets.get_default_names(stored)
        restored = presets.restore_defaults(
            training.preset(env, seed=3), dataclasses.asdict(stored), names
        )
        assert restored == stored != training.preset(env, seed=3)


@pytest.mark.parametrize("records_names", [True, False])
def test_a_run_resumes_although_its_preset_has_changed(copied_run, monkeypatch, records_names):
    if not records_names:
        description = json.loads((copied_run / "run.json").read_text())
        del description["preset_settings"]
        (copied_run / "run.json").write_text(json.dumps(description))
    monkeypatch.setitem(presets._SMALL_PROBLEM, "num_updates", 1)
    config = training.preset(ENV, **SETTINGS)
    training.train(ENV, copied_run, config, iterations=NUM_ITERATIONS + 1, opponents=())
    assert read_logged_iterations(copied_run)[-1] == NUM_ITERATIONS + 1
    assert training.load_config(copied_run).num_updates == 16


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (SETTINGS | {"num_updates": 1}, "num_updates"),
        ({name: value for name, value in SETTINGS.items() if name != "width"}, "width"),
    ],
)
def test_a_setting_that_either_call_gave_must_be_equal(copied_run, settings, name):
    with pytest.raises(training.RunError, match=f"another configuration: {name} is"):
        training.train(ENV, copied_run, training.preset(ENV, **settings), iterations=1)


def test_only_a_large_observation_gets_convolutions_on_a_cpu():
    pytest.importorskip("pgx")
    networks = [
        presets.create_preset(envs.from_pgx(name), Hardware(False, 2, 2**34), {}).network
        for name in ("hex", "go_9x9")
    ]
    assert networks == ["gated-mlp", "pooled-resnet"]


@pytest.mark.slow
@pytest.mark.parametrize("hardware", [Hardware(False, 2, 2**34), describe_accelerators()])
@pytest.mark.parametrize("library", ["pgx", "gymnax"])
def test_the_preset_of_every_adapted_env_traces_and_fits_in_memory(library, hardware):
    module = pytest.importorskip(library)
    names = module.available_envs() if library == "pgx" else module.registered_envs
    accepted_count = 0
    for name in names:
        try:
            env = getattr(envs, f"from_{library}")(name)
        except ValueError as error:
            if "hidden information" in str(error) or "continuous actions" in str(error):
                continue
            raise
        trainer = training.Trainer(env, presets.create_preset(env, hardware, {}))
        state, _ = jax.eval_shape(trainer.step, jax.eval_shape(trainer.init, KEY))
        assert count_bytes(jax.tree.leaves(state)) < hardware.memory_bytes / 8, name
        accepted_count += 1
    assert accepted_count >= 8
