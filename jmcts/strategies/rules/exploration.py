"""A lower bound on each action's visits, which holds whatever the returns so far suggest.

Exploration terms scale with the range of the returns seen. A rare high return is not in that range
until it has been sampled, so without a bound the action that leads to it can be abandoned for good.
"""

import jax.numpy as jnp
from jax import Array

# The bound takes at most this fraction of a node's visits, however many actions it has.
_MAX_FORCED_FRACTION = 0.5
_ROUNDING_MARGIN = 1e-4


def compute_visit_floor(total_visits: Array, weights: Array) -> Array:
    """Computes `min(sqrt(N), floor(weight * N / 2))`. An action with fewer visits is selected.

    Args:
        total_visits: N as a float, shape [].
        weights: Each action's share of exploration, which sum to 1. Shape [A], or [] if equal.

    Returns:
        The bound, with the shape of `weights`.
    """
    # Rounded up, the share would force poor returns into the means of nodes with few visits.
    share = jnp.floor((_MAX_FORCED_FRACTION * total_visits) * weights + _ROUNDING_MARGIN)
    return jnp.minimum(jnp.sqrt(total_visits) - _ROUNDING_MARGIN, share)
