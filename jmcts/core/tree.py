"""The search tree: a row for each state node, and in it a cell for each action."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jmcts.backend.reductions import reduce_sum, take_entry
from jmcts.backend.tables import NONE, ROOT
from jmcts.core.env import State
from jmcts.utils.pytrees import PyTree


class Edges(NamedTuple):
    """One node's actions, which is all that a rule sees. Values are for the player to move.

    During selection, `spread` and `worst` are as of the latest backup through the node: they cover
    all earlier simulations, and that one's return from the node.

    Attributes:
        q: The mean return of each action, shape [A].
        visits: Finished simulations through each action, int32 of shape [A].
        known: Whether `q` holds an estimate, from visits or from a Q network, shape [A].
        prior: Probabilities, 0 where illegal, shape [A].
        legal: True where the action is allowed, shape [A].
        value: The node's mean return, its own estimate included, shape [].
        estimate: The evaluator's value of the node, shape [].
        spread: The highest minus the lowest return in the whole tree, or 0, shape [].
        seed_visits: How many visits a Q network's initial `q` counts as, shape []; else None.
        noisy: Whether returns are random, from chance or from the evaluator.
        worst: The lowest return in the whole tree, or `value` if that is lower, shape [].
        pending: Simulations that have started and not finished, int32 of shape [A].
        started: Pending and finished simulations, whatever a scheme makes of `visits`, shape [A].
        mean_pending: The mean of `pending` after each descent through the node, shape [A].
        has_logits: Whether `prior` comes from the evaluator. If False, it is uniform.
    """

    q: Array
    visits: Array
    known: Array
    prior: Array
    legal: Array
    value: Array
    estimate: Array
    spread: Array
    seed_visits: Array | None = None
    noisy: bool | None = None
    # A search always sets the rest. They are optional for edges that are written by hand.
    worst: Array = None  # type: ignore[assignment]
    pending: Array = None  # type: ignore[assignment]
    started: Array = None  # type: ignore[assignment]
    mean_pending: Array = None  # type: ignore[assignment]
    has_logits: bool | None = None

    def mask_actions(self, allowed: Array) -> "Edges":
        """Restricts the node to some actions, as if no other had ever been legal.

        Args:
            allowed: True for the actions to keep, shape [A].

        Returns:
            The edges, with the prior renormalised.
        """
        prior = jnp.where(allowed, jnp.maximum(self.prior, 1e-30), 0)
        return self._replace(
            visits=jnp.where(allowed, self.visits, 0),
            known=self.known & allowed,
            prior=prior / jnp.maximum(reduce_sum(prior), 1e-30),
            legal=allowed,
            started=jnp.where(allowed, self.started, 0),
        )

    def get_q_range(self, low: Array, high: Array, epsilon: float) -> Array:
        """Computes the divisor that normalises differences of Q.

        Args:
            low: The lowest Q at this node, shape [].
            high: The highest Q at this node, shape [].
            epsilon: A lower bound on the result.

        Returns:
            `high - low`, as in mctx. Where returns are random, that would amplify noise to full
            scale, so the result is at least `spread`.
        """
        return jnp.maximum(jnp.maximum(high - low, self.spread if self.noisy else 0), epsilon)


class Outcomes(NamedTuple):
    """The states that chance has produced after each action. See `jmcts.search.chance`."""

    fingerprint: Array  # [N, 2] uint32 hash of the state
    siblings: Array  # [N, 2] other outcomes of the same action
    outcome_count: Array  # [N] in the row of an action's first outcome, how many it has
    newest_outcome: Array  # [N] in the same row, the last that was added


class Proofs(NamedTuple):
    """A summary of each node's proven actions. See `jmcts.search.solver`."""

    best_return: Array  # [N, P] the exact return of the best one
    best_length: Array  # [N] the length of its proof, or 0 if no action is proven
    open_count: Array  # [N] the number of legal actions that are not proven


