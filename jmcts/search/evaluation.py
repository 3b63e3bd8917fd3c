"""Evaluation: the value and the prior of a leaf, from a network or from rollouts."""

from jmcts.core.env import State
from jmcts.search.spec import LeafEvaluation, SearchSpec
from jmcts.utils.pytrees import PyTree
from jmcts.utils.random import Stream


def evaluate_leaf(
    spec: SearchSpec, rng: Stream, state: State, prediction: PyTree
) -> LeafEvaluation:
    """Calls the evaluator on one state.

    Args:
        spec: The search.
        rng: The evaluator's random numbers.
        state: The leaf's state.
        prediction: What expansion computed along with it, if anything.

    Returns:
        The evaluation. A terminal state has the value 0.
    """
    return spec.model.evaluate(rng, state, prediction)
