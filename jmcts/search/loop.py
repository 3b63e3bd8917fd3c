"""The one search loop."""

from jax import Array

from jmcts.backend.base import Backend
from jmcts.core.result import Result
from jmcts.search.phases import Phases
from jmcts.search.spec import PendingSimulation, SearchInput, SearchSpec
from jmcts.search.tree_view import TreeView
from jmcts.utils.pytrees import PyTree

_Carry = tuple[TreeView, PendingSimulation | None]


def run_search(backend: Backend, spec: SearchSpec, inputs: SearchInput) -> tuple[Result, PyTree]:
    """Runs a batch of searches.

    In each round, every worker of every tree makes one simulation. Sequential search has one
    worker. With a window, a worker selects its next leaf as soon as it has backed up, so that
    selection belongs to the round before.

    Args:
        backend: Executes the phases on the batch.
        spec: What the searches share.
        inputs: What differs between them, with the backend's batch axes in front.

    Returns:
        The results, and the state that the rule made for each search.
    """
    phases = Phases(backend, spec)
    workers = spec.workers
    trees, contexts = phases.initialize_trees(inputs)

    def start(trees: TreeView) -> _Carry:
        return phases.select_leaves(trees, contexts, 0) if workers.window else (trees, None)

    def run_round(round_index: Array, carry: _Carry) -> _Carry:
        trees, pending = carry
        if pending is None:
            trees, pending = phases.select_leaves(trees, contexts, round_index)
        transitions = phases.expand_leaves(pending)
        evaluations = phases.evaluate_leaves(pending, transitions)
        return phases.backpropagate(trees, contexts, round_index, pending, transitions, evaluations)

    budgets = inputs.simulation_budget
    round_count = workers.count_rounds(spec.num_simulations if budgets is None else budgets.max())
    trees = backend.run_rounds(round_count, start, run_round, trees)
    return phases.build_results(trees, contexts), contexts.rule_state
