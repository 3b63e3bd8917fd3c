"""A search rejects an env whose methods return the wrong structure, shape or dtype."""

import numpy as np
import pytest

from jmcts import MCTS, Step
from tests.games import KEY, make_corridor

STATE = {"position": np.int32(0)}
REWARD = np.ones(1, np.float32)


@pytest.mark.parametrize(
    ("method_name", "output", "error_type", "message"),
    [
        ("step", Step(STATE, 1.0, 1), ValueError, r"reward .*\(\).*\(1,\)"),
        ("step", Step(STATE, REWARD, REWARD), ValueError, r"discount .*\(1,\).*\(\)"),
        ("step", Step({"position": 0.5}, REWARD, 1), TypeError, r"'position'.*float32.* int32"),
        ("step", Step({"position": REWARD}, REWARD, 1), ValueError, r"'position'.*\(1,\).*\(\)"),
        ("step", Step((0,), REWARD, 1), TypeError, r"state .*structure.*position"),
        ("step", (STATE, REWARD, 1), TypeError, r"step.* tuple.*state, reward, discount"),
        ("legal_actions", np.ones(2, np.float32), TypeError, r"legal_actions .*float32.* bool"),
        ("legal_actions", np.ones(3, bool), ValueError, r"legal_actions .*\(3,\).*\(2,\)"),
        ("player", 0.0, TypeError, r"player .*float32.* int"),
        ("is_terminal", None, TypeError, r"is_terminal .*NoneType"),
    ],
)
def test_invalid_outputs_of_an_env(method_name, output, error_type, message):
    env = make_corridor(**{method_name: lambda *arguments: output})
    with pytest.raises(error_type, match=message):
        MCTS(env).search(KEY, STATE)
