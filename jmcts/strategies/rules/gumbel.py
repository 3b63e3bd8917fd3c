"""Policy improvement by planning with Gumbel."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jmcts.backend.reductions import reduce_max, reduce_min, reduce_sum
from jmcts.core.tree import Edges
from jmcts.utils.pytree_dataclass import part, plugin, static
from jmcts.utils.random import Stream
from jmcts.utils.validation import validate_field, validate_float, validate_int

_SMALLEST_NORMAL = np.finfo(np.float32).tiny
_DEFAULT_CONSIDERED = 16
_SIMULATIONS_PER_ACTION = 24


def compute_mixed_value(edges: Edges) -> Array:
    """Interpolates between the node's estimate and the prior-weighted mean of the known Q values.

    Args:
        edges: One node's statistics.

    Returns:
        The mixed value, shape []. The estimate has the weight of one visit.
    """
    weights = jnp.where(edges.known, jnp.maximum(edges.prior, 1e-20), 0)
    # Equal values must give exactly that value, as normalising Q would amplify a rounding error.
    weighted_advantages = weights * (edges.q - edges.estimate)
    advantage = reduce_sum(weighted_advantages) / jnp.maximum(reduce_sum(weights), _SMALLEST_NORMAL)
    total_visits = reduce_sum(edges.visits).astype(jnp.float32)
    return edges.estimate + advantage * (total_visits / (1 + total_visits))


@part
class CompletedQ:
    """The term that `Gumbel` adds to the logits: `sigma = (visit_offset + max N(a)) * scale * Q`.

    Attributes:
        scale: The non-negative weight of Q, `c_scale` in the paper.
        visit_offset: The non-negative offset of the visit count, `c_visit` in the paper.
        epsilon: The lower bound of the range that `rescale` divides by.
        mix: Whether an unknown Q is completed with the mixed value, or with the node's estimate.
        rescale: Whether Q is first normalized by its range. See `Edges.get_q_range`.

    Raises:
        TypeError: If `scale` or `visit_offset` is not a number.
        ValueError: If `scale` or `visit_offset` is negative or not finite.
    """

    _: KW_ONLY
    scale: float = 0.1
    visit_offset: float = 50.0
    epsilon: float = 1e-24
    mix: bool = static(default=True)
    rescale: bool = static(default=True)

    def __post_init__(self) -> None:
        validate_field(self, validate_float, "scale", minimum=0)
        validate_field(self, validate_float, "visit_offset", minimum=0)

    def __call__(self, edges: Edges) -> Array:
        """Completes and scales a node's Q values.

        Args:
            edges: The node's statistics.

        Returns:
            Sigma, shape [A].
        """
        fill_value = compute_mixed_value(edges) if self.mix else edges.estimate
        q = jnp.where(edges.known, edges.q, fill_value)
        scale = (self.visit_offset + reduce_max(edges.visits).astype(jnp.float32)) * self.scale
        if not self.rescale:
            return scale * q
        low = reduce_min(q)
        return (q - low) * (scale / edges.get_q_range(low, reduce_max(q), self.epsilon))


class HalvingSchedule(NamedTuple):
    """Sequential halving, as the visit count that the action of each simulation must already have.

    In a phase that cycles through `width` actions, that count is `(simulation + offset) // width`.
    The widths never grow, so the current phase is the one that gives the largest count.

    Attributes:
        offsets: Each phase's offset, shape [phases].
        widths: The number of actions in each phase, shape [phases].
    """

    offsets: Array
    widths: Array

    @classmethod
    def create(cls, num_considered: Array, num_simulations: Array, max_considered: int) -> Self:
        """Divides a simulation budget among the phases.

        Args:
            num_considered: The number of actions in the first phase, shape [].
            num_simulations: The simulation budget, shape [].
            max_considered: A static upper bound of `num_considered`.

        Returns:
            The schedule.
        """
        width = jnp.maximum(num_considered, 1)
        min_width = jnp.minimum(width, 2)
        num_halvings = jnp.maximum(32 - lax.clz(width - 1), 1)  # ceil(log2(width))
        first_simulation = jnp.int32(0)
        completed_cycles = first_simulation
        offsets = []
        widths = []
        for _ in range(max_considered.bit_length()):
            offsets.append(completed_cycles * width - first_simulation)
            widths.append(width)
            num_cycles = jnp.maximum(lax.div(num_simulations, num_halvings * width), 1)
            first_simulation = first_simulation + num_cycles * width
            completed_cycles = completed_cycles + num_cycles
            width = jnp.maximum(width >> 1, min_width)
        return cls(jnp.stack(offsets), jnp.stack(widths))

    def get_required_visits(self, simulation: Array) -> Array:
        """Looks up one simulation in the schedule.

        Args:
            simulation: The simulation's index in the search, shape [].

        Returns:
            The visit count that its root action must already have, shape [].
        """
        return lax.div(simulation + self.offsets, self.widths).max()


class GumbelRootState(NamedTuple):
    """What `Gumbel` computes once for each search.

    Attributes:
        noise: The scaled Gumbel noise, shape [A].
        logits: The root's logits plus `noise`, shape [A].
        initial_visits: The visits of a reused tree, which the schedule does not count, shape [A].
        schedule: The sequential halving schedule.
    """

    noise: Array
    logits: Array
    initial_visits: Array
    schedule: HalvingSchedule


@part
class Gumbel:
    """The rule of Gumbel MuZero (Danihelka et al., 2022), which suits small simulation budgets.

    The root uses sequential halving. Below it, the visit counts track the improved policy
    `softmax(logits + transform(edges))`, which is also the training target. If returns are
    stochastic, an action below the root also gets at least `P(a) * sqrt(N)` visits.

    Attributes:
        noise: The non-negative scale of the Gumbel noise at the root. 0 plays the best action, and
            1 samples one, for self-play.
        max_considered: The maximum number of root actions in the first phase of the halving. By
            default 16, or one for every 24 simulations if that is more and returns are stochastic.
        transform: Maps a node's edges to the term that is added to its logits, shape [A].

    Raises:
        TypeError: If `noise` is not a number, or `max_considered` is not an int.
        ValueError: If either is out of bounds.
    """

    _: KW_ONLY
    noise: float = 0.0
    max_considered: int | None = static(default=None)
    transform: Callable[[Edges], Array] = plugin("__call__", default=CompletedQ())

    def __post_init__(self) -> None:
        validate_field(self, validate_float, "noise", minimum=0)
        if self.max_considered is not None:
            validate_field(self, validate_int, "max_considered")

    @property
    def samples_action(self) -> ArrayLike:
        """Whether the action to play is a sample, shape []."""
        return self.noise > 0

    def score(self, edges: Edges) -> Array:
        """Scores each action of a node below the root by its deficit of visits.

        Args:
            edges: The node's statistics.

        Returns:
            The improved policy minus the normalized visit counts, shape [A].
        """
        total_visits = reduce_sum(edges.visits).astype(jnp.float32)
        visits = edges.visits.astype(jnp.float32)
        deficit = self._compute_improved_policy(edges) - visits * (1 / (total_visits + 1))
        if not edges.noisy:
            return deficit
        # The improved policy quickly concentrates on one action. Without a lower bound on the
        # others' visits, a Q that is underestimated from its first samples would never recover.
        is_underexplored = visits + 1 <= edges.prior * jnp.sqrt(total_visits)
        return deficit + 2 * is_underexplored.astype(jnp.float32)

    def begin(self, key: Array, edges: Edges, num_simulations: Array) -> GumbelRootState:
        """Samples the root's noise and creates the halving schedule.

        Args:
            key: The PRNG key of the noise.
            edges: The root's statistics before the search.
            num_simulations: The simulation budget, shape [].

        Returns:
            The state for `score_root` and `decide`.
        """
        noise = self.noise * Stream.of(key).gumbel(edges.prior.shape)
        logits = jnp.maximum(jnp.log(edges.prior) + noise, -1e9)
        max_considered = min(self.max_considered or _DEFAULT_CONSIDERED, edges.legal.size)
        num_considered = jnp.int32(max_considered)
        if self.max_considered is None and edges.noisy:
            # Rollouts give no prior, so a fixed number would exclude good actions at any budget.
            num_considered = jnp.maximum(num_simulations // _SIMULATIONS_PER_ACTION, num_considered)
            max_considered = edges.legal.size
        num_considered = jnp.minimum(reduce_sum(edges.legal.astype(jnp.int32)), num_considered)
        schedule = HalvingSchedule.create(num_considered, num_simulations, max_considered)
        return GumbelRootState(noise, logits, _get_started_counts(edges), schedule)

    def score_root(self, root_state: GumbelRootState, edges: Edges, simulation: Array) -> Array:
        """Scores the root's actions for one simulation of sequential halving.

        Args:
            root_state: The result of `begin`.
            edges: The root's statistics.
            simulation: The simulation's index in the search, shape [].

        Returns:
            Scores, shape [A]. They are -inf for the actions that the schedule excludes.
        """
        required_visits = root_state.schedule.get_required_visits(simulation)
        return self._score_candidates(required_visits, root_state, edges)

    def decide(self, key: Array, root_state: GumbelRootState, edges: Edges) -> tuple[Array, Array]:
        """Ranks the actions that remain after the last phase.

        Args:
            key: Unused.
            root_state: The result of `begin`.
            edges: The root's statistics after the search.

        Returns:
            The preference, shape [A], and the improved policy, shape [A].
        """
        max_visits = reduce_max(_get_started_counts(edges) - root_state.initial_visits)
        preference = self._score_candidates(max_visits, root_state, edges)
        return preference, self._compute_improved_policy(edges)

    def estimate_depth(self, num_actions: int, num_simulations: int) -> int:
        """Bounds the depth of a new tree whose root has only legal actions.

        Args:
            num_actions: A.
            num_simulations: The simulation budget.

        Returns:
            An upper estimate of the visits that sequential halving gives to one root action.
        """
        width = min(self.max_considered or _DEFAULT_CONSIDERED, num_actions)
        num_halvings = max((width - 1).bit_length(), 1)
        visits = 0
        remaining = num_simulations
        while width > 2 and remaining > 0:
            num_cycles = max(num_simulations // (num_halvings * width), 1)
            visits += num_cycles
            remaining -= num_cycles * width
            width = max(width // 2, 2)
        return visits + -(-max(remaining, 0) // width)

    def _compute_improved_policy(self, edges: Edges) -> Array:
        sigma = jnp.where(edges.prior > 0, self.transform(edges), np.finfo(np.float32).min)
        weights = edges.prior * jnp.exp(sigma - reduce_max(sigma))
        return weights * (1 / jnp.maximum(reduce_sum(weights), _SMALLEST_NORMAL))

    def _score_candidates(
        self, required_visits: Array, root_state: GumbelRootState, edges: Edges
    ) -> Array:
        is_candidate = _get_started_counts(edges) - root_state.initial_visits == required_visits
        return jnp.where(is_candidate, root_state.logits + self.transform(edges), -jnp.inf)


def _get_started_counts(edges: Edges) -> Array:
    """Returns the completed plus pending simulations [A]. Edges built by a user may lack them."""
    return edges.visits if edges.started is None else edges.started
