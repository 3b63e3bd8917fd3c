"""Converting a finished tree to mctx's layout. Under `jit`, unused arrays are never computed."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jmcts.core import tree as native
from jmcts.mctx_compat.model import Prediction
from jmcts.mctx_compat.types import Tree

ExtraData = TypeVar("ExtraData")


def compute_root_logits(root: Prediction, noisy_prior: Array | None, *, masked: bool) -> Array:
    """Computes the roots' logits as mctx stores them.

    Args:
        root: The model's prediction for the roots.
        noisy_prior: The prior with Dirichlet noise, shape [B, A], or None if the rule adds none.
        masked: Whether the caller passed `invalid_actions`. If so, mctx subtracts the maximum logit
            and gives invalid actions the lowest float.

    Returns:
        Logits, shape [B, A].
    """
    is_valid = root.invalid == 0
    if noisy_prior is None:
        noiseless_logits = root.logits
        logits = root.logits
    else:
        noiseless_logits = jax.nn.log_softmax(root.logits)
        logits = jnp.log(noisy_prior)
        logits += jax.nn.logsumexp(noiseless_logits, -1, keepdims=True, where=is_valid)
    if not masked:
        return logits
    shifted_logits = logits - jnp.nanmax(noiseless_logits, -1, keepdims=True)
    return jnp.where(is_valid, shifted_logits, jnp.finfo(jnp.float32).min)


def export_tree(
    tree: native.Tree, root_prior_logits: Array, invalid_actions: Array, extra_data: ExtraData
) -> Tree[ExtraData]:
    """Converts one tree to mctx's layout.

    Args:
        tree: A finished tree, with no batch axis.
        root_prior_logits: This tree's row of `compute_root_logits`, shape [A].
        invalid_actions: The root's mask, nonzero for an invalid action, shape [A].
        extra_data: The policy's extra data for this tree.

    Returns:
        The same statistics in mctx's `Tree`, with no batch axis.
    """
    nodes = jax.tree.map(lambda table: table[:-1], tree.nodes)  # drops the scratch row
    logits = jnp.log(nodes.prior / nodes.prior.max(-1, keepdims=True))
    logits += nodes.top_logit[:, None]
    # The edges after the first A are chance outcomes, which mctx does not expose.
    num_actions = invalid_actions.size
    logits = logits[:, :num_actions]
    child_indices = nodes.child[:, :num_actions]
    visits = nodes.visits[:, :num_actions]
    is_allocated = jnp.arange(tree.capacity, dtype=jnp.int32) < tree.size

    def gather_children(table: Array) -> Array:
        return jnp.where(child_indices == native.NONE, 0, table[child_indices])

    return Tree(
        node_visits=nodes.samples,
        raw_values=nodes.estimate[:, 0],
        node_values=nodes.value[:, 0],
        parents=nodes.parent,
        action_from_parent=nodes.action,
        children_index=child_indices,
        children_prior_logits=(
            jnp.where(is_allocated[:, None], logits, 0).at[0].set(root_prior_logits)
        ),
        children_visits=visits,
        children_rewards=gather_children(nodes.reward[:, 0]),
        children_discounts=gather_children(nodes.discount),
        children_values=gather_children(nodes.value[:, 0]),
        embeddings=nodes.state,
        root_invalid_actions=invalid_actions,
        extra_data=extra_data,
    )
