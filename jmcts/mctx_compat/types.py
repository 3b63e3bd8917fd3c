"""mctx's types. As in mctx they are chex dataclasses, so `replace` works.

C is the number of chance outcomes in Stochastic MuZero.
"""

from collections.abc import Callable
from typing import ClassVar, Generic, TypeAlias, TypeVar, dataclass_transform

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jmcts.utils.pytrees import PyTree

T = TypeVar("T")

# A batch of a model's embeddings: any pytree whose leaves have shape [B, ...].
RecurrentState: TypeAlias = PyTree


@dataclass_transform(frozen_default=True, kw_only_default=True)
def _make_chex_dataclass(cls: type[T]) -> type[T]:
    """Applies `chex.dataclass`, in a form that type checkers understand."""
    return chex.dataclass(frozen=True)(cls)


@_make_chex_dataclass
class RootFnOutput:
    """The model's output at the roots.

    Attributes:
        prior_logits: The policy's logits, shape [B, A].
        value: The value for the current player, shape [B].
        embedding: The input of `recurrent_fn`, shape [B, ...].
    """

    prior_logits: Array
    value: Array
    embedding: RecurrentState


@_make_chex_dataclass
class RecurrentFnOutput:
    """The model's output for one transition.

    Attributes:
        reward: The reward of the player who acted, shape [B].
        discount: Shape [B]. It is negative where the current player changes.
        prior_logits: The policy's logits in the next state, shape [B, A].
        value: The next state's value for its current player, shape [B].
    """

    reward: Array
    discount: Array
    prior_logits: Array
    value: Array


@_make_chex_dataclass
class DecisionRecurrentFnOutput:
    """Stochastic MuZero's output for the afterstate that an action leads to.

    Attributes:
        chance_logits: The logits of the chance outcomes, shape [B, C].
        afterstate_value: The afterstate's value, shape [B].
    """

    chance_logits: Array
    afterstate_value: Array


@_make_chex_dataclass
class ChanceRecurrentFnOutput:
    """Stochastic MuZero's output for the state that a chance outcome leads to.

    Attributes:
        action_logits: The policy's logits in that state, shape [B, A].
        value: That state's value, shape [B].
        reward: The transition's reward, shape [B].
        discount: The transition's discount, shape [B].
    """

    action_logits: Array
    value: Array
    reward: Array
    discount: Array


@_make_chex_dataclass
class StochasticRecurrentState:
    """The embedding of either kind of node in Stochastic MuZero.

    Attributes:
        state_embedding: Valid at a decision node, shape [B, ...].
        afterstate_embedding: Valid at an afterstate, shape [B, ...].
        is_decision_node: Shape [B].
    """

    state_embedding: RecurrentState
    afterstate_embedding: RecurrentState
    is_decision_node: Array


# Each maps (params, key, action or outcome [B], embedding) to (output, next embedding).
RecurrentFn: TypeAlias = Callable[
    [PyTree, Array, Array, RecurrentState], tuple[RecurrentFnOutput, RecurrentState]
]
DecisionRecurrentFn: TypeAlias = Callable[
    [PyTree, Array, Array, RecurrentState], tuple[DecisionRecurrentFnOutput, RecurrentState]
]
ChanceRecurrentFn: TypeAlias = Callable[
    [PyTree, Array, Array, RecurrentState], tuple[ChanceRecurrentFnOutput, RecurrentState]
]
# The signature of `jax.lax.fori_loop`: (lower, upper, body, initial carry) to the final carry.
LoopFn: TypeAlias = Callable[[int, int, Callable[[Array, PyTree], PyTree], PyTree], PyTree]


@_make_chex_dataclass
class GumbelMuZeroExtraData:
    """The `extra_data` of a Gumbel MuZero tree.

    Attributes:
        root_gumbel: The scaled Gumbel noise at the roots, shape [B, A].
    """

    root_gumbel: Array


