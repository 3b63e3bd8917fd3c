"""A search as the loop sees it, and the records that its phases exchange."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jmcts.backend.tracing import TracedFunction
from jmcts.core.env import State
from jmcts.core.tree import Tree
from jmcts.search.workers import WorkerConfig
from jmcts.utils.pytree_dataclass import part, static
from jmcts.utils.pytrees import PyTree
from jmcts.utils.random import Stream

# Example arguments for tracing.
RNG_SHAPE = Stream(*[jax.ShapeDtypeStruct((), np.uint32)] * 2)  # type: ignore[arg-type]
INDEX_SHAPE = jax.ShapeDtypeStruct((), np.int32)


class Transition(NamedTuple):
    """The result of expansion."""

    state: State
    reward: Array  # [P]
    discount: Array  # []
    prediction: PyTree = None  # what a learned model computes along with the state; not stored


class LeafEvaluation(NamedTuple):
    """The result of evaluation: all that is known about a new node."""

    player: Array  # []
    terminal: Array  # []
    legal: Array  # [A]
    value: Array  # [P]
    logits: Array | None  # [A]
    q: Array | None  # [A]
    truncated: Array  # [] whether `value` leaves out the end of an episode


@part
class TracedModel:
    """An env and an evaluator, checked and traced.

    Attributes:
        expand: `(rng, state, action) -> Transition`.
        evaluate: `(rng, state, prediction) -> LeafEvaluation`.
        sample: `(rng, state, action) -> chance.OutcomeSample`, or None without chance.
        expands_batch: Whether `expand` takes the innermost batch axis whole, as in mctx.
    """

    expand: TracedFunction
    evaluate: TracedFunction
    sample: TracedFunction | None = None
    expands_batch: bool = static(default=False)

    @property
    def has_chance(self) -> bool:
        """Whether transitions are random."""
        return self.sample is not None

    @property
    def is_noisy(self) -> bool:
        """Whether returns are random, from chance or from the evaluator."""
        return self.has_chance or uses_rng(self.evaluate)


def uses_rng(function: TracedFunction) -> bool:
    """Tests whether a function is random.

    Args:
        function: Its first argument is a `Stream`.

    Returns:
        Whether any of its results depends on that argument.
    """
    return any(function.get_used_inputs()[: len(RNG_SHAPE)])


@part
class TracedRule:
    """A rule and a parallel scheme, checked and traced. See `Rule`, whose keys are streams here.

    Attributes:
        begin: `(rng, edges, num_simulations) -> rule_state`.
        score_root: `(rule_state, edges, simulation_index) -> [A]`, or None if `score` applies.
        score: `(edges) -> [A]`.
        decide: `(rng, rule_state, edges) -> (preference [A], policy [A])`.
        reads_spread: Whether a score depends on `Edges.spread`.
        reads_worst: Whether a score depends on `Edges.worst`.
        expected_depth: A depth that the rule's leaves seldom exceed, if it knows one.
        random_ties: Whether ties are broken at random, and not towards the lowest index.
    """

    begin: TracedFunction
    score_root: TracedFunction | None
    score: TracedFunction
    decide: TracedFunction
    reads_spread: bool = static()
    reads_worst: bool = static()
    expected_depth: int | None = static()
    random_ties: bool = static()


@part
class SearchSpec:
    """What the searches of a batch share.

    Attributes:
        model: The env and the evaluator.
        rule: The rule and the parallel scheme.
        num_simulations: The largest budget of a search.
        capacity: The number of nodes that a tree holds during the search.
        final_capacity: A larger capacity for the returned tree, or 0.
        max_depth: The depth at which descents end, if limited.
        traced_max_depth: The same, if it is not known while tracing, shape [].
        resumes: Whether the search continues an earlier tree.
        max_return: With the solver, the return that proves a node at once, shape []; else None.
        workers: How many simulations make a round.
    """

    model: TracedModel
    rule: TracedRule
    num_simulations: int = static()
    capacity: int = static()
    final_capacity: int = static(default=0)
    max_depth: int | None = static(default=None)
    traced_max_depth: Array | None = None
    resumes: bool = static(default=False)
    max_return: Array | None = None
    workers: WorkerConfig = static(default=WorkerConfig())

    @property
    def reachable_depth(self) -> int:
        """The depth that a leaf could reach without `max_depth`. A round adds at most one level."""
        if self.resumes:
            return self.capacity
        return min(self.capacity, self.workers.count_rounds(self.num_simulations))

    @property
    def limits_depth(self) -> bool:
        """Whether `max_depth` can end a descent."""
        if self.traced_max_depth is not None:
            return True
        return self.max_depth is not None and self.max_depth < self.reachable_depth


class SearchInput(NamedTuple):
    """What differs between the searches of a batch."""

    rng: Stream
    state: State
    prediction: PyTree = None  # see `Transition`
    simulation_budget: Array | None = None  # [] if it may be less than `num_simulations`
    tree: Tree | None = None  # the tree to continue
    diversity: Array | None = None  # [] the scale of an ensemble member's noise


class SearchContext(NamedTuple):
    """What all the simulations of one search share."""

    rng: Stream
    tie_break_rng: Stream
    chance_rng: Stream
    diversity_rng: Stream
    diversity: Array | None  # [] see `SearchInput`
    simulation_budget: Array | None  # [] see `SearchInput`
    rule_state: PyTree


class Leaf(NamedTuple):
    """Where a simulation leaves the tree."""

    parent: Array  # []
    action: Array  # []
    node: Array  # [] the scratch row if the leaf is not stored
    is_new: Array  # [] whether that row is still to be filled
    is_active: Array  # [] False if the simulation runs only because others in its batch do
    outcome_slot: PyTree  # with chance, a `chance.OutcomeSlot`


class ExpansionInput(NamedTuple):
    """The arguments of the env's step along a simulation's last edge."""

    rng: Stream
    state: State
    action: Array  # []


class PendingSimulation(NamedTuple):
    """A simulation between its selection and its backpropagation."""

    leaf: Leaf
    expansion_input: ExpansionInput
    evaluation_rng: Stream