class Nodes(NamedTuple):
    """The tables of a tree. Row 0 is the root, and parents come before their children."""

    state: State  # [N, ...]
    player: Array  # [N] the player to move
    terminal: Array  # [N]
    estimate: Array  # [N, P] the evaluator's value
    value: Array  # [N, P] the mean return from here, the estimate included
    samples: Array  # [N] the number of returns in that mean
    # The transition that led here.
    parent: Array  # [N] -1 at the root
    action: Array  # [N]
    reward: Array  # [N, P]
    discount: Array  # [N]
    # The actions from here.
    legal: Array  # [N, A]
    prior: Array  # [N, A]
    top_logit: Array  # [N] the logit of the most probable action
    visits: Array  # [N, A]
    q: Array  # [N, A] the mean return for the player to move
    child: Array  # [N, A] -1 if there is none; with chance, the first outcome
    outcomes: Outcomes | None = None  # only with chance
    # Only with the solver.
    solved: Array | None = None  # [N] whether `value` is exact
    proof_length: Array | None = None  # [N, A] moves to the end where `q` is exact, and else 0
    # Only with several workers. See `Edges`.
    started: Array | None = None  # [N, A]
    mean_pending: Array | None = None  # [N, A]
    proofs: Proofs | None = None  # only with the solver


class Tree(NamedTuple):
    """The statistics of a search.

    Attributes:
        nodes: The tables. Only their first `size` rows are in use. They have `capacity + 1` rows,
            the last of which is scratch space.
        size: The number of nodes, shape [].
        low: Each player's lowest return so far, shape [P].
        high: Each player's highest return so far, shape [P].
        status: The `Status` flags raised so far, shape [].
        seed_visits: See `Edges`.
        env_fingerprint: A hash of the env that was searched, uint32 of shape [2].
    """

    nodes: Nodes
    size: Array
    low: Array
    high: Array
    status: Array
    seed_visits: Array | None = None
    env_fingerprint: Array | None = None

    @property
    def capacity(self) -> int:
        """The number of nodes that the tree can hold."""
        return self.nodes.visits.shape[-2] - 1

    def edges(self, node: ArrayLike = ROOT) -> Edges:
        """Reads one node of one tree.

        Args:
            node: The node's row. Defaults to the root.

        Returns:
            The node as a rule sees it.
        """

        def read(name: str) -> Array | None:
            table = getattr(self.nodes, name)
            return None if table is None else jnp.asarray(table)[node]

        return_range = get_return_range(self.low, self.high, jnp.asarray(self.nodes.player)[node])
        return build_edges(read, return_range, self.seed_visits)


class ReturnRange(NamedTuple):
    """The returns that one player has had in a whole tree."""

    spread: Array  # [] the highest minus the lowest, or 0 before there are any
    lowest_return: Array  # [] +inf before there are any


def get_return_range(low: Array, high: Array, player: Array) -> ReturnRange:
    """Selects one player's range of returns.

    Args:
        low: Each player's lowest return, shape [P].
        high: Each player's highest return, shape [P].
        player: The player, shape [].

    Returns:
        The range.
    """
    return ReturnRange(jnp.maximum(take_entry(high - low, player), 0), take_entry(low, player))


def build_edges(
    read: Callable[[str], PyTree], return_range: ReturnRange, seed_visits: Array | None
) -> Edges:
    """Assembles a rule's view of one node.

    Args:
        read: Maps the name of a table in `Nodes` to the node's row, or to None if it is absent.
        return_range: For the node's player.
        seed_visits: See `Edges`.

    Returns:
        The node's edges.
    """
    player = read("player")
    value = take_entry(read("value"), player)
    q = read("q")
    visits = read("visits")
    legal = read("legal")
    known = visits > 0 if seed_visits is None else legal
    started = read("started")
    mean_pending = read("mean_pending")
    return Edges(
        # An action whose only simulations are pending is assumed to be as good as its node.
        q=q if started is None else jnp.where(~known & (started > 0), value, q),
        visits=visits,
        known=known,
        prior=read("prior"),
        legal=legal,
        value=value,
        estimate=take_entry(read("estimate"), player),
        spread=return_range.spread,
        seed_visits=seed_visits,
        worst=jnp.minimum(return_range.lowest_return, value),
        pending=jnp.zeros_like(visits) if started is None else started - visits,
        started=visits if started is None else started,
        mean_pending=jnp.zeros_like(q) if mean_pending is None else mean_pending,
    )


