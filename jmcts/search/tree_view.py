"""A tree during a search, with its tables in the backend's layout."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmcts.backend.base import Node
from jmcts.backend.tables import NONE, ROOT, Columns, Tables
from jmcts.core.result import Status
from jmcts.core.tree import (
    Edges,
    Nodes,
    Outcomes,
    Proofs,
    ReturnRange,
    Tree,
    build_edges,
    get_return_range,
)

_NESTED_TABLES: dict[str, type[Outcomes] | type[Proofs]] = {"outcomes": Outcomes, "proofs": Proofs}
# Tables of which a path update reads at most single entries.
_COLD_TABLES = ("state", "top_logit", "child", *Outcomes._fields)
# Tables that a path update only reads, apart from the last two if there is chance.
_CONSTANT_TABLES = (
    *("parent", "action", "player", "terminal", "depth", "estimate", "legal", "prior"),
    *("reward", "discount"),
)


class TreeView(NamedTuple):
    """The fields of `Tree`, with `Tables` in place of its nodes.

    The tables have the names in `Nodes`, `Outcomes` and `Proofs`. If the search needs them, there
    are also `depth` [N], and the fields of `ReturnRange` [N] as of each node's latest backup.
    """

    tables: Tables
    size: Array
    low: Array
    high: Array
    status: Array
    seed_visits: Array | None

    def set_status_flag(self, flag: Status, is_raised: Array) -> "TreeView":
        """Adds a flag to the status.

        Args:
            flag: The flag.
            is_raised: If False, nothing changes, shape [].

        Returns:
            The updated tree.
        """
        return self._replace(status=self.status | (is_raised.astype(np.int32) * np.int32(flag)))

    def read_root_edges(self) -> Edges:
        """Returns the root as a rule sees it."""
        return_range = get_return_range(self.low, self.high, self.tables.read("player", ROOT))
        return read_edges(Node(self.tables, ROOT), self.seed_visits, return_range)

    def to_tree(self) -> Tree:
        """Returns the same tree in the public layout."""
        columns = self.tables.to_columns()
        for name, group in _NESTED_TABLES.items():
            if group._fields[0] in columns:
                columns = {**columns, name: group(*(columns[field] for field in group._fields))}
        nodes = Nodes(**{name: columns[name] for name in Nodes._fields if name in columns})
        return Tree(nodes, self.size, self.low, self.high, self.status, self.seed_visits)


def read_edges(
    node: Node, seed_visits: Array | None, return_range: ReturnRange | None = None
) -> Edges:
    """Reads one node.

    Args:
        node: The node.
        seed_visits: See `Edges`.
        return_range: Defaults to the node's own, with 0 for a field that has no table.

    Returns:
        The node as a rule sees it.
    """
    if return_range is None:
        entries = map(node.read, ReturnRange._fields)
        return_range = ReturnRange(*(jnp.float32(0) if x is None else x for x in entries))
    return build_edges(node.read, return_range, seed_visits)


def get_columns(tree: Tree, working_tables: set[str]) -> tuple[Columns, Columns]:
    """Lists the tables of a tree, and computes those that exist only during a search.

    Args:
        tree: One tree.
        working_tables: Any of `depth` and the fields of `ReturnRange`.

    Returns:
        The cold and the hot tables, as `Backend.create_tables` takes them.
    """
    columns = {name: table for name, table in tree.nodes._asdict().items() if table is not None}
    for name in _NESTED_TABLES:
        if name in columns:
            columns |= columns.pop(name)._asdict()
    ranges = jax.vmap(get_return_range, (None, None, 0))(tree.low, tree.high, tree.nodes.player)
    columns |= {name: table for name, table in ranges._asdict().items() if name in working_tables}
    if "depth" in working_tables:
        columns["depth"] = _compute_depths(tree.nodes.parent)

    cold = {name: columns.pop(name) for name in _COLD_TABLES if name in columns}
    constant = {name: columns.pop(name) for name in _CONSTANT_TABLES if name in columns}
    return cold, constant | columns


def _compute_depths(parents: Array) -> Array:
    """By pointer doubling: each pass doubles the distance from a node to its `ancestors` entry."""

    def double(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        distances, ancestors = carry
        return distances + distances[ancestors], ancestors[ancestors]

    start = (parents != NONE).astype(np.int32), jnp.maximum(parents, ROOT)
    return lax.fori_loop(0, len(parents).bit_length(), double, start)[0]
