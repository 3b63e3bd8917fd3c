"""Drawing a search tree as a Graphviz graph."""

import os
from collections.abc import Sequence

import graphviz
import jax
import numpy as np

from jmcts.core.env import Env, State
from jmcts.core.tree import Nodes, Tree
from jmcts.utils.paths import validate_local_path
from jmcts.utils.validation import validate_int

_SOURCE_FORMATS = ("dot", "gv")
_FORMATS = (*_SOURCE_FORMATS, "svg", "png", "pdf")
_MAX_LABEL_LINES = 12
_MAX_LABEL_COLUMNS = 40
_PROVEN_COLORS = {"win": "#b7e4c7", "draw": "#e9ecef", "loss": "#f8c4c4", None: "white"}


def tree_graph(tree: Tree, env: Env, *, max_nodes: int = 25) -> graphviz.Digraph:
    """Draws the most visited states as boxes, and the actions between them as ellipses.

    A value is for the player who moves at that state, or who takes that action. Proven wins are
    green, losses red and draws grey.

    Args:
        tree: One search's `result.tree`, with no batch axis.
        env: The env that was searched. Its `render` and `action_names` are used if it has them.
        max_nodes: The maximum number of states.

    Returns:
        The graph, which a notebook displays and `save` writes.

    Raises:
        ValueError: If `tree` is a batch of trees, or `max_nodes` is below 1.
    """
    if tree.size.ndim:
        raise ValueError(
            f"tree is a batch of trees with shape {tree.size.shape}, expected one tree; "
            "select one with jax.tree.map(lambda x: x[i], tree)"
        )
    nodes = jax.tree.map(lambda table: table[: int(tree.size)], jax.device_get(tree.nodes))
    # A parent has at least its child's samples and a lower index, so it ranks before the child.
    ranking = np.argsort(-nodes.samples, kind="stable")
    drawn_indices = np.sort(ranking[: validate_int("max_nodes", max_nodes)])
    hidden_child_counts = np.bincount(
        np.delete(nodes.parent, drawn_indices), minlength=len(nodes.parent)
    )

    graph = graphviz.Digraph(node_attr={"fontname": "monospace", "fontsize": "10"})
    drawn_action_ids = set()
    for node_index in drawn_indices.tolist():
        state_id = f"s{node_index}"
        _add_state(graph, state_id, env, nodes, node_index, hidden_child_counts[node_index])
        parent_index = int(nodes.parent[node_index])
        if parent_index < 0:
            continue
        action = int(nodes.action[node_index])
        action_id = f"a{parent_index}_{action}"
        if action_id not in drawn_action_ids:  # With chance, an action has several children.
            drawn_action_ids.add(action_id)
            _add_action(graph, action_id, env, nodes, parent_index, action)
            graph.edge(f"s{parent_index}", action_id)
        graph.edge(action_id, state_id)
    return graph


def save(graph: graphviz.Digraph, path: str | os.PathLike[str]) -> None:
    """Writes a graph in the format of the file's extension.

    Args:
        graph: A graph, such as that of `tree_graph`.
        path: The file to write: .dot or .gv, or with Graphviz installed .svg, .png or .pdf.

    Raises:
        ValueError: If the extension is unsupported, or needs Graphviz and that is not installed.
        OSError: If the file cannot be written.
    """
    path = validate_local_path("path", path)
    extension = path.suffix.lower().removeprefix(".")
    if extension not in _FORMATS:
        raise ValueError(f"{path} must end in one of .{', .'.join(_FORMATS)}")
    if extension in _SOURCE_FORMATS:
        path.write_bytes(graph.source.encode())
        return
    try:
        path.write_bytes(graph.pipe(format=extension))
    except graphviz.ExecutableNotFound:
        raise ValueError(
            f"writing a .{extension} file requires Graphviz's `dot` program; a .dot file does not"
        ) from None


def format_proof(nodes: Nodes, node_index: int, action: int) -> str | None:
    """Describes the solver's proof of one action.

    Args:
        nodes: The tables of one tree.
        node_index: The node at which the action is taken.
        action: The action.

    Returns:
        Text such as `win in 3`, or `exactly +0.590` with one player. None if there is no proof.
    """
    returns = _get_proven_returns(nodes, node_index, action)
    if returns is None or nodes.proof_length is None:
        return None
    if len(returns) == 1:
        return f"exactly {returns[0]:+.3f}"
    outcome = _classify_outcome(returns, int(nodes.player[node_index]))
    return f"{outcome} in {nodes.proof_length[node_index, action]}"


def _get_proven_returns(nodes: Nodes, node_index: int, action: int) -> np.ndarray | None:
    """Returns the exact returns [P] of an action, or None if it is not proven."""
    if nodes.proof_length is None or not nodes.proof_length[node_index, action]:
        return None
    child = nodes.child[node_index, action]
    return np.asarray(nodes.reward[child] + nodes.discount[child] * nodes.value[child])


def _classify_outcome(returns: np.ndarray, player: int) -> str:
    """Compares a player's return with the best other player's, or with 0 if there is none."""
    margin = returns[player] - max(np.delete(returns, player), default=0)
    if margin == 0:
        return "draw"
    return "win" if margin > 0 else "loss"


def _add_state(
    graph: graphviz.Digraph,
    vertex_id: str,
    env: Env,
    nodes: Nodes,
    node_index: int,
    hidden_child_count: int,
) -> None:
    node = jax.tree.map(lambda table: table[node_index], nodes)
    value = float(node.value[node.player])
    lines = [*_render_small_state(env, node.state), f"N={node.samples:,} V={value:+.3f}"]
    if hidden_child_count:
        lines.append(f"({hidden_child_count} more below)")
    outcome = _classify_outcome(node.value, int(node.player)) if node.solved else None
    _add_vertex(graph, vertex_id, "box", lines, outcome)


def _add_action(
    graph: graphviz.Digraph, vertex_id: str, env: Env, nodes: Nodes, node_index: int, action: int
) -> None:
    names = getattr(env, "action_names", None)
    q = float(nodes.q[node_index, action])
    lines = [
        str(names[action] if names else action + 1),
        f"N={nodes.visits[node_index, action]:,}",
        format_proof(nodes, node_index, action) or f"Q={q:+.3f}",
    ]
    returns = _get_proven_returns(nodes, node_index, action)
    outcome = None if returns is None else _classify_outcome(returns, int(nodes.player[node_index]))
    _add_vertex(graph, vertex_id, "ellipse", lines, outcome)


def _add_vertex(
    graph: graphviz.Digraph,
    vertex_id: str,
    shape: str,
    lines: Sequence[str],
    outcome: str | None,
) -> None:
    # Text from the env must not be interpreted as escape sequences or as an HTML label.
    label = graphviz.nohtml("\\n".join(graphviz.escape(line) for line in lines))
    graph.node(vertex_id, label, shape=shape, style="filled", fillcolor=_PROVEN_COLORS[outcome])


def _render_small_state(env: Env, state: State) -> list[str]:
    """Returns the lines of `env.render(state)`, or none if they are too large for a label."""
    lines = env.render(state).splitlines() if hasattr(env, "render") else []
    if len(lines) > _MAX_LABEL_LINES or any(len(line) > _MAX_LABEL_COLUMNS for line in lines):
        return []
    return lines
