"""A MuZero-style model, which is both the env of a search and its evaluator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jmcts.core.env import Env, Step
from jmcts.core.protocols import Estimate
from jmcts.core.tree import NONE, ROOT, Tree
from jmcts.search import reuse
from jmcts.strategies.evaluators import Network
from jmcts.utils.pytree_dataclass import part, plugin, static
from jmcts.utils.pytrees import PyTree
from jmcts.utils.validation import validate_array, validate_field, validate_float, validate_int


class LatentState(NamedTuple):
    """The state of a `LearnedModel`.

    Attributes:
        embedding: The output of `represent` at a root, and of `dynamics` below it.
        player: The current player's id, shape [].
        legal: The real env's legal actions at a root, and all True below it, shape [A].
    """

    embedding: PyTree
    player: Array
    legal: Array


@part
class LearnedModel:
    """MuZero's three functions as an `Env` and an `Evaluator`.

    Search with `MCTS(model, evaluator=model)`, from `model.root(observation)`. Each function takes
    one example, with no batch axis, and its outputs are from the current player's perspective.

    Attributes:
        represent: `(params, observation) -> embedding`.
        dynamics: `(params, embedding, action) -> (embedding, reward [])`, optionally with a
            discount [] as a third element.
        predict: `(params, embedding) -> (logits, value)` or `q`, like the function of a `Network`.
        params: The weights of all three functions.
        observation: An example observation, for its shapes and dtypes.
        num_actions: A.
        num_players: 1 or 2. Two players alternate, and their rewards sum to zero.
        discount: The discount in [0, 1], if `dynamics` returns none.

    Raises:
        TypeError: If `num_actions`, `num_players` or `discount` has the wrong type.
        ValueError: If one of them is out of bounds.
    """

    represent: Callable[[PyTree, PyTree], PyTree] = plugin("__call__")
    dynamics: Callable[[PyTree, PyTree, Array], tuple[PyTree, ...]] = plugin("__call__")
    predict: Callable[[PyTree, PyTree], PyTree] = plugin("__call__")
    params: PyTree
    _: KW_ONLY
    observation: PyTree
    num_actions: int = static()
    num_players: int = static(default=1)
    discount: float = 1.0

    def __post_init__(self) -> None:
        validate_field(self, validate_int, "num_actions")
        validate_field(self, validate_int, "num_players", maximum=2)
        validate_field(self, validate_float, "discount", minimum=0, maximum=1)

    def root(
        self, observation: PyTree, *, player: ArrayLike = 0, legal: ArrayLike | None = None
    ) -> LatentState:
        """Encodes a real observation as a state to search from.

        Args:
            observation: One observation, with no batch axis.
            player: The current player's id, shape [].
            legal: A bool mask of the legal actions, shape [A]. Defaults to all actions.

        Returns:
            The root state.

        Raises:
            TypeError: If `player` or `legal` has the wrong dtype.
            ValueError: If `player` or `legal` has the wrong shape.
        """
        if legal is None:
            legal = jnp.ones(self.num_actions, bool)
        return LatentState(
            embedding=jax.tree.map(jnp.asarray, self.represent(self.params, observation)),
            player=validate_array("player", player, (), jnp.int32),
            legal=validate_array("legal", legal, (self.num_actions,), jnp.bool_),
        )

    @staticmethod
    @jax.jit
    def advance(tree: Tree, action: ArrayLike, root: LatentState) -> Tree:
        """Extracts the subtree below an action, and replaces its predicted root by an observed one.

        Unlike `jmcts.advance` it cannot detect a new episode, because the predicted and the
        observed embedding are never equal.

        Args:
            tree: A search's tree, or a batch of trees.
            action: The action that was played, or -1 for a new episode, shape [] or [B].
            root: The result of `root` for the new observation, with the batch axis of `action`.

        Returns:
            The tree for the next search. It is empty if `action` is -1 or was never expanded.

        Raises:
            TypeError: If `tree` is not a `Tree`, or an argument has the wrong structure or dtype.
            ValueError: If the shapes of `action` or `root` do not match `tree`.
        """
        return reuse.map_over_trees(_advance_tree, tree, action, root)

    def init(self, key: Array) -> LatentState:
        """Encodes the example observation.

        Args:
            key: Unused.

        Returns:
            A state with the shapes and dtypes of every other.
        """
        return self.root(self.observation)

    def step(self, key: Array, state: LatentState, action: Array) -> Step:
        """Applies `dynamics`.

        Args:
            key: Unused.
            state: The current state.
            action: An action, shape [].

        Returns:
            The predicted state, the rewards [P] and the discount [].

        Raises:
            ValueError: If the reward from `dynamics` is not a scalar.
        """
        embedding, reward, *optional_outputs = self.dynamics(self.params, state.embedding, action)
        reward = validate_array("the reward from dynamics", reward, (), jnp.float32)
        is_current_player = jnp.arange(self.num_players, dtype=jnp.int32) == state.player
        rewards = jnp.where(is_current_player, reward, -reward)
        next_player = (state.player + 1) % self.num_players
        next_state = LatentState(embedding, next_player, jnp.ones_like(state.legal))
        discount = optional_outputs[0] if optional_outputs else jnp.asarray(self.discount)
        return Step(next_state, rewards, discount)

    def legal_actions(self, state: LatentState) -> Array:
        """Returns the legal actions.

        Args:
            state: The current state.

        Returns:
            A bool mask, shape [A], which is all True below the root.
        """
        return state.legal

    def player(self, state: LatentState) -> Array:
        """Returns the current player.

        Args:
            state: The current state.

        Returns:
            The player's id, shape [].
        """
        return state.player

    def is_terminal(self, state: LatentState) -> Array:
        """Reports that no latent state is terminal.

        Args:
            state: Unused.

        Returns:
            False, shape [].
        """
        return jnp.bool_(False)

    def observe(self, state: LatentState) -> PyTree:
        """Returns the input of `predict`.

        Args:
            state: The current state.

        Returns:
            The state's embedding.
        """
        return state.embedding

    def evaluate(self, key: Array, env: Env, state: LatentState) -> Estimate:
        """Applies `predict`, as `Network.evaluate` applies a network.

        Args:
            key: Unused.
            env: This model.
            state: The leaf's state.

        Returns:
            The value [P], and either the logits [A] or the action values [A].
        """
        return Network(self.predict, self.params).evaluate(key, env, state)


def _advance_tree(tree: Tree, action: Array, root: LatentState) -> Tree:
    child_index = jnp.where(action < 0, NONE, tree.nodes.child[ROOT, action])
    has_child = (child_index != NONE) & (tree.nodes.player[child_index] == root.player)
    is_found = has_child & root.legal.any()
    tree = reuse.extract_subtree(tree, jnp.maximum(child_index, 0), is_found, root, root.legal)
    # The child was expanded with all actions legal, so the illegal ones' statistics are removed.
    edges = tree.edges().mask_actions(root.legal)
    if tree.nodes.started is not None:
        tree = reuse.replace_root(tree, started=edges.visits)
    legal = root.legal & is_found
    q = jnp.where(legal, edges.q, 0)
    prior = jnp.where(legal, edges.prior, 0)
    return reuse.replace_root(tree, legal=legal, visits=edges.visits, q=q, prior=prior)
