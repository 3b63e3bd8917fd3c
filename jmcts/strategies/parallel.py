"""Schemes for concurrent simulations in one tree, after Liu et al., 2020.

With M workers, an edge has N completed simulations with the mean return Q, and O pending ones. A
scheme defines what the rule sees instead of N and Q, so each scheme works with every rule.
"""

from dataclasses import KW_ONLY

import jax.numpy as jnp

from jmcts.core.protocols import MAX_WORKERS
from jmcts.core.tree import Edges
from jmcts.utils.pytree_dataclass import part, static
from jmcts.utils.validation import validate_field, validate_float, validate_int


@part
class TreeParallel:
    """Ignores pending simulations, so only chance and tie-breaking separate the workers.

    Attributes:
        num_workers: M, the number of concurrent simulations, from 1 to 4,096.
        window: If False, the search runs in rounds: M selections, then M backpropagations. If
            True, a new selection follows each backpropagation, so that M - 1 other simulations are
            always pending, as in the papers.

    Raises:
        TypeError: If `num_workers` is not an int.
        ValueError: If `num_workers` is out of bounds.
    """

    num_workers: int = static()
    _: KW_ONLY
    window: bool = static(default=False)

    def __post_init__(self) -> None:
        validate_field(self, validate_int, "num_workers", maximum=MAX_WORKERS)

    def view(self, edges: Edges) -> Edges:
        """Shows the rule the completed simulations only.

        Args:
            edges: One node's statistics.

        Returns:
            `edges`, unchanged.
        """
        return edges


@part
class LeafParallel(TreeParallel):
    """The workers of a round select the same actions, and each evaluates the leaf.

    Each worker samples its own chance outcomes. The search requires a stochastic env or evaluator.

    Attributes:
        num_workers: M, the number of evaluations of each leaf, from 1 to 4,096.
        window: Must be False.
    """

    as_one = True

    def view(self, edges: Edges) -> Edges:
        """Makes a rule's schedule at the root count whole rounds.

        Args:
            edges: One node's statistics.

        Returns:
            `edges`, with the number of completed rounds in `started`.
        """
        return edges._replace(started=edges.visits // self.num_workers)


@part
class VirtualLoss(TreeParallel):
    """Counts pending simulations as losses.

    The soft form sees `N + virtual_visits * O` visits, of which the added ones have the return
    `-loss`. The hard form sees N visits and the value `Q - loss * O`.

    Attributes:
        num_workers: M, the number of concurrent simulations, from 1 to 4,096.
        window: See `TreeParallel`.
        hard: Whether to use the hard form.
        loss: The non-negative size of a loss. By default it follows the returns in the tree: the
            soft form adds the lowest return, and the hard form subtracts half their range.
        virtual_visits: The visits that the soft form adds for each pending simulation, 1 to 100.

    Raises:
        TypeError: If an option has the wrong type.
        ValueError: If an option is out of bounds, or `hard` is combined with `virtual_visits`.
    """

    _: KW_ONLY
    hard: bool = static(default=False)
    loss: float | None = None
    virtual_visits: int = static(default=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_field(self, validate_int, "virtual_visits", maximum=100)
        if self.hard and self.virtual_visits != 1:
            raise ValueError(
                "virtual_visits has no meaning with hard=True, which adds no visits; "
                f"got virtual_visits={self.virtual_visits}"
            )
        if self.loss is not None:
            validate_field(self, validate_float, "loss", minimum=0)

    def view(self, edges: Edges) -> Edges:
        """Applies a virtual loss for each pending simulation.

        Args:
            edges: One node's statistics.

        Returns:
            `edges`, with a lower `q` and, in the soft form, more `visits`.
        """
        has_pending = edges.pending > 0
        if self.hard:
            loss = edges.spread / 2 if self.loss is None else self.loss
            total_loss = loss * edges.pending.astype(jnp.float32)
            return edges._replace(q=edges.q - total_loss, known=edges.known | has_pending)
        added_visits = self.virtual_visits * edges.pending
        seed_visits = 0 if edges.seed_visits is None else edges.seed_visits
        sample_counts = (edges.visits + added_visits).astype(jnp.float32) + seed_visits
        virtual_weight = added_visits.astype(jnp.float32) / jnp.maximum(sample_counts, 1)
        virtual_return = edges.worst if self.loss is None else -self.loss
        return edges._replace(
            q=edges.q + (virtual_return - edges.q) * virtual_weight,
            visits=edges.visits + added_visits,
            known=edges.known | has_pending,
        )


@part
class WUUCT(TreeParallel):
    """WU-UCT, "watch the unobserved": the rule sees `N + O` visits, and Q unchanged.

    Attributes:
        num_workers: M, the number of concurrent simulations, from 1 to 4,096.
        window: See `TreeParallel`.
    """

    def view(self, edges: Edges) -> Edges:
        """Counts pending simulations as visits.

        Args:
            edges: One node's statistics.

        Returns:
            `edges`, with `N + O` in `visits`.
        """
        return edges._replace(visits=edges.started)


@part
class BUUCT(WUUCT):
    """BU-UCT, "balance the unobserved": `WUUCT` that defers actions with many pending simulations.

    An action is deferred while the mean of its O, over all selections through its node, is at
    least `threshold` times the largest possible mean: M with `window`, and (M + 1) / 2 without.

    Attributes:
        num_workers: M, the number of concurrent simulations, from 1 to 4,096.
        window: See `TreeParallel`.
        threshold: A fraction in (0, 1].

    Raises:
        TypeError: If an option has the wrong type.
        ValueError: If an option is out of bounds.
    """

    _: KW_ONLY
    threshold: float = 0.8

    averages_pending = True

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_field(self, validate_float, "threshold", above=0, maximum=1)

    def view(self, edges: Edges) -> Edges:
        """Counts pending simulations as visits, and defers the actions above the threshold.

        Args:
            edges: One node's statistics.

        Returns:
            `edges`, with `N + O` in `visits` and the deferred actions removed from `legal`.
        """
        max_mean_pending = self.num_workers if self.window else (self.num_workers + 1) / 2
        is_deferred = edges.mean_pending >= self.threshold * max_mean_pending
        return super().view(edges)._replace(legal=edges.legal & ~is_deferred)
