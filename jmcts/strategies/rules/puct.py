"""The prior-weighted rule of AlphaZero and MuZero."""

from collections.abc import Callable
from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jmcts.backend.reductions import masked_softmax, reduce_max, reduce_min, reduce_sum
from jmcts.core.decisions import prefer_most_visited
from jmcts.core.tree import Edges
from jmcts.strategies.rules.exploration import compute_visit_floor
from jmcts.utils.pytree_dataclass import part, plugin
from jmcts.utils.random import Stream
from jmcts.utils.validation import validate_field, validate_float

# Far above the range of normalized Q, and small enough to keep the order of the scores.
_FORCED_BONUS = 64.0


def normalize_q_by_siblings(edges: Edges, epsilon: float = 1e-30) -> Array:
    """Normalizes Q by the minimum and the range of the known Q values and the node's value.

    Args:
        edges: One node's statistics.
        epsilon: The lower bound of the range. See `Edges.get_q_range`.

    Returns:
        Values in [0, 1], shape [A]. They are 0 where Q is unknown.
    """
    completed_q = jnp.where(edges.known, edges.q, edges.value)
    low = jnp.minimum(reduce_min(completed_q), edges.value)
    high = jnp.maximum(reduce_max(completed_q), edges.value)
    return jnp.where(edges.known, edges.q - low, 0) / edges.get_q_range(low, high, epsilon)


@part
class PUCT:
    """The rule of MuZero (Schrittwieser et al., 2020).

    An action's score is `Qn(a) + P(a) * sqrt(N) / (1 + N(a)) * (c + ln((N + c_base + 1) / c_base))`
    where `Qn = transform(edges)`, and N is one more than the sum of the visit counts N(a). If
    returns are stochastic, an action also gets at least `min(sqrt(N), floor(P(a) * N / 2))` visits.
    If the evaluator gives neither logits nor Q, each action is first tried once.

    Attributes:
        c: The non-negative exploration constant.
        c_base: The positive visit count at which exploration starts to grow.
        noise: The weight in [0, 1] of Dirichlet noise in the root's prior, for self-play.
        noise_alpha: The positive concentration of that noise, which covers the legal actions.
        temperature: At 0 the most visited action is played. A positive T samples an action in
            proportion to `N(a) ** (1 / T)`.
        transform: Maps a node's edges to normalized Q values, shape [A].

    Raises:
        TypeError: If a float option is not a number.
        ValueError: If a float option is out of bounds.
    """

    c: float = 1.25
    _: KW_ONLY
    c_base: float = 19652.0
    noise: float = 0.0
    noise_alpha: float = 0.3
    temperature: float = 0.0
    transform: Callable[[Edges], Array] = plugin("__call__", default=normalize_q_by_siblings)

    def __post_init__(self) -> None:
        validate_field(self, validate_float, "c", minimum=0)
        validate_field(self, validate_float, "c_base", above=0)
        validate_field(self, validate_float, "noise", minimum=0, maximum=1)
        validate_field(self, validate_float, "noise_alpha", above=0)
        validate_field(self, validate_float, "temperature", minimum=0)

    @property
    def samples_action(self) -> ArrayLike:
        """Whether the action to play is a sample, shape []."""
        return self.temperature > 0

    def score(self, edges: Edges) -> Array:
        """Scores the actions of a node below the root.

        Args:
            edges: The node's statistics.

        Returns:
            Scores, shape [A].
        """
        node_visits = reduce_sum(edges.visits).astype(jnp.float32) + 1
        prior_weight = jnp.sqrt(node_visits) * (
            self.c + jnp.log((node_visits + self.c_base + 1) / self.c_base)
        )
        counts = edges.visits.astype(jnp.float32) + 1
        scores = self.transform(edges) + prior_weight * edges.prior / counts
        if edges.has_logits is False:
            # Unvisited actions have the lowest Q, so only a prior could draw the search to them.
            scores = jnp.where(edges.known | (edges.visits > 0), scores, scores + 2 * _FORCED_BONUS)
        if edges.noisy:
            is_forced = counts - 1 < compute_visit_floor(node_visits - 1, edges.prior)
            scores = jnp.where(is_forced, scores + _FORCED_BONUS, scores)
        return scores

    def begin(self, key: Array, edges: Edges, num_simulations: Array) -> Array:
        """Mixes Dirichlet noise into the root's prior. The tree keeps the original prior.

        Args:
            key: The PRNG key of the noise.
            edges: The root's statistics.
            num_simulations: Unused.

        Returns:
            The noisy prior, shape [A].
        """
        log_gammas = Stream.of(key).log_gamma(self.noise_alpha, edges.legal & (self.noise > 0))
        dirichlet_noise, _ = masked_softmax(log_gammas, edges.legal)
        return (1 - self.noise) * edges.prior + self.noise * dirichlet_noise

    def score_root(self, noisy_prior: Array, edges: Edges, simulation: Array) -> Array:
        """Scores the root's actions with the noisy prior.

        Args:
            noisy_prior: The result of `begin`, shape [A].
            edges: The root's statistics.
            simulation: Unused.

        Returns:
            Scores, shape [A].
        """
        return self.score(edges._replace(prior=noisy_prior))

    def decide(self, key: Array, noisy_prior: Array, edges: Edges) -> tuple[Array, Array]:
        """Ranks the root's actions by their visit counts, with noise if `temperature` is positive.

        Args:
            key: The PRNG key that samples the action.
            noisy_prior: Unused.
            edges: The root's statistics after the search.

        Returns:
            The preference, shape [A], and the normalized visit counts, shape [A].
        """
        preference, policy = prefer_most_visited(edges)
        noisy_logits = jnp.log(policy) + self.temperature * Stream.of(key).gumbel(policy.shape)
        return jnp.where(self.temperature > 0, noisy_logits, preference), policy
