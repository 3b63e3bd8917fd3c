"""The simulations of one round, and the order in which they use a tree."""

import dataclasses
from typing import TypeVar, cast

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jmcts.backend import sequential
from jmcts.backend.base import Function, NodeUpdate, PathStep
from jmcts.backend.reductions import reduce_sum
from jmcts.core.protocols import MAX_WORKERS, Scheme
from jmcts.utils.pytrees import PyTree
from jmcts.utils.running_means import update_mean
from jmcts.utils.validation import require_attributes, validate_int

Count = TypeVar("Count", bound=int | Array)


@dataclasses.dataclass(frozen=True)
class WorkerConfig:
    """What the loop needs to know about a parallel scheme.

    Attributes:
        count: The number of simulations in a round. One worker has no axis and nothing pending.
        window: Whether a selection follows each backup, instead of the last one of the round.
        shares_leaf: Whether the workers of a round break ties alike.
        averages_pending: Whether the tree keeps `Edges.mean_pending`.
    """

    count: int = 1
    window: bool = False
    shares_leaf: bool = False
    averages_pending: bool = False

    @classmethod
    def from_scheme(cls, scheme: Scheme | None) -> "WorkerConfig":
        """Reads and checks the attributes of a scheme.

        Args:
            scheme: The scheme, or None for sequential search.

        Returns:
            Its configuration.

        Raises:
            TypeError: If `scheme` lacks a required member.
            ValueError: If `num_workers` is out of range, or the flags contradict each other.
        """
        if scheme is None:
            return cls()
        require_attributes("parallel", scheme, ["num_workers", "view"])
        config = cls(
            count=validate_int("num_workers", scheme.num_workers, maximum=MAX_WORKERS),
            window=bool(getattr(scheme, "window", False)),
            shares_leaf=bool(getattr(scheme, "as_one", False)),
            averages_pending=bool(getattr(scheme, "averages_pending", False)),
        )
        if config.window and config.shares_leaf:
            raise ValueError(
                f"{type(scheme).__name__} requires window=False (its workers share one leaf), "
                "got window=True"
            )
        return config if config.count > 1 else cls()

    def count_rounds(self, simulation_count: Count) -> Count:
        """Divides simulations into rounds.

        Args:
            simulation_count: The number of simulations.

        Returns:
            The number of rounds, of which the last may be incomplete.
        """
        return cast(Count, (simulation_count + self.count - 1) // self.count)

    def get_simulation_indices(self, round_index: ArrayLike) -> Array:
        """Numbers the simulations of one round.

        Args:
            round_index: The round, shape [].

        Returns:
            Their indices in the search, shape [count], or [] for one worker.
        """
        first = jnp.int32(round_index) * self.count
        return first if self.count == 1 else first + jnp.arange(self.count, dtype=jnp.int32)

    def map_sequentially(self, phase: Function) -> Function:
        """Lets one worker after another run a phase on the same tree.

        Args:
            phase: `phase(spec, tree, context, *args) -> (tree, output)`.

        Returns:
            The same function, with a worker axis on `args` and on `output`.
        """

        def mapped(spec: PyTree, tree: PyTree, context: PyTree, *args: PyTree) -> PyTree:
            return sequential.scan(lambda tree, item: phase(spec, tree, context, *item), tree, args)

        return phase if self.count == 1 else mapped


def increment_pending(step: PathStep, message: None) -> NodeUpdate:
    """Counts a simulation as started on one edge of its path.

    The simulation is pending until its backup adds the visit, so nothing has to be undone.

    Args:
        step: The edge.
        message: Unused.

    Returns:
        The node's new values.
    """
    node_values = {}
    mean = step.node.read("mean_pending")
    if mean is not None:
        is_selected = lax.iota(jnp.int32, len(mean)) == step.action
        started = step.node.read("started") + is_selected.astype(jnp.int32)
        pending = (started - step.node.read("visits")).astype(jnp.float32)
        node_values["mean_pending"] = update_mean(
            mean, pending, jnp.maximum(reduce_sum(started), 1)
        )
    return NodeUpdate(node_values, {"started": step.read_edge("started") + 1})
