"""The interface between the search algorithm and the code that executes it.

The search describes what happens at one node of one tree. A backend decides in which order the
nodes and the trees are processed.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Generic, NamedTuple, Protocol, TypeVar

from jax import Array
from jax.typing import ArrayLike

from jmcts.backend.tables import Columns, Tables, Write, read_at
from jmcts.utils.pytrees import PyTree

Carry = TypeVar("Carry")
Message = TypeVar("Message")
Link = TypeVar("Link")
Function = Callable[..., PyTree]


class Node(NamedTuple):
    """One node of one tree.

    Attributes:
        tables: The tables of the tree.
        node_index: The node's row, shape [].
        loaded: Entries of that row that a backend holds, which are newer than those in `tables`.
    """

    tables: Tables
    node_index: ArrayLike
    loaded: Mapping[str, PyTree] = MappingProxyType({})

    def read(self, name: str, cell: Array | None = None) -> PyTree:
        """Reads the node's row, or one cell of it.

        Args:
            name: The table.
            cell: An index in bounds, shape [].

        Returns:
            The entry, or None if there is no such table.
        """
        if name in self.loaded:
            return self.loaded[name] if cell is None else read_at(self.loaded[name], cell)
        return (
            self.tables.read(name, self.node_index, cell) if self.tables.has_table(name) else None
        )


class PathStep(NamedTuple):
    """One node of a path, and the edge that the path takes from it.

    Attributes:
        node: The node.
        action: The path's action, or `NONE` at its leaf, shape [].
        read_edge: Maps a table's name to the cell of that action. A backend may return the whole
            row instead, so the result must be used elementwise, and only for `edge_values`.
    """

    node: Node
    action: Array
    read_edge: Callable[[str], Array]


class Choice(NamedTuple):
    """The step that the next descent through a node takes.

    Attributes:
        action: The action, shape [].
        child: The node that it leads to, or `NONE` if that is not in the tree, shape [].
        child_values: Values that are written to the row of `child` when a descent takes the step.
        extra: Anything else that the search needs if this is a descent's last step.
    """

    action: Array
    child: Array
    child_values: Columns
    extra: PyTree


class TreePolicy(NamedTuple):
    """How a descent moves down a tree.

    The result of each function may change only in an `update_path` that includes the node. So a
    backend may call them during the descent, or cache them at each update, with equal results.

    Attributes:
        choose: Computes a node's `Choice`.
        is_leaf: Whether a descent that enters a node ends there.
        placeholder_choice: Any `Choice` with the right shapes and dtypes.
    """

    choose: Callable[[Node], Choice]
    is_leaf: Callable[[Node], Array]
    placeholder_choice: Choice


class NodeUpdate(NamedTuple):
    """The result of an update at one node of a path.

    Attributes:
        node_values: New values for the node's row in each named table.
        edge_values: New values for the cell of the path's action. They are ignored at a leaf.
        summary: Float arrays, of which `update_path` returns the maxima over the path's edges.
        is_continuing: Whether the update goes on to the parent, shape []; by default it does.
    """

    node_values: Columns
    edge_values: Columns
    summary: PyTree = None
    is_continuing: Array | None = None


@dataclasses.dataclass(frozen=True)
class Recurrence(Generic[Link, Message]):
    """How a message changes on its way from a leaf to the root.

    Attributes:
        message: What the first node receives.
        read_link: Reads all that `propagate` needs from a node, before the node's update.
        propagate: Maps that link and the message that the node receives to the one that it sends.
        compose: If possible, maps a link and the one above it to a single link with their effect.
        identity: With `compose`, the link that changes no message. Its leaves are scalars.
    """

    message: Message
    read_link: Callable[[Node], Link]
    propagate: Callable[[Link, Message], Message]
    compose: Callable[[Link, Link], Link] | None = None
    identity: Link | None = None


class PathUpdate(NamedTuple):
    """An update of each node of a path. Only the messages depend on the order of the nodes.

    Attributes:
        apply: Maps a step of the path and the message that it receives to its new values.
        recurrence: The messages. By default they are None.
        is_started: For an update that sets `is_continuing`, whether it updates the first node.
    """

    apply: Callable[[PathStep, PyTree], NodeUpdate]
    recurrence: Recurrence[PyTree, PyTree] = Recurrence(None, lambda _: None, lambda *_: None)
    is_started: Array | bool = True


class Backend(Protocol):
    """Executes a search on a batch of trees. The tables must include `parent` and `action`.

    The first group of methods maps functions over the batch. Each mapped function takes the
    search's specification as its first argument, whose leaves may differ between trees too. The
    second group works on one tree, inside a function that `map_trees` maps.
    """

    def vectorize(self, function: Function, *, inner_axes: int = 0) -> Function:
        """Vectorises a function over the batch.

        Args:
            function: `function(spec, *args)`, for one tree.
            inner_axes: How many of the innermost batch axes it handles itself.

        Returns:
            The mapped function.
        """

    def map_trees(self, phase: Function) -> Function:
        """Maps a function that changes a tree over the batch.

        Args:
            phase: `phase(spec, tree, *args) -> (tree, output)`. `tree` contains one `Tables`.

        Returns:
            The mapped function.
        """

    def map_leaves(self, function: Function) -> Function:
        """Maps a function over the leaves of one tree's round.

        Args:
            function: `function(spec, *args)`, for one leaf.

        Returns:
            The function, with a worker axis on `args` and on its results.
        """

    def broadcast_to_batch(self, values: PyTree) -> PyTree:
        """Gives each tree the same values.

        Args:
            values: A pytree of arrays.

        Returns:
            `values` with the batch axes in front.
        """

    def run_rounds(
        self,
        round_count: ArrayLike,
        start: Callable[[Carry], PyTree],
        run_round: Callable[[Array, PyTree], PyTree],
        trees: Carry,
    ) -> Carry:
        """Runs the loop over rounds.

        Args:
            round_count: The number of rounds, which may be traced.
            start: Maps `trees` to the loop's carry, a tuple whose first element is the trees.
            run_round: Maps a round's index and the carry to the next carry.
            trees: The initial trees.

        Returns:
            The final trees.
        """

    def create_tables(self, cold: Columns, hot: Columns, placeholder_choice: Choice) -> Tables:
        """Stores the tables of one tree, each of shape [N, ...], in this backend's layout.

        Args:
            cold: Those of which a path update or the tree policy reads at most single entries.
            hot: The rest, with those that path updates write last.
            placeholder_choice: See `TreePolicy`.

        Returns:
            The tables.
        """

    def resume_tables(self, tables: Tables, policy: TreePolicy, size: Array) -> Tables:
        """Prepares tables that an earlier search has filled for descents.

        Args:
            tables: The tables of one tree.
            policy: The tree policy.
            size: The number of rows in use, shape [].

        Returns:
            The tables.
        """

    def write_node(self, tables: Tables, node: Write, *others: Write) -> Tables:
        """Fills the row of a new node.

        Args:
            tables: The tables of one tree.
            node: The node's values, which include its `parent`.
            *others: Further writes, which may share its kernel.

        Returns:
            The updated tables.
        """

    def descend(
        self,
        tables: Tables,
        policy: TreePolicy,
        choose_root: Callable[[Node], Choice] | None,
        is_active: Array,
    ) -> tuple[Tables, Array, Choice]:
        """Follows the tree policy from the root.

        Args:
            tables: The tables of one tree.
            policy: The tree policy.
            choose_root: If given, it replaces `policy.choose` at the root.
            is_active: If False, no statistic changes, and the results are arbitrary but in bounds.

        Returns:
            The tables, the last node at which an action was chosen, and its `Choice`.
        """

    def read_state(self, tables: Tables, node: Array, values: Carry) -> tuple[PyTree, Carry]:
        """Reads the table `state`, before any write that depends on some values.

        Args:
            tables: The tables of one tree.
            node: The row to read, shape [].
            values: A pytree of small arrays.

        Returns:
            The state, and a copy of `values` that the caller must use from then on.
        """

    def update_path(
        self,
        tables: Tables,
        policy: TreePolicy,
        node: Array,
        action: ArrayLike,
        updates: Sequence[PathUpdate],
        *,
        follows_descent: bool,
    ) -> tuple[Tables, PyTree]:
        """Updates a node and all its ancestors.

        Args:
            tables: The tables of one tree.
            policy: The tree policy.
            node: The lowest node, or `NONE` to update nothing, shape [].
            action: The path's action at that node, or `NONE` at a leaf, shape [].
            updates: At each node, an update sees the results of those before it.
            follows_descent: Whether this is the first call after `descend`.

        Returns:
            The tables, and the maxima of the last update's `summary`, or -inf if there is no edge.
        """
