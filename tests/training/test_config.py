import pytest

from jmcts import training


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": "td"}, "target must be one of"),
        ({"bounded": "yes"}, r"bounded must be one of \(False, True\)"),
        ({"num_games": 0}, "num_games must be at least 1"),
        ({"learning_rate": 0}, "learning_rate must be above 0"),
        ({"replay_size": 10}, r"replay_size must be at least num_games \* num_moves = 2048.*10"),
    ],
)
def test_an_invalid_setting_is_named_in_the_error(changes, message):
    with pytest.raises(ValueError, match=message):
        training.Config(**changes)
