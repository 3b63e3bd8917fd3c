"""The phases of a search, each written for one simulation, mapped over workers and trees."""

import dataclasses
import functools

from jax import Array
from jax.typing import ArrayLike

from jmcts.backend.base import Backend, Function
from jmcts.core.result import Result
from jmcts.search import root
from jmcts.search.backpropagation import backpropagate
from jmcts.search.evaluation import evaluate_leaf
from jmcts.search.expansion import expand_leaf
from jmcts.search.selection import select_leaf
from jmcts.search.spec import (
    Leaf,
    LeafEvaluation,
    PendingSimulation,
    SearchContext,
    SearchInput,
    SearchSpec,
    Transition,
)
from jmcts.search.tree_view import TreeView


@dataclasses.dataclass(frozen=True)
class Phases:
    """Every argument and result has the batch axes in front, and a simulation's a worker axis too.

    The workers of a tree take turns in selection and backpropagation, which change the tree.
    Expansion and evaluation run on all leaves together.

    Attributes:
        backend: Maps over the batch axes.
        spec: The search.
    """

    backend: Backend
    spec: SearchSpec

    def initialize_trees(self, inputs: SearchInput) -> tuple[TreeView, SearchContext]:
        """Creates or resumes the trees, and evaluates their roots.

        Args:
            inputs: The roots.

        Returns:
            The trees and their contexts.
        """
        backend = self.backend
        rng = inputs.rng.fold(root.ROOT_EVALUATION_RNG)
        evaluations = backend.vectorize(evaluate_leaf)(
            self.spec, rng, inputs.state, inputs.prediction
        )
        create_trees = backend.vectorize(functools.partial(root.create_tree, backend))
        initialize_roots = backend.map_trees(functools.partial(root.initialize_root, backend))
        trees = create_trees(self.spec, inputs, evaluations)
        return initialize_roots(self.spec, trees, inputs._replace(tree=None), evaluations)

    def select_leaves(
        self, trees: TreeView, contexts: SearchContext, round_index: ArrayLike
    ) -> tuple[TreeView, PendingSimulation]:
        """Starts the simulations of a round, with `select_leaf`.

        Args:
            trees: The trees.
            contexts: Their contexts.
            round_index: The round, shape [].

        Returns:
            The trees, and the pending simulations.
        """
        indices = self._get_simulation_indices(round_index)
        return self._map_workers_sequentially(select_leaf)(self.spec, trees, contexts, indices)

    def expand_leaves(self, pending: PendingSimulation) -> Transition:
        """Applies `expand_leaf` to all leaves.

        Args:
            pending: From `select_leaves`.

        Returns:
            The transitions.
        """
        expand = self._vectorize_leaves(expand_leaf, inner_axes=self.spec.model.expands_batch)
        return expand(self.spec, pending.expansion_input)

    def evaluate_leaves(
        self, pending: PendingSimulation, transitions: Transition
    ) -> LeafEvaluation:
        """Applies `evaluate_leaf` to all leaves.

        Args:
            pending: From `select_leaves`.
            transitions: From `expand_leaves`.

        Returns:
            The evaluations.
        """
        return self._vectorize_leaves(evaluate_leaf)(
            self.spec, pending.evaluation_rng, transitions.state, transitions.prediction
        )

    def backpropagate(
        self,
        trees: TreeView,
        contexts: SearchContext,
        round_index: Array,
        pending: PendingSimulation,
        transitions: Transition,
        evaluations: LeafEvaluation,
    ) -> tuple[TreeView, PendingSimulation | None]:
        """Finishes the simulations of a round.

        Args:
            trees: The trees.
            contexts: Their contexts.
            round_index: The round, shape [].
            pending: From `select_leaves`.
            transitions: From `expand_leaves`.
            evaluations: From `evaluate_leaves`.

        Returns:
            The trees, and with a window the simulations of the next round.
        """
        return self._map_workers_sequentially(_finish_simulation)(
            self.spec,
            trees,
            contexts,
            self._get_simulation_indices(round_index + 1),
            pending.leaf,
            transitions._replace(prediction=None),
            evaluations,
        )

    def build_results(self, trees: TreeView, contexts: SearchContext) -> Result:
        """Ends the searches.

        Args:
            trees: The trees.
            contexts: Their contexts.

        Returns:
            Their results, with the trees in the public layout.
        """
        trees, results = self.backend.map_trees(root.build_result)(self.spec, trees, contexts)
        export_trees = self.backend.vectorize(lambda _, tree: tree.to_tree())
        return results._replace(tree=export_trees(self.spec, trees))

    def _get_simulation_indices(self, round_index: ArrayLike) -> Array:
        return self.backend.broadcast_to_batch(
            self.spec.workers.get_simulation_indices(round_index)
        )

    def _map_workers_sequentially(self, phase: Function) -> Function:
        for_workers = self.spec.workers.map_sequentially(functools.partial(phase, self.backend))
        return self.backend.map_trees(for_workers)

    def _vectorize_leaves(self, function: Function, *, inner_axes: int = 0) -> Function:
        for_workers = (
            function if self.spec.workers.count == 1 else self.backend.map_leaves(function)
        )
        return self.backend.vectorize(for_workers, inner_axes=inner_axes)


def _finish_simulation(
    backend: Backend,
    spec: SearchSpec,
    tree: TreeView,
    context: SearchContext,
    next_simulation_index: Array,
    leaf: Leaf,
    transition: Transition,
    evaluation: LeafEvaluation,
) -> tuple[TreeView, PendingSimulation | None]:
    tree = backpropagate(backend, spec, tree, context, leaf, transition, evaluation)
    if not spec.workers.window:
        return tree, None
    return select_leaf(backend, spec, tree, context, next_simulation_index)
