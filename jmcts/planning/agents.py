"""Agents, which choose actions: a search, a search that reuses its tree, or a plain policy."""

from __future__ import annotations

import functools
from typing import NamedTuple, Protocol, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import Array

from jmcts.core.env import Env, State
from jmcts.core.result import Result
from jmcts.core.tree import Tree
from jmcts.planning.base import Searcher
from jmcts.search.reuse import advance
from jmcts.utils.pytree_dataclass import part, plugin
from jmcts.utils.pytrees import PyTree
from jmcts.utils.random import Stream
from jmcts.utils.validation import require_attributes, validate_array


class PolicyAgent(Protocol):
    """An agent that maps states to actions."""

    def act(self, keys: Array, env: Env, states: State, /) -> Array:
        """Chooses an action in each state.

        Args:
            keys: PRNG keys, shape [B].
            env: The env.
            states: States, shape [B, ...].

        Returns:
            Actions, shape [B].
        """


class SearchAgent(Protocol):
    """An agent that plays the action of a search."""

    def search_batch(self, keys: Array, states: State, /) -> Result:
        """Searches from each state.

        Args:
            keys: PRNG keys, shape [B].
            states: States, shape [B, ...].

        Returns:
            A result whose `action` has shape [B].
        """


class AgentOutput(NamedTuple):
    """An agent's decisions in a batch of episodes.

    Attributes:
        actions: Shape [B].
        status: The `Status` flags of each search, or 0, shape [B].
        agent_state: The agent's state after choosing.
    """

    actions: Array
    status: Array
    agent_state: PyTree


class StatefulAgent(Protocol):
    """The interface that an episode loop uses. `wrap_agent` adapts any `Agent` to it."""

    def init_state(self, states: State) -> PyTree:
        """Creates the agent's state for a batch of new episodes.

        Args:
            states: The initial env states, shape [B, ...].

        Returns:
            The agent's state.
        """

    def select_actions(
        self, keys: Array, env: Env, states: State, agent_state: PyTree, active_mask: Array
    ) -> AgentOutput:
        """Chooses an action in each active episode.

        Args:
            keys: PRNG keys, shape [B].
            env: The env.
            states: The current env states, shape [B, ...].
            agent_state: The agent's state.
            active_mask: Shape [B]. Where it is False the action is ignored, so the agent may skip
                the computation.

        Returns:
            The actions, their status flags and the agent's new state.
        """

    def update_state(self, agent_state: PyTree, actions: Array, states: State) -> PyTree:
        """Updates the agent's state after a move by any player.

        Args:
            agent_state: The agent's state from `select_actions`.
            actions: The actions that were played, shape [B].
            states: The env states that they led to, shape [B, ...].

        Returns:
            The agent's new state.
        """


@part
class Reusing:
    """An agent that starts each search from the matching subtree of the previous one.

    Attributes:
        search: An `MCTS` or an `Ensemble`.

    Raises:
        TypeError: If `search` lacks `search_batch` or `empty_tree`.
    """

    search: Searcher = plugin("search_batch")

    def __post_init__(self) -> None:
        require_attributes("search", self.search, ["search_batch", "empty_tree"])

    @property
    def num_simulations(self) -> int:
        """The simulation budget of each search."""
        return int(self.search.num_simulations)

    def init_state(self, states: State) -> Tree:
        """Creates an empty tree for each episode.

        Args:
            states: The initial env states, shape [B, ...].

        Returns:
            A batch of B empty trees.
        """
        return jax.vmap(self.search.empty_tree)(states)

    def select_actions(
        self, keys: Array, env: Env, states: State, agent_state: Tree, active_mask: Array
    ) -> AgentOutput:
        """Continues the search of each active episode.

        Args:
            keys: PRNG keys, shape [B].
            env: Unused: the search has its own env.
            states: The current env states, shape [B, ...].
            agent_state: A batch of B trees.
            active_mask: Shape [B]. Where it is False the search runs no simulation.

        Returns:
            The actions, their status flags and the new trees.
        """
        return _search_active(self.search, keys, states, agent_state, active_mask)

    def update_state(self, agent_state: Tree, actions: Array, states: State) -> Tree:
        """Advances each tree by one move.

        Args:
            agent_state: A batch of B trees.
            actions: The actions that were played, shape [B].
            states: The env states that they led to, shape [B, ...].

        Returns:
            The subtrees whose roots are `states`. See `advance`.
        """
        return advance(agent_state, actions, states)


