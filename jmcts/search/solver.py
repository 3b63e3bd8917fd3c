"""MCTS-Solver (Winands et al., 2008): exact values, from the ends of episodes upwards.

A node is solved when all its actions are proven, or when one of them gives the player to move the
highest return that the env can pay. Only a terminal node starts a proof, so none rests on an
estimate. Exact values replace the means in `value` and `q`, where every rule sees them.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jmcts.backend.base import Node, NodeUpdate, PathStep, PathUpdate, Recurrence
from jmcts.backend.reductions import take_entry
from jmcts.core.decisions import is_lost
from jmcts.core.tree import Edges

# The weight of a node's value in the smoothed Q of a proven action, in visits.
_SMOOTHING_VISITS = 2.0


class _Proof(NamedTuple):
    """What a node tells its parent about the edge between them."""

    edge_return: Array  # [P]
    length: Array  # [] moves to the end of the episode


class _ProofLink(NamedTuple):
    """What decides the proof that a node sends, given the one that it receives."""

    player: Array  # []
    best_return: Array  # [P] see `Proofs`
    best_length: Array  # []
    best_q: Array  # [] the player's entry of `best_return`, or -inf if no action is proven
    length_sign: Array  # [] 1 if a shorter proof of an equal return is better, and -1 if not
    reward: Array  # [P] of the edge that leads to the node
    discount: Array  # []


def propagate_proof(is_terminal: Array, num_players: int, max_return: Array) -> PathUpdate:
    """Describes the proofs that follow from a leaf.

    A terminal node has no open action, so it is solved as if by one proven action with return 0.

    Args:
        is_terminal: Whether the leaf is a newly stored terminal node, shape [].
        num_players: P.
        max_return: The highest return that a player can get, shape [].

    Returns:
        The update, which ends at the first node that it does not solve.
    """
    recurrence = Recurrence(
        message=_Proof(jnp.zeros(num_players, jnp.float32), jnp.int32(0)),
        read_link=_read_link,
        propagate=_extend_proof,
    )
    return PathUpdate(functools.partial(_record_proof, max_return), recurrence, is_terminal)


def _read_link(node: Node) -> _ProofLink:
    player = node.read("player")
    best_return = node.read("best_return")
    best_length = node.read("best_length")
    best_q = jnp.where(best_length > 0, take_entry(best_return, player), -jnp.inf)
    return _ProofLink(
        player,
        best_return,
        best_length,
        best_q,
        length_sign=jnp.where(is_lost(best_return, player), jnp.int32(-1), jnp.int32(1)),
        reward=node.read("reward"),
        discount=node.read("discount"),
    )


def _accept_proof(link: _ProofLink, proof: _Proof) -> _Proof:
    """Returns the node's best proven action, now that one more is proven."""
    q = take_entry(proof.edge_return, link.player)
    wins_tie = link.length_sign * (proof.length - link.best_length) < 0
    is_best = (q > link.best_q) | ((q == link.best_q) & wins_tie)
    return _Proof(
        jnp.where(is_best, proof.edge_return, link.best_return),
        jnp.where(is_best, proof.length, link.best_length),
    )


def _extend_proof(link: _ProofLink, proof: _Proof) -> _Proof:
    best = _accept_proof(link, proof)
    return _Proof(link.reward + link.discount * best.edge_return, best.length + 1)


def _record_proof(max_return: Array, step: PathStep, proof: _Proof) -> NodeUpdate:
    node = step.node
    best = _accept_proof(_read_link(node), proof)
    q = take_entry(proof.edge_return, node.read("player"))
    open_count = jnp.maximum(node.read("open_count") - 1, 0)
    solves_node = ~node.read("solved") & ((open_count == 0) | (q >= max_return))
    return NodeUpdate(
        node_values={
            "best_return": best.edge_return,
            "best_length": best.length,
            "open_count": open_count,
            "solved": node.read("solved") | solves_node,
            "value": jnp.where(solves_node, best.edge_return, node.read("value")),
        },
        edge_values={"q": q, "proof_length": proof.length},
        is_continuing=solves_node,
    )


def smooth_proven_q(edges: Edges, proof_lengths: Array) -> Edges:
    """Makes a proven Q approach its exact value as visits add up, for selection among rollouts.

    If a losing move were dropped at once, a position with many of them would look as safe as one
    with none. On solved Connect Four positions, that adds half a percentage point of mistakes.

    Args:
        edges: One node.
        proof_lengths: Positive where an action is proven, shape [A].

    Returns:
        `edges` with the smoothed Q.
    """
    # As a correction to Q, it adds no rounding error where all returns are equal.
    weight = _SMOOTHING_VISITS / (edges.visits.astype(jnp.float32) + _SMOOTHING_VISITS)
    smoothed_q = edges.q + weight * (edges.value - edges.q)
    return edges._replace(q=jnp.where(proof_lengths > 0, smoothed_q, edges.q))
