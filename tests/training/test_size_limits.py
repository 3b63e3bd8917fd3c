import pytest

from jmcts import envs, training
from jmcts.training import size_limits

ENV = envs.GridWorld("SG")
SETTINGS = {"width": 8, "num_blocks": 1, "num_games": 4, "num_simulations": 2, "replay_size": 64}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_blocks": 100_000}, "num_blocks must be at most 256"),
        ({"num_updates": 10**9}, "num_updates must be at most"),
        ({"width": 100_000}, "weights.* set by width=100,000"),
        ({"batch_size": 10**9}, "activations.* set by batch_size=1,000,000,000"),
        ({"replay_size": 2 * 10**9}, "replay buffer, set by replay_size=2,000,000,000"),
        ({"num_games": 10**8, "replay_size": 8 * 10**8}, "num_games=100,000,000"),
        (
            {"num_games": 10**4, "replay_size": 10**5, "num_simulations": 10**6},
            "search trees.*num_simulations=1,000,000",
        ),
    ],
)
def test_an_oversized_setting_is_named_before_anything_is_written(
    tmp_path, monkeypatch, changes, message
):
    monkeypatch.setattr(size_limits, "get_memory_limit", lambda device: 4e9)
    config = training.preset(ENV, **SETTINGS | changes)
    with pytest.raises((ValueError, MemoryError), match=message):
        training.train(ENV, tmp_path / "run", config, iterations=2)
    assert not list(tmp_path.iterdir())
