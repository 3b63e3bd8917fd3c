"""Stochastic MuZero as a deterministic search, in which actions and chance outcomes alternate.

With C chance outcomes, a node has A + C edges. The first A are legal at a decision node, and the
last C at an afterstate.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jmcts.backend.isolation import get_plain_shapes
from jmcts.backend.sharding import use_plain_types_if_needed
from jmcts.core.tree import Edges
from jmcts.mctx_compat.model import Prediction
from jmcts.mctx_compat.types import (
    ChanceRecurrentFn,
    DecisionRecurrentFn,
    RecurrentFn,
    RecurrentFnOutput,
    RecurrentState,
    StochasticRecurrentState,
)
from jmcts.strategies.rules import PUCT
from jmcts.utils.pytree_dataclass import part, static
from jmcts.utils.pytrees import PyTree, select_pytree
from jmcts.utils.validation import require_attributes, validate_array


@part
class AlternatingRule:
    """A rule that applies `rule` at decision nodes, and follows the prior at afterstates.

    Attributes:
        rule: The rule of the decision nodes, which sees only their first A edges.
        num_actions: A.
    """

    rule: PUCT
    num_actions: int = static()

    def score(self, edges: Edges) -> Array:
        """Scores the edges of either kind of node.

        Args:
            edges: One node's statistics, with A + C edges.

        Returns:
            Scores, shape [A + C]. The outcome with the highest `prior / (visits + 1)` scores 1, and
            the other outcomes 0.
        """
        outcome_priorities = (edges.prior / jnp.float32(edges.visits + 1))[self.num_actions :]
        is_next_outcome = jnp.arange(outcome_priorities.size) == outcome_priorities.argmax()
        action_scores = self.rule.score(self._slice_actions(edges))
        return jnp.concatenate([action_scores, is_next_outcome.astype(jnp.float32)])

    def begin(self, key: Array, edges: Edges, num_simulations: Array) -> Array:
        """Calls `PUCT.begin` on the root's actions.

        Args:
            key: The PRNG key of the noise.
            edges: The root's statistics, with A + C edges.
            num_simulations: The simulation budget, shape [].

        Returns:
            The noisy prior, shape [A].
        """
        return self.rule.begin(key, self._slice_actions(edges), num_simulations)

    def score_root(self, noisy_prior: Array, edges: Edges, simulation: Array) -> Array:
        """Calls `PUCT.score_root` on the root's actions.

        Args:
            noisy_prior: The result of `begin`, shape [A].
            edges: The root's statistics, with A + C edges.
            simulation: The simulation's index in the search, shape [].

        Returns:
            Scores, padded with zeros to shape [A + C].
        """
        scores = self.rule.score_root(noisy_prior, self._slice_actions(edges), simulation)
        return self._pad_outcomes(scores, edges)

    def decide(self, key: Array, noisy_prior: Array, edges: Edges) -> tuple[Array, Array]:
        """Calls `PUCT.decide` on the root's actions.

        Args:
            key: The PRNG key that samples the action.
            noisy_prior: The result of `begin`, shape [A].
            edges: The root's statistics after the search, with A + C edges.

        Returns:
            The preference and the policy, each padded with zeros to shape [A + C].
        """
        preference, policy = self.rule.decide(key, noisy_prior, self._slice_actions(edges))
        return self._pad_outcomes(preference, edges), self._pad_outcomes(policy, edges)

    def _slice_actions(self, edges: Edges) -> Edges:
        return jax.tree.map(
            lambda field: field[: self.num_actions] if jnp.ndim(field) else field, edges
        )

    def _pad_outcomes(self, action_values: Array, edges: Edges) -> Array:
        return _pad_last_axis(action_values, after=edges.q.size - self.num_actions)


def create_root_state(
    params: PyTree,
    key: Array,
    decision_recurrent_fn: DecisionRecurrentFn,
    embedding: RecurrentState,
    prediction: Prediction,
) -> tuple[StochasticRecurrentState, int]:
    """Creates the root states, which are decision nodes.

    Args:
        params: The model's weights.
        key: The caller's PRNG key.
        decision_recurrent_fn: The user's function, which is traced only for its output shapes.
        embedding: The root embeddings, shape [B, ...].
        prediction: The roots' prediction.

    Returns:
        The root states, and C.

    Raises:
        TypeError: If `decision_recurrent_fn` does not return a `DecisionRecurrentFnOutput`.
    """
    batch_size = len(prediction.value)
    actions = jax.ShapeDtypeStruct((batch_size,), jnp.int32)
    with use_plain_types_if_needed(prediction):
        output, afterstate_shapes = jax.eval_shape(
            lambda *arguments: decision_recurrent_fn(params, *arguments),
            get_plain_shapes(key),
            actions,
            get_plain_shapes(embedding),
        )
    require_attributes(
        "decision_recurrent_fn's output", output, ["chance_logits", "afterstate_value"]
    )
    state = StochasticRecurrentState(
        state_embedding=embedding,
        afterstate_embedding=jax.tree.map(
            lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), afterstate_shapes
        ),
        is_decision_node=jnp.ones(batch_size, bool),
    )
    return state, output.chance_logits.shape[-1]


def get_invalid_mask(num_actions: int, num_outcomes: int, state: StochasticRecurrentState) -> Array:
    """Masks the edges that belong to the other kind of node.

    Args:
        num_actions: A.
        num_outcomes: C.
        state: A batch of B states.

    Returns:
        A bool mask, shape [B, A + C], in which True means invalid.
    """
    is_action = jnp.arange(num_actions + num_outcomes) < num_actions
    return state.is_decision_node[:, None] != is_action[None]


def make_recurrent_fn(
    decision_recurrent_fn: DecisionRecurrentFn,
    chance_recurrent_fn: ChanceRecurrentFn,
    num_actions: int,
    num_outcomes: int,
) -> RecurrentFn:
    """Combines Stochastic MuZero's two functions into one `recurrent_fn`.

    Args:
        decision_recurrent_fn: Maps a state and an action to an afterstate.
        chance_recurrent_fn: Maps an afterstate and a chance outcome to a state.
        num_actions: A.
        num_outcomes: C.

    Returns:
        A function of `StochasticRecurrentState` and an edge index below A + C. A batch holds both
        kinds of node, so it calls both functions.
    """

    def recurrent_fn(
        params: PyTree, key: Array, edge_index: Array, state: StochasticRecurrentState
    ) -> tuple[RecurrentFnOutput, StochasticRecurrentState]:
        batch_size = len(edge_index)
        action = jnp.minimum(edge_index, num_actions - 1)
        outcome = jnp.maximum(edge_index - num_actions, 0)
        decision_output, afterstate_embedding = decision_recurrent_fn(
            params, key, action, state.state_embedding
        )
        chance_output, state_embedding = chance_recurrent_fn(
            params, key, outcome, state.afterstate_embedding
        )

        def read_field(output: object, name: str, *shape: int) -> Array:
            require_attributes("a recurrent function's output", output, [name])
            return validate_array(name, getattr(output, name), (batch_size, *shape), jnp.float32)

        output_after_action = RecurrentFnOutput(
            reward=jnp.zeros(batch_size, jnp.float32),
            discount=jnp.ones(batch_size, jnp.float32),
            prior_logits=_pad_last_axis(
                read_field(decision_output, "chance_logits", num_outcomes), before=num_actions
            ),
            value=read_field(decision_output, "afterstate_value"),
        )
        output_after_outcome = RecurrentFnOutput(
            reward=read_field(chance_output, "reward"),
            discount=read_field(chance_output, "discount"),
            prior_logits=_pad_last_axis(
                read_field(chance_output, "action_logits", num_actions), after=num_outcomes
            ),
            value=read_field(chance_output, "value"),
        )
        output = select_pytree(state.is_decision_node, output_after_action, output_after_outcome)
        next_state = StochasticRecurrentState(
            state_embedding=state_embedding,
            afterstate_embedding=afterstate_embedding,
            is_decision_node=~state.is_decision_node,
        )
        return output, next_state

    return recurrent_fn


def _pad_last_axis(array: Array, *, before: int = 0, after: int = 0) -> Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(before, after)])
