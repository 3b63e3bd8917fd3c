"""The principal variation: the moves that a search expects after one of its root actions."""

import numpy as np

from jmcts import Tree
from jmcts.core.tree import Nodes

_MAX_VARIATION_LENGTH = 12
_MIN_VARIATION_VISITS = 2  # An action with one visit is exploration, not a preference.


def find_principal_variation(tree: Tree, first_action: int) -> list[int]:
    """Follows the proof through solved nodes, and the most visited actions through the others.

    Args:
        tree: One tree of NumPy arrays, with no batch axis.
        first_action: An action of the root.

    Returns:
        `first_action` and the actions after it. With chance, they follow the most visited outcome.
    """
    nodes = tree.nodes
    parents = nodes.parent[: int(tree.size)]
    incoming_actions = nodes.action[: int(tree.size)]
    node_index = 0
    variation = [first_action]
    while len(variation) < _MAX_VARIATION_LENGTH:
        children = np.flatnonzero((parents == node_index) & (incoming_actions == variation[-1]))
        if not children.size:
            break
        remaining_length = int(_get_proof_lengths(nodes, node_index)[variation[-1]]) - 1
        node_index = int(children[nodes.samples[children].argmax()])
        if remaining_length > 0:
            action = _select_proof_action(nodes, node_index, remaining_length)
        else:
            action = _select_most_visited_action(nodes, node_index)
        if action is None:
            break
        variation.append(action)
    return variation


def _get_proof_lengths(nodes: Nodes, node_index: int) -> np.ndarray:
    """Returns the proof length of each action [A], which is 0 where there is no proof."""
    if nodes.proof_length is None:
        return np.zeros(nodes.q.shape[-1], np.int32)
    return np.asarray(nodes.proof_length[node_index])


def _select_proof_action(nodes: Nodes, node_index: int, length: int) -> int | None:
    """Returns the action that gives a solved node its value, in `length` moves."""
    proof_lengths = _get_proof_lengths(nodes, node_index)

    def rank_action(action: int) -> tuple[float, bool, int]:
        # With three or more players, actions of equal Q can differ in the other players' returns.
        child = nodes.child[node_index, action]
        returns = nodes.reward[child] + nodes.discount[child] * nodes.value[child]
        return (
            float(nodes.q[node_index, action]),
            bool(np.allclose(returns, nodes.value[node_index])),
            -abs(int(proof_lengths[action]) - length),
        )

    return max(np.flatnonzero(proof_lengths).tolist(), key=rank_action, default=None)


def _select_most_visited_action(nodes: Nodes, node_index: int) -> int | None:
    """Skips an action that is proven worse than another, whatever its visits before the proof."""
    visits = np.asarray(nodes.visits[node_index])
    q = np.asarray(nodes.q[node_index])
    best_q = q.max(where=visits > 0, initial=-np.inf)
    visits = np.where((_get_proof_lengths(nodes, node_index) > 0) & (q < best_q), 0, visits)
    return int(visits.argmax()) if visits.max() >= _MIN_VARIATION_VISITS else None