@_make_chex_dataclass
class SearchSummary:
    """The statistics of the roots.

    Attributes:
        visit_counts: The visit counts as floats, shape [B, A].
        visit_probs: The normalized visit counts, or uniform if there are none, shape [B, A].
        value: The mean return, shape [B].
        qvalues: The action values, shape [B, A].
    """

    visit_counts: Array
    visit_probs: Array
    value: Array
    qvalues: Array


@_make_chex_dataclass
class Tree(Generic[T]):
    """A batch of finished trees in mctx's layout, with N = num_simulations + 1.

    Attributes:
        node_visits: Each node's visit count, shape [B, N].
        raw_values: The model's value of each node, shape [B, N].
        node_values: Each node's mean return, shape [B, N].
        parents: The parent's index, or `NO_PARENT`, shape [B, N].
        action_from_parent: The action that leads to each node, or `NO_PARENT`, shape [B, N].
        children_index: The child's index, or `UNVISITED`, shape [B, N, A].
        children_prior_logits: The policy's logits, shape [B, N, A].
        children_visits: Each action's visit count, shape [B, N, A].
        children_rewards: Each action's reward, shape [B, N, A].
        children_discounts: Each action's discount, shape [B, N, A].
        children_values: The mean return of each action's child, shape [B, N, A].
        embeddings: Each node's embedding, shape [B, N, ...].
        root_invalid_actions: Nonzero for a root's invalid actions, shape [B, A].
        extra_data: A `GumbelMuZeroExtraData` from `gumbel_muzero_policy`, and otherwise None.
    """

    node_visits: Array
    raw_values: Array
    node_values: Array
    parents: Array
    action_from_parent: Array
    children_index: Array
    children_prior_logits: Array
    children_visits: Array
    children_rewards: Array
    children_discounts: Array
    children_values: Array
    embeddings: RecurrentState
    root_invalid_actions: Array
    extra_data: T

    ROOT_INDEX: ClassVar[int] = 0
    NO_PARENT: ClassVar[int] = -1
    UNVISITED: ClassVar[int] = -1

    @property
    def num_actions(self) -> int:
        """A, the size of the action space."""
        return self.children_index.shape[-1]

    @property
    def num_simulations(self) -> int:
        """The simulation budget of the search, N - 1."""
        return self.node_visits.shape[-1] - 1

    def qvalues(self, indices: ArrayLike) -> Array:
        """Computes the action values of one node in each tree.

        Args:
            indices: Node indices, shape [B], or shape [] for a tree with no batch axis.

        Returns:
            `reward + discount * value` for each action, shape [B, A] or [A].
        """
        index: ArrayLike | tuple[Array, Array] = indices
        if jnp.ndim(indices):
            node_indices = jnp.asarray(indices)
            index = (jnp.arange(len(node_indices)), node_indices)
        rewards = self.children_rewards[index]
        return rewards + self.children_discounts[index] * self.children_values[index]

    def summary(self) -> SearchSummary:
        """Extracts the statistics of the roots.

        Returns:
            The visit counts, values and action values of the B roots.
        """
        value = self.node_values[:, 0]
        visit_counts = self.children_visits[:, 0].astype(value.dtype)
        total_visits = visit_counts.sum(-1, keepdims=True)
        return SearchSummary(
            visit_counts=visit_counts,
            visit_probs=jnp.where(
                total_visits > 0, visit_counts / jnp.maximum(total_visits, 1), 1 / self.num_actions
            ),
            value=value,
            qvalues=self.qvalues(jnp.zeros(len(value), jnp.int32)),
        )


@_make_chex_dataclass
class PolicyOutput(Generic[T]):
    """The output of a policy.

    Attributes:
        action: The action to play, shape [B]. It is -1 if no action is valid, or if the model's
            output was not finite.
        action_weights: The training target of the policy network, shape [B, A].
        search_tree: The finished trees.
    """

    action: Array
    action_weights: Array
    search_tree: Tree[T]
