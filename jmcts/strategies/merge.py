"""Merging the results of an ensemble's independent trees."""

import functools
import typing
from typing import Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jmcts.backend.reductions import sample_index
from jmcts.core.decisions import get_candidate_mask, is_lost
from jmcts.core.result import Proof, Result, Status
from jmcts.core.tree import NONE, ROOT, Edges, Nodes
from jmcts.utils.random import Stream

Merge = Literal["visits", "weighted-q", "mean-q", "vote"]
MERGES: tuple[Merge, ...] = typing.get_args(Merge)


def merge_results(
    members: Result, merge: Merge, rng: Stream, samples_action: ArrayLike = False
) -> Result:
    """Merges the results of K searches of one state.

    Ties are broken by the votes, then the visits, then Q, then at random. One member's proof holds
    for all.

    Args:
        members: The searches' results, stacked on a leading axis of size K. Of their trees, only
            the roots are read.
        merge: The criterion that chooses the action. See `Ensemble`.
        rng: The random numbers of the choice.
        samples_action: Whether the members' actions are samples, shape []. A majority would
            sharpen their distribution, so `"vote"` then plays the action of a random member.

    Returns:
        One result, with the summed visits, the mean policy and value, and the union of the status
        flags. It keeps the K trees in `tree`, and the rest of `members` in `members`.
    """
    visits = members.visits.sum(0, dtype=jnp.int32)
    q = _average_q(members, merge)
    value = members.value.mean(0)
    proof = None
    candidate_mask = members.tree.nodes.legal[0, ROOT]
    if members.proof is not None:
        proof, q, value = _merge_proofs(members, members.proof, q, value)
        candidate_mask = _get_merged_candidate_mask(members.tree.nodes, proof, q, visits, value)

    best_mask = _get_best_mask(merge, candidate_mask, members.action, visits, q)
    action = sample_index(best_mask, rng.fold(0))
    if merge == "vote":
        is_voter = (members.action >= 0) & candidate_mask[members.action]
        sampled_action = members.action[sample_index(is_voter, rng.fold(1))]
        action = jnp.where(is_voter.any() & samples_action, sampled_action, action)
    # The offset makes the policy uniform if no member gives any weight to a candidate.
    policy = jnp.where(candidate_mask, members.policy.mean(0) + 1e-30, 0)
    status = _merge_statuses(members.status)
    has_no_action = status & int(Status.NO_ACTION) != 0
    is_non_finite = status & int(Status.NOT_FINITE) != 0
    return Result(
        action=jnp.where(has_no_action | is_non_finite, NONE, action),
        policy=jnp.where(
            is_non_finite, jnp.nan, jnp.where(has_no_action, 0, policy / policy.sum())
        ),
        q=q,
        visits=visits,
        value=value,
        status=status,
        tree=members.tree,
        proof=proof,
        members=members._replace(tree=None),  # type: ignore[arg-type]
    )


def _average_q(members: Result, merge: Merge) -> Array:
    """Averages Q [A] over the members that visited each action, or over all if none did."""
    is_visited = members.visits > 0
    weights = is_visited.astype(jnp.int32) if merge == "mean-q" else members.visits
    weights = weights + (~is_visited.any(0, keepdims=True)).astype(jnp.int32)
    # Offsets from a member's Q keep equal values equal, whatever their weights.
    base_q = members.q[weights.argmax(0), jnp.arange(weights.shape[1])]
    return base_q + jnp.average(members.q - base_q[None], 0, weights.astype(jnp.float32))


def _merge_proofs(
    members: Result, proofs: Proof, q: Array, value: Array
) -> tuple[Proof, Array, Array]:
    """Returns the union of the proofs, and `q` [A] and `value` [P] made exact where proven."""
    # For each action, the first member that proved it.
    proof_index = (proofs.proven.argmax(0), jnp.arange(len(q)))
    proof = Proof(proofs.solved.any(), proofs.proven.any(0), proofs.length[proof_index])
    q = jnp.where(proof.proven, members.q[proof_index], q)
    value = jnp.where(proof.solved, members.value[proofs.solved.argmax()], value)
    return proof, q, value


def _get_merged_candidate_mask(
    nodes: Nodes, proof: Proof, q: Array, visits: Array, value: Array
) -> Array:
    """Applies `get_candidate_mask` to the merged root. `nodes` has a leading axis of size K."""
    assert nodes.proofs is not None
    player = nodes.player[0, ROOT]
    legal = nodes.legal[0, ROOT]
    best_returns = nodes.proofs.best_return[:, ROOT]
    has_proof = nodes.proofs.best_length[:, ROOT] > 0
    best_member = jnp.argmax(jnp.where(has_proof, best_returns[:, player], -jnp.inf))
    edges = Edges(
        q=q,
        visits=visits,
        known=visits > 0,
        prior=legal,
        legal=legal,
        value=value[player],
        estimate=value[player],
        spread=jnp.float32(0),
    )
    is_loss = is_lost(best_returns[best_member], player)
    return get_candidate_mask(edges, proof.length, proof.solved, is_loss)


def _get_best_mask(
    merge: Merge, candidate_mask: Array, member_actions: Array, visits: Array, q: Array
) -> Array:
    """Narrows the candidates [A] by the merge's criterion, then by each tie-breaker."""
    votes = (member_actions[:, None] == jnp.arange(len(q), dtype=jnp.int32)[None]).sum(0)
    visited_q = jnp.where(visits > 0, q, -jnp.inf)
    criteria = {"visits": visits, "weighted-q": visited_q, "mean-q": visited_q, "vote": votes}
    best_mask = candidate_mask
    for scores in (criteria[merge], votes, visits, visited_q):
        best_mask &= scores == scores.max(where=best_mask, initial=scores.min())
    return best_mask


def _merge_statuses(statuses: Array) -> Array:
    """Returns the union [] of the flags in `statuses` [K]."""
    return functools.reduce(jnp.bitwise_or, [(statuses & int(flag)).max() for flag in Status])
