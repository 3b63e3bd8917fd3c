"""Choosing the action to play from the statistics of a root."""

import jax.numpy as jnp
from jax import Array

from jmcts.backend.reductions import reduce_max, reduce_sum, take_entry
from jmcts.core.tree import Edges


def prefer_most_visited(edges: Edges) -> tuple[Array, Array]:
    """Makes the default decision: the most visited action, with ties broken by Q.

    Args:
        edges: The root's edges.

    Returns:
        The preference, shape [A]: Q for the most visited actions, and -inf for the others.
        The policy, shape [A]: the normalized visit counts, or the prior if there are no visits.
    """
    preference = jnp.where(edges.visits == reduce_max(edges.visits), edges.q, -jnp.inf)
    total_visits = reduce_sum(edges.visits)
    policy = jnp.where(total_visits > 0, edges.visits / jnp.maximum(total_visits, 1), edges.prior)
    return preference, policy


def is_lost(returns: Array, player: Array) -> Array:
    """Tests whether another player gets more, which no common offset or scale of returns changes.

    Of proofs with equal returns the shortest is best, so that an episode progresses. Only a loss is
    delayed, because that gives an opponent more moves in which to make a mistake.

    Args:
        returns: Exact returns, indexed by player id, shape [P].
        player: The player to move, shape [].

    Returns:
        A bool, shape [].
    """
    return take_entry(returns, player) < reduce_max(returns)


def get_candidate_mask(
    edges: Edges, proof_lengths: Array, is_solved: Array, is_loss: Array
) -> Array:
    """Finds the actions among which a rule decides when the solver is on.

    Args:
        edges: The root's edges.
        proof_lengths: The number of moves in each action's proof, or 0 if unproven, shape [A].
        is_solved: Whether the root's value is proven, shape [].
        is_loss: `is_lost` of the proven action with the highest Q, shape [].

    Returns:
        A bool mask, shape [A]: the best proven actions if the root is solved or they beat the most
        visited unproven action, and otherwise all legal unproven actions.
    """
    is_proven = proof_lengths > 0
    proven_q = reduce_max(jnp.where(is_proven, edges.q, -jnp.inf))
    has_proven_q = is_proven & (edges.q == proven_q)
    length_scores = jnp.where(is_loss, proof_lengths, -proof_lengths)
    best_score = reduce_max(jnp.where(has_proven_q, length_scores, jnp.iinfo(jnp.int32).min + 1))
    is_best_proven = has_proven_q & (length_scores == best_score)

    is_unproven = edges.legal & ~is_proven
    max_unproven_visits = reduce_max(jnp.where(is_unproven, edges.visits, 0))
    is_most_visited = is_unproven & (edges.visits == max_unproven_visits)
    # Only a proven loss is rejected in favor of an action with an equal or an unknown Q.
    unknown_q = jnp.where(is_loss, edges.value, -jnp.inf)
    q = jnp.where(edges.known, edges.q, unknown_q)
    unproven_q = reduce_max(jnp.where(is_most_visited, q, -jnp.inf))
    prefers_proven = is_proven.any() & jnp.where(
        is_loss, proven_q > unproven_q, proven_q >= unproven_q
    )
    return jnp.where(is_solved | prefers_proven, is_best_proven, is_unproven)
