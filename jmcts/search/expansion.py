"""Expansion: the env's step to a leaf, and the leaf's row in the tree."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jmcts.backend.base import Backend
from jmcts.backend.reductions import masked_softmax, reduce_sum
from jmcts.backend.tables import NONE, Columns, Tables, Write
from jmcts.search import chance
from jmcts.search.spec import ExpansionInput, Leaf, LeafEvaluation, SearchSpec, Transition


def expand_leaf(spec: SearchSpec, inputs: ExpansionInput) -> Transition:
    """Steps the env along a simulation's last edge.

    Args:
        spec: The search.
        inputs: From selection.

    Returns:
        The transition to the leaf.
    """
    return spec.model.expand(*inputs)


def write_leaf(
    backend: Backend,
    spec: SearchSpec,
    tables: Tables,
    leaf: Leaf,
    transition: Transition,
    evaluation: LeafEvaluation,
) -> tuple[Tables, Array]:
    """Fills the row of a leaf, if it is new.

    Args:
        backend: Executes the writes.
        spec: The search.
        tables: The tables of one tree.
        leaf: From selection.
        transition: From expansion.
        evaluation: From evaluation.

    Returns:
        The tables, and the leaf's value as in `build_node`, shape [P].
    """
    values = build_node(tables, leaf.parent, leaf.action, transition, evaluation)
    others = []
    if spec.workers.count == 1:  # Otherwise selection has linked the leaf.
        others = link_leaf(tables, leaf)
    elif spec.model.has_chance:  # Another worker may have left its own sample in a stored leaf.
        node = jnp.where(leaf.is_active & ~leaf.is_new, leaf.node, NONE)
        others = [Write(node, {"reward": transition.reward, "discount": transition.discount})]
    row = Write(jnp.where(leaf.is_new, leaf.node, NONE), values)
    return backend.write_node(tables, row, *others), values["estimate"]


def build_node(
    tables: Tables,
    parent: ArrayLike,
    action: ArrayLike,
    transition: Transition,
    evaluation: LeafEvaluation,
) -> Columns:
    """Computes the row of a new node.

    Args:
        tables: The tables of one tree.
        parent: The node's parent, or NONE for the root, shape [].
        action: The action from there, or NONE for the root, shape [].
        transition: The step that led to the node.
        evaluation: The node's evaluation.

    Returns:
        The values that differ from an unused row. `estimate` is NaN if the prior or Q is not
        finite: that reaches the root with the backup, so the loop needs no other check.
    """
    legal = evaluation.legal
    legal_count = reduce_sum(legal.astype(np.int32))
    values = {
        "state": transition.state,
        "player": evaluation.player,
        "terminal": evaluation.terminal,
        "estimate": evaluation.value,
        "parent": parent,
        "action": action,
        "reward": transition.reward,
        "discount": transition.discount,
        "legal": legal,
    }
    if evaluation.logits is None:
        values["prior"] = legal.astype(jnp.float32) / jnp.maximum(legal_count, 1).astype(
            jnp.float32
        )
    else:
        values["prior"], values["top_logit"] = masked_softmax(evaluation.logits, legal)
        values["estimate"] += 0 * values["prior"][0]
    if evaluation.q is not None:
        values["q"] = jnp.where(legal, evaluation.q, 0)
        values["estimate"] += reduce_sum(0 * values["q"])
    if tables.has_table("open_count"):
        values["open_count"] = legal_count
    if tables.has_table("depth"):
        parent_depth = tables.read("depth", jnp.maximum(parent, 0))
        values["depth"] = jnp.where(parent == NONE, 0, parent_depth + 1)
    return values


def is_leaf_added(tables: Tables, leaf: Leaf) -> Array:
    """Tests whether a simulation adds its leaf to the tree.

    Args:
        tables: The tables of one tree.
        leaf: From selection.

    Returns:
        Whether the leaf is new and has a row other than the scratch row, shape [].
    """
    return leaf.is_new & (leaf.node != tables.scratch_index)


def link_leaf(tables: Tables, leaf: Leaf) -> list[Write]:
    """Makes a leaf reachable from its parent, if it has just been given a row.

    Args:
        tables: The tables of one tree.
        leaf: From selection.

    Returns:
        The writes.
    """
    is_added = is_leaf_added(tables, leaf)
    writes = []
    if leaf.outcome_slot is not None:
        writes = chance.link_outcome(
            tables, jnp.where(is_added, leaf.node, NONE), leaf.outcome_slot
        )
        is_added &= leaf.outcome_slot.first_outcome == NONE
    parent = jnp.where(is_added, leaf.parent, NONE)
    return [*writes, Write(parent, {"child": leaf.node}, leaf.action)]
