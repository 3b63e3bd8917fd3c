"""Upper confidence bounds applied to trees."""

import math
from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from jmcts.backend.reductions import reduce_max, reduce_sum
from jmcts.core.tree import Edges
from jmcts.strategies.rules.exploration import compute_visit_floor
from jmcts.utils.pytree_dataclass import part, static
from jmcts.utils.validation import validate_field, validate_float

# Above any confidence bound, and still finite in float32 when doubled.
_FORCED_SCORE = 1e37


@part
class UCT:
    """Scores an action by `Q(a) + c * spread * sqrt(ln N / N(a))` (Kocsis and Szepesvari, 2006).

    `spread` is the range of the current player's returns in the tree, so one `c` suits rewards of
    any scale. Unvisited actions are selected first, in order of their prior. With a Q network no
    action counts as unvisited: each starts from the network's Q.

    An action is also selected until it has `min(sqrt(N), floor(N / (2 L)))` visits, where L is the
    number of legal actions. Otherwise a few low samples could hide a rare high return.

    Attributes:
        c: The non-negative exploration constant.
        visit_floor: Whether that lower bound on the visits applies.

    Raises:
        TypeError: If `c` is not a number.
        ValueError: If `c` is negative or not finite.
    """

    c: float = 0.5
    _: KW_ONLY
    visit_floor: bool = static(default=True)

    def __post_init__(self) -> None:
        validate_field(self, validate_float, "c", minimum=0)

    def score(self, edges: Edges) -> Array:
        """Computes the upper confidence bounds.

        Args:
            edges: One node's statistics.

        Returns:
            Scores, shape [A].
        """
        sample_counts = edges.visits.astype(jnp.float32)
        total_count = reduce_sum(edges.visits).astype(jnp.float32)
        legal_count = reduce_sum(edges.legal.astype(jnp.int32)).astype(jnp.float32)
        spread = edges.spread
        if edges.seed_visits is not None:
            sample_counts += edges.seed_visits
            total_count += edges.seed_visits * legal_count
            q_range = reduce_max(jnp.where(edges.legal, jnp.abs(edges.q - edges.value), 0))
            spread = jnp.where(spread > 0, spread, q_range)
        # While all returns are equal, any positive bonus works if it survives rounding next to Q.
        spread = jnp.where(spread > 0, spread, jnp.abs(edges.value) + 1e-30)
        bonus_scale = self.c * spread * jnp.sqrt(jnp.log(jnp.maximum(total_count, 1)))
        upper_bound = edges.q + bonus_scale / jnp.sqrt(jnp.maximum(sample_counts, 1e-6))

        min_visits = jnp.float32(1)
        if self.visit_floor:
            weight = 1 / jnp.maximum(legal_count, 1)
            min_visits = jnp.maximum(compute_visit_floor(total_count, weight), 1)
        is_forced = sample_counts < min_visits
        return jnp.where(is_forced, _FORCED_SCORE * (1 + edges.prior), upper_bound)

    def estimate_depth(self, num_actions: int, num_simulations: int) -> int:
        """Estimates the depth of a new tree, which is shallow because every action is tried.

        Args:
            num_actions: A.
            num_simulations: The simulation budget.

        Returns:
            Three times the depth of a balanced tree, plus two.
        """
        return 2 + math.ceil(3 * math.log(num_simulations, max(num_actions, 2)))
