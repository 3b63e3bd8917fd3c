"""Before the first simulation and after the last: the root's row, and the result."""

import jax.numpy as jnp
import numpy as np

from jmcts.backend.base import Backend
from jmcts.backend.reductions import masked_argmax
from jmcts.backend.tables import NONE, ROOT, Write
from jmcts.core.decisions import get_candidate_mask, is_lost
from jmcts.core.result import Proof, Result, Status
from jmcts.core.tree import create_empty_tree
from jmcts.search.expansion import build_node
from jmcts.search.reuse import resume_tree
from jmcts.search.spec import LeafEvaluation, SearchContext, SearchInput, SearchSpec, Transition
from jmcts.search.tree_policy import create_placeholder_choice, create_tree_policy
from jmcts.search.tree_view import TreeView, get_columns
from jmcts.utils.validation import MAX_VISITS

# Indices for `Stream.fold`. Simulations use those from 0.
ROOT_EVALUATION_RNG = np.uint32(2**31)
_BEGIN_RNG = np.uint32(2**31 + 1)
_DECIDE_RNG = np.uint32(2**31 + 2)
_FINAL_TIE_RNG = np.uint32(2**31 + 3)
_DIVERSITY_RNG = np.uint32(2**31 + 4)
_TIE_RNG = np.uint32(2**31 + 5)
_CHANCE_RNG = np.uint32(2**31 + 6)
WIN_TIE_RNG = np.uint32(2**31 + 7)
MERGE_RNG = np.uint32(2**31 + 8)


def create_tree(
    backend: Backend, spec: SearchSpec, inputs: SearchInput, evaluation: LeafEvaluation
) -> TreeView:
    """Allocates the tables of one search.

    Args:
        backend: Chooses their layout.
        spec: The search.
        inputs: The root, and any earlier tree.
        evaluation: The root's evaluation, for its shapes.

    Returns:
        The earlier tree if its root is `inputs.state`, and otherwise an empty one.
    """
    num_players = evaluation.value.size
    tree = create_empty_tree(
        inputs.state,
        capacity=spec.capacity,
        num_actions=evaluation.legal.size,
        num_players=num_players,
        has_chance=spec.model.has_chance,
        has_solver=spec.max_return is not None,
        has_workers=spec.workers.count > 1,
        averages_pending=spec.workers.averages_pending,
    )
    if evaluation.q is not None:
        tree = tree._replace(seed_visits=jnp.float32(1))
    if inputs.tree is not None:
        tree = resume_tree(inputs.tree, tree, inputs.state)

    has_diversity_noise = inputs.diversity is not None and not spec.model.is_noisy
    is_needed = {
        "depth": spec.limits_depth,
        "spread": spec.rule.reads_spread or has_diversity_noise,
        "lowest_return": spec.rule.reads_worst,
    }
    cold, hot = get_columns(tree, {name for name in is_needed if is_needed[name]})
    tables = backend.create_tables(cold, hot, create_placeholder_choice(spec, num_players))
    return TreeView(tables, tree.size, tree.low, tree.high, tree.status, tree.seed_visits)


def initialize_root(
    backend: Backend,
    spec: SearchSpec,
    tree: TreeView,
    inputs: SearchInput,
    evaluation: LeafEvaluation,
) -> tuple[TreeView, SearchContext]:
    """Writes the root of an empty tree, and starts the rule.

    Args:
        backend: Executes the writes.
        spec: The search.
        tree: From `create_tree`.
        inputs: The root.
        evaluation: The root's evaluation.

    Returns:
        The tree, ready for simulations, and their context.
    """
    transition = Transition(inputs.state, jnp.zeros_like(evaluation.value), jnp.float32(1))
    values = build_node(tree.tables, NONE, NONE, transition, evaluation)
    values |= {"value": values["estimate"], "samples": 1}
    tables = backend.write_node(tree.tables, Write(jnp.where(tree.size == 0, ROOT, NONE), values))
    tree = tree._replace(tables=tables, size=jnp.maximum(tree.size, 1))
    tree = tree.set_status_flag(Status.ROLLOUT_CUT, evaluation.truncated)
    tree = tree.set_status_flag(Status.NO_ACTION, evaluation.terminal)

    budget = inputs.simulation_budget
    if budget is None:
        budget = jnp.int32(spec.num_simulations)
    if spec.resumes:
        remaining_visits = MAX_VISITS - tables.read("samples", ROOT)
        tree = tree.set_status_flag(Status.TREE_FULL, budget > remaining_visits)
        budget = jnp.minimum(budget, remaining_visits)
    rule_budget = spec.workers.count_rounds(budget) if spec.workers.shares_leaf else budget

    rng = inputs.rng
    context = SearchContext(
        rng=rng,
        tie_break_rng=rng.fold(_TIE_RNG),
        chance_rng=rng.fold(_CHANCE_RNG),
        diversity_rng=rng.fold(_DIVERSITY_RNG),
        diversity=inputs.diversity,
        simulation_budget=budget if spec.resumes else inputs.simulation_budget,
        rule_state=spec.rule.begin(rng.fold(_BEGIN_RNG), tree.read_root_edges(), rule_budget),
    )
    if spec.resumes:
        policy = create_tree_policy(spec, tree, context)
        tree = tree._replace(tables=backend.resume_tables(tables, policy, tree.size))
    return tree, context


def build_result(
    spec: SearchSpec, tree: TreeView, context: SearchContext
) -> tuple[TreeView, Result]:
    """Lets the rule decide on the action to play and the policy target.

    Args:
        spec: The search.
        tree: One tree, after its last simulation.
        context: That tree's context.

    Returns:
        `tree`, and the result with None for its own `tree`.
    """
    edges = tree.read_root_edges()
    candidates = edges
    proof = None
    if spec.max_return is not None:
        proof_lengths = tree.tables.read("proof_length", ROOT)
        proof = Proof(tree.tables.read("solved", ROOT), proof_lengths > 0, proof_lengths)
        is_loss = is_lost(tree.tables.read("best_return", ROOT), tree.tables.read("player", ROOT))
        candidate_mask = get_candidate_mask(edges, proof_lengths, proof.solved, is_loss)
        candidates = edges.mask_actions(candidate_mask)

    rng = context.rng
    preference, policy = spec.rule.decide(rng.fold(_DECIDE_RNG), context.rule_state, candidates)
    tie_break_rng = rng.fold(_FINAL_TIE_RNG) if spec.rule.random_ties else None
    action = masked_argmax(preference, candidates.legal, tie_break_rng)
    value = tree.tables.read("value", ROOT)
    is_non_finite = ~jnp.isfinite(value).all()
    return tree, Result(
        action=jnp.where((action < 0) | is_non_finite, NONE, action),
        policy=jnp.where(is_non_finite, jnp.nan, jnp.where(candidates.legal, policy, 0)),
        q=edges.q,
        visits=edges.visits,
        value=value,
        status=tree.set_status_flag(Status.NOT_FINITE, is_non_finite).status,
        tree=None,  # type: ignore[arg-type]
        proof=proof,
    )
