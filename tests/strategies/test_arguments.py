"""Invalid options of a component, and invalid outputs of a network."""

import numpy as np
import pytest

import jmcts
from tests.games import KEY, Corridor


@pytest.mark.parametrize(
    ("component_type", "options", "error_type", "message"),
    [
        (jmcts.UCT, {"c": float("nan")}, ValueError, r"^c .*got nan"),
        (jmcts.PUCT, {"noise_alpha": 0}, ValueError, r"noise_alpha .*got 0"),
        (jmcts.PUCT, {"temperature": -1}, ValueError, r"temperature .* 0, got -1"),
        (jmcts.PUCT, {"noise": "0.2"}, TypeError, r"noise .*'0\.2'"),
        (jmcts.Gumbel, {"max_considered": 0}, ValueError, r"max_considered .* 1, got 0"),
        (jmcts.Rollout, {"max_steps": -1}, ValueError, r"max_steps .* 0, got -1"),
        (jmcts.WUUCT, {"num_workers": 0}, ValueError, r"num_workers .* 1, got 0"),
        (jmcts.BUUCT, {"num_workers": 4, "threshold": 2}, ValueError, r"threshold .* 1, got 2"),
        (
            jmcts.VirtualLoss,
            {"num_workers": 4, "hard": True, "virtual_visits": 2},
            ValueError,
            r"(?=.*hard).*virtual_visits",
        ),
    ],
)
def test_invalid_options(component_type, options, error_type, message):
    with pytest.raises(error_type, match=message):
        component_type(**options)


@pytest.mark.parametrize(
    ("output", "error_type", "message"),
    [
        ((np.zeros(3), 0.0), ValueError, r"logits .*\(3,\).*\(2,\)"),
        ((np.zeros((1, 2)), np.ones(1)), ValueError, r"logits .*\(1, 2\).*\(2,\)"),
        ((np.zeros(2), np.zeros(2)), ValueError, r"value .*\(2,\).*\(\)"),
        (np.ones(1), ValueError, r"\bq .*\(1,\).*\(2,\)"),
        ({"value": 0.0}, TypeError, r"\(logits, value\).*\bq\b"),
    ],
)
def test_invalid_outputs_of_a_network(output, error_type, message):
    mcts = jmcts.MCTS(Corridor(), evaluator=jmcts.Network(lambda *arguments: output))
    with pytest.raises(error_type, match=message):
        mcts.search(KEY, {"position": np.int32(0)})
