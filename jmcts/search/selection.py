"""Selection: from the root to a leaf of one tree."""

import jax.numpy as jnp
from jax import Array

from jmcts.backend.base import Backend, Choice, PathUpdate
from jmcts.backend.tables import NONE
from jmcts.core.result import Status
from jmcts.search.expansion import link_leaf
from jmcts.search.spec import ExpansionInput, Leaf, PendingSimulation, SearchContext, SearchSpec
from jmcts.search.tree_policy import create_root_chooser, create_tree_policy
from jmcts.search.tree_view import TreeView
from jmcts.search.workers import increment_pending


def select_leaf(
    backend: Backend,
    spec: SearchSpec,
    tree: TreeView,
    context: SearchContext,
    simulation_index: Array,
) -> tuple[TreeView, PendingSimulation]:
    """Follows the rule from the root to a new node, or to one that ends a descent.

    Args:
        backend: Executes the descent.
        spec: The search.
        tree: One tree.
        context: That tree's context.
        simulation_index: Which simulation of the search this is, shape [].

    Returns:
        The tree, with a row allocated for a new leaf, and the simulation to expand and evaluate.
    """
    is_active = _is_active(spec, tree, context, simulation_index)
    policy = create_tree_policy(spec, tree, context)
    choose_root = create_root_chooser(spec, tree, context, simulation_index)
    tables, parent, choice = backend.descend(tree.tables, policy, choose_root, is_active)
    state, (parent, choice, is_active) = backend.read_state(
        tables, parent, (parent, choice, is_active)
    )
    tree, leaf = _allocate_leaf(tree._replace(tables=tables), parent, choice, is_active)

    if spec.workers.count > 1:
        # The next worker selects before this one backs up, and must see the leaf and its path.
        tables, _ = backend.update_path(
            tree.tables.write(*link_leaf(tree.tables, leaf)),
            policy,
            jnp.where(is_active, parent, NONE),
            choice.action,
            [PathUpdate(increment_pending)],
            follows_descent=True,
        )
        tree = tree._replace(tables=tables)

    rng = context.rng.fold(simulation_index)
    expansion_rng = choice.extra.rng if spec.model.has_chance else rng.fold(1)
    expansion_input = ExpansionInput(expansion_rng, state, choice.action)
    return tree, PendingSimulation(leaf, expansion_input, evaluation_rng=rng.fold(0))


def _is_active(
    spec: SearchSpec, tree: TreeView, context: SearchContext, simulation_index: Array
) -> Array:
    is_active = tree.status & Status.NO_ACTION.value == 0
    if context.simulation_budget is not None:
        return is_active & (simulation_index < context.simulation_budget)
    if spec.workers.count > 1:  # The last round may be incomplete.
        return is_active & (simulation_index < spec.num_simulations)
    return is_active


def _allocate_leaf(
    tree: TreeView, parent: Array, choice: Choice, is_active: Array
) -> tuple[TreeView, Leaf]:
    """Gives a leaf that is not stored yet the next free row, or else the scratch row."""
    slot = choice.extra
    is_stored = choice.child != NONE if slot is None else slot.is_stored
    needs_row = is_active & ~is_stored & (True if slot is None else slot.can_be_added)
    has_row = needs_row & (tree.size < tree.tables.scratch_index)
    new_node = jnp.where(has_row, tree.size, tree.tables.scratch_index)
    node = jnp.where(is_stored, choice.child, new_node)
    tree = tree.set_status_flag(Status.TREE_FULL, needs_row & ~has_row)
    leaf = Leaf(parent, choice.action, node, ~is_stored, is_active, slot)
    return tree._replace(size=tree.size + has_row.astype(jnp.int32)), leaf