def get_fill_values(nodes: Nodes) -> Nodes:
    """Describes the unused rows of a tree.

    Args:
        nodes: The tables, for their dtypes.

    Returns:
        For each table, the scalar that those rows hold.
    """
    zeros = jax.tree.map(lambda table: jnp.zeros((), table.dtype), nodes)
    outcomes = zeros.outcomes and zeros.outcomes._replace(siblings=NONE, newest_outcome=NONE)
    return zeros._replace(parent=NONE, action=NONE, child=NONE, outcomes=outcomes)


def create_empty_tree(
    state: State,
    *,
    capacity: int,
    num_actions: int,
    num_players: int,
    has_chance: bool,
    has_solver: bool,
    has_workers: bool,
    averages_pending: bool,
) -> Tree:
    """Creates a tree with no nodes, and only the tables that the search needs.

    Args:
        state: Any state, for its shapes and dtypes.
        capacity: The number of nodes that the tree can hold.
        num_actions: A.
        num_players: P.
        has_chance: Whether to include `outcomes`.
        has_solver: Whether to include `solved`, `proof_length` and `proofs`.
        has_workers: Whether to include `started`.
        averages_pending: Whether to include `mean_pending`.

    Returns:
        A tree of size 0.
    """

    def declare_table(dtype: DTypeLike, *shape: int) -> PyTree:
        return jax.ShapeDtypeStruct((capacity + 1, *shape), dtype)

    outcomes = Outcomes(
        fingerprint=declare_table(np.uint32, 2),
        siblings=declare_table(np.int32, 2),
        outcome_count=declare_table(np.int32),
        newest_outcome=declare_table(np.int32),
    )
    proofs = Proofs(
        best_return=declare_table(np.float32, num_players),
        best_length=declare_table(np.int32),
        open_count=declare_table(np.int32),
    )
    shapes = Nodes(
        state=jax.tree.map(lambda x: declare_table(x.dtype, *x.shape), state),
        player=declare_table(np.int32),
        terminal=declare_table(bool),
        estimate=declare_table(np.float32, num_players),
        value=declare_table(np.float32, num_players),
        samples=declare_table(np.int32),
        parent=declare_table(np.int32),
        action=declare_table(np.int32),
        reward=declare_table(np.float32, num_players),
        discount=declare_table(np.float32),
        legal=declare_table(bool, num_actions),
        prior=declare_table(np.float32, num_actions),
        top_logit=declare_table(np.float32),
        visits=declare_table(np.int32, num_actions),
        q=declare_table(np.float32, num_actions),
        child=declare_table(np.int32, num_actions),
        outcomes=outcomes if has_chance else None,
        solved=declare_table(bool) if has_solver else None,
        proof_length=declare_table(np.int32, num_actions) if has_solver else None,
        started=declare_table(np.int32, num_actions) if has_workers else None,
        mean_pending=declare_table(np.float32, num_actions) if averages_pending else None,
        proofs=proofs if has_solver else None,
    )
    nodes = jax.tree.map(
        lambda table, fill_value: jnp.broadcast_to(fill_value, table.shape),
        shapes,
        get_fill_values(shapes),
    )
    infinity = jnp.full(num_players, np.inf, np.float32)
    return Tree(nodes, size=jnp.int32(0), low=infinity, high=-infinity, status=jnp.int32(0))