Agent: TypeAlias = PolicyAgent | SearchAgent | Reusing


@part
class _StatelessAgent:
    """A `StatefulAgent` whose state is None."""

    agent: PolicyAgent | SearchAgent = plugin("act")

    @property
    def is_search(self) -> bool:
        return isinstance(self.agent, Searcher)

    def init_state(self, states: State) -> None:
        return None

    def select_actions(
        self, keys: Array, env: Env, states: State, agent_state: None, active_mask: Array
    ) -> AgentOutput:
        if isinstance(self.agent, Searcher):
            output = _search_active(self.agent, keys, states, None, active_mask)
            return output._replace(agent_state=None)
        if hasattr(self.agent, "search_batch"):
            actions = self.agent.search_batch(keys, states).action
        else:
            actions = self.agent.act(keys, env, states)
        actions = validate_array("an agent's actions", actions, keys.shape, jnp.int32)
        return AgentOutput(actions, jnp.zeros_like(actions), None)

    def update_state(self, agent_state: None, actions: Array, states: State) -> None:
        return None


def _search_active(
    search: Searcher, keys: Array, states: State, trees: Tree | None, active_mask: Array
) -> AgentOutput:
    simulation_budgets = jnp.where(active_mask, jnp.int32(search.num_simulations), 0)
    result = search.search_batch(keys, states, tree=trees, num_simulations=simulation_budgets)
    return AgentOutput(result.action, jnp.where(active_mask, result.status, 0), result.tree)


def wrap_agent(name: str, agent: object) -> StatefulAgent:
    """Validates a user's agent and adapts it for an episode loop.

    Args:
        name: The parameter's name, for the error message.
        agent: An `Agent`.

    Returns:
        A `StatefulAgent` that is a pytree.

    Raises:
        TypeError: If `agent` is a class, or has neither `search_batch` nor `act`.
    """
    if isinstance(agent, Reusing):
        return agent
    require_attributes(name, agent, ["search_batch" if hasattr(agent, "search_batch") else "act"])
    return _StatelessAgent(cast(PolicyAgent | SearchAgent, agent))


@part
class RandomAgent:
    """Plays a uniformly random legal action.

    Any search is an agent too, and so is any object with an `act` method like this one.
    """

    def act(self, keys: Array, env: Env, states: State) -> Array:
        """Samples an action in each state.

        Args:
            keys: PRNG keys, shape [B].
            env: The env.
            states: States, shape [B, ...].

        Returns:
            Actions, shape [B].
        """
        return jax.vmap(functools.partial(sample_random_action, env))(keys, states)


def sample_random_action(env: Env, key: Array, state: State) -> Array:
    """Samples a legal action uniformly.

    Args:
        env: The env.
        key: A PRNG key.
        state: One state.

    Returns:
        The action, shape []. It is 0 if no action is legal.
    """
    noise = Stream.of(key).uniform((env.num_actions,))
    return jnp.argmax(jnp.where(env.legal_actions(state), noise, 0)).astype(jnp.int32)


def is_finished(env: Env, state: State) -> Array:
    """Tests whether an episode cannot continue.

    Args:
        env: The env.
        state: One state.

    Returns:
        Whether `state` is terminal or has no legal action, shape [].
    """
    return env.is_terminal(state) | ~env.legal_actions(state).any()


def is_legal(env: Env, state: State, action: Array) -> Array:
    """Tests whether an action is legal.

    Args:
        env: The env.
        state: One state.
        action: Any integer, shape [].

    Returns:
        Whether `action` is in range and legal in `state`, shape [].
    """
    return (
        env.legal_actions(state) & (jnp.arange(env.num_actions, dtype=jnp.int32) == action)
    ).any()
