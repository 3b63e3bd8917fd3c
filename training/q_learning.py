"""Q-learning for one-player envs, from search trees or from recorded episodes."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import KW_ONLY
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

import jmcts
from jmcts.core.env import CheckedEnv, State, remove_time_limit
from jmcts.planning import agents
from jmcts.planning.episodes import play_episodes
from jmcts.training.adapters.network import NetworkAdapter, NetworkEvaluator, Weights
from jmcts.training.batch import Batch, Outputs
from jmcts.training.config import Config
from jmcts.training.learner import Learner, LearnerState
from jmcts.training.losses import compute_loss
from jmcts.utils.pytrees import PyTree, select_pytree
from jmcts.utils.validation import require_attributes, validate_field, validate_float, validate_int

_DEFAULT_NETWORK_CONFIG = Config(head="q", width=32, num_blocks=1)


class QState(NamedTuple):
    """What a `QLearner` has learned.

    Attributes:
        params: The Flax module's variables.
        optimizer_state: The state of the Optax optimizer.
    """

    params: PyTree
    optimizer_state: optax.OptState


@jmcts.part
class GreedyAgent:
    """An agent that plays the legal action with the highest Q, with no search.

    Attributes:
        evaluator: An evaluator whose estimates include `q`.
    """

    evaluator: jmcts.Evaluator = jmcts.plugin("evaluate")

    def act(self, keys: Array, env: jmcts.Env, states: State) -> Array:
        """Selects an action in each state.

        Args:
            keys: PRNG keys for the evaluator, shape [B].
            env: The env.
            states: Shape [B, ...].

        Returns:
            Actions of shape [B].

        Raises:
            TypeError: If the evaluator's estimate has no `q`.
        """

        def select_action(key: Array, state: State) -> Array:
            q = _require_q(self.evaluator.evaluate(key, env, state).q)
            return jnp.argmax(jnp.where(env.legal_actions(state), q, -jnp.inf))

        return jax.vmap(select_action)(keys, states)


@jmcts.part
class QLearner:
    """Guides a search with a Q network, and trains that network. Methods are pure and compiled.

    The network replaces the search's evaluator, and gives each edge its initial Q. Training runs
    in update phases of `num_updates` updates, each on `batch_size` state-action pairs.

    Attributes:
        search: The search to guide, on a one-player env with `observe`.
        rollout_steps: The length of a rollout before the network's value is used. With 0, the
            network evaluates leaves directly.
        steer: Whether the network also chooses the rollout's actions.
        network: A Flax module that maps a batch of observations to `Q / scale`, shape [B, A].
            Defaults to a small `MLP`.
        optimizer: Any Optax optimizer.
        scale: The approximate magnitude of the returns.
        num_updates: Updates in one update phase.
        batch_size: State-action pairs in one update.

    Raises:
        TypeError: If `search` or its env lacks a required member.
        ValueError: If the env has more than one player, or an option is out of range.
    """

    search: jmcts.MCTS
    _: KW_ONLY
    rollout_steps: int = jmcts.static(default=5)
    steer: bool = jmcts.static(default=False)
    network: nn.Module | None = jmcts.static(default=None)
    optimizer: optax.GradientTransformation = jmcts.static(default=optax.adam(3e-3))
    scale: float = 1.0
    num_updates: int = jmcts.static(default=16)
    batch_size: int = jmcts.static(default=32)

    def __post_init__(self) -> None:
        require_attributes("search", self.search, ["env", "evaluator"])
        require_attributes("env", self.search.env, ["observe"])
        if self.search.env.num_players != 1:
            raise ValueError(
                f"QLearner is for one player, got env.num_players={self.search.env.num_players}; "
                'for games, use `train` with head="q"'
            )
        validate_field(self, validate_int, "rollout_steps", minimum=0)
        validate_field(self, validate_float, "scale", above=0)
        validate_field(self, validate_int, "num_updates")
        validate_field(self, validate_int, "batch_size")

    @jax.jit
    def init(self, key: Array) -> QState:
        """Initializes the network and the optimizer.

        Args:
            key: A PRNG key.

        Returns:
            The untrained state.
        """
        weights, optimizer_state = self._build_learner().init(key)
        return QState(weights.params, optimizer_state)

    def evaluator(self, learned: QState) -> NetworkEvaluator:
        """Creates an evaluator from the Q network.

        Args:
            learned: The network's state.

        Returns:
            An evaluator for `jmcts.MCTS`.
        """
        adapter = NetworkAdapter.from_config(self._env, _DEFAULT_NETWORK_CONFIG, self.network)
        return adapter.create_evaluator(Weights(learned.params, jnp.float32(self.scale)))

    def planner(self, learned: QState) -> jmcts.MCTS:
        """Creates the search that the Q network guides.

        Args:
            learned: The network's state.

        Returns:
            `search`, with its evaluator replaced.
        """
        network = self.evaluator(learned)
        if not self.rollout_steps:
            return dataclasses.replace(self.search, evaluator=network)
        rollout = jmcts.Rollout(
            max_steps=self.rollout_steps, policy=network if self.steer else None, bootstrap=network
        )
        return dataclasses.replace(self.search, evaluator=rollout)

    def policy(self, learned: QState) -> GreedyAgent:
        """Creates the agent that acts greedily on the Q network, with no search.

        Args:
            learned: The network's state.

        Returns:
            An agent for `jmcts.run_episodes` or `match`.
        """
        return GreedyAgent(self.evaluator(learned))

    @functools.partial(jax.jit, static_argnames="num_searches")
    def offline(self, key: Array, learned: QState, state: State, *, num_searches: int) -> QState:
        """Grows one tree by repeated searches, with an update phase on the tree after each.

        Args:
            key: A PRNG key.
            learned: The network's state.
            state: The root state.
            num_searches: The number of searches.

        Returns:
            The updated network state.

        Raises:
            ValueError: If `num_searches` is less than 1.
        """
        total_simulations = validate_int("num_searches", num_searches) * self.search.num_simulations
        capacity = self.search.capacity or total_simulations + 1

        def build_search(learned: QState) -> jmcts.MCTS:
            return dataclasses.replace(self.planner(learned), capacity=capacity)

        def search_and_fit(
            carry: tuple[QState, jmcts.Tree], key: Array
        ) -> tuple[tuple[QState, jmcts.Tree], None]:
            learned, tree = carry
            search_key, fit_key = jax.random.split(key)
            tree = build_search(learned).search(search_key, state, tree=tree).tree
            return (self.fit_tree(fit_key, learned, tree), tree), None

        empty_tree = build_search(learned).empty_tree(state)
        keys = jax.random.split(key, num_searches)
        (learned, _), _ = lax.scan(search_and_fit, (learned, empty_tree), keys)
        return learned

    @functools.partial(jax.jit, static_argnames="max_steps")
    def online(
        self, key: Array, learned: QState, states: State, *, max_steps: int = 1000
    ) -> tuple[QState, jmcts.Episodes]:
        """Plays a batch of episodes, with an update phase on the trees of each move.

        Args:
            key: A PRNG key.
            learned: The network's state.
            states: The initial states, shape [B, ...].
            max_steps: The number of moves after which an episode is truncated.

        Returns:
            The updated network state, and the B episodes.
        """
        keys = jax.random.split(key, len(jax.tree.leaves(states)[0]))
        agent = _OnlineQAgent(self, learned)
        episodes, agent_state = play_episodes(self._env, agent, keys, states, max_steps)
        return agent_state.learned, episodes

    @jax.jit
    def pretrain(
        self, key: Array, learned: QState, episodes: jmcts.Episodes, num_update_phases: int = 50
    ) -> QState:
        """Runs one-step Q-learning on episodes from any policy.

        Each update phase moves `Q(s, a)` towards `reward + discount * max Q(next state)`.
        A step that reaches the env's time limit bootstraps like any other.

        Args:
            key: A PRNG key.
            learned: The network's state.
            episodes: The result of `jmcts.run_episodes`.
            num_update_phases: The number of update phases. Each recomputes the targets.

        Returns:
            The updated network state, or `learned` if the episodes have no moves.
        """
        env = remove_time_limit(self._env)
        step_mask = episodes.actions >= 0

        def compute_target(
            learned: QState, key: Array, state: State, action: Array, recorded: jmcts.Step
        ) -> Array:
            step = _undo_truncation(self.search.env, key, state, action, recorded)
            value = self.evaluator(learned).evaluate(key, env, step.state).value[0]
            next_value = jnp.where(agents.is_finished(env, step.state), 0, value)
            return step.reward[0] + step.discount * next_value

        def run_phase(phase_index: Array, learned: QState) -> QState:
            phase_key = jax.random.fold_in(key, phase_index)
            episode_index, step_index = self._sample_indices(phase_key, step_mask)
            index = (episode_index, step_index)
            next_index = (episode_index, step_index + 1)
            states = jax.tree.map(lambda leaf: leaf[index], episodes.states)
            next_states = jax.tree.map(lambda leaf: leaf[next_index], episodes.states)
            steps = jmcts.Step(next_states, episodes.rewards[index], episodes.discounts[index])
            actions = episodes.actions[index]
            step_keys = jax.random.split(jax.random.fold_in(phase_key, 1), actions.shape)
            targets = jax.vmap(jax.vmap(functools.partial(compute_target, learned)))(
                step_keys, states, actions, steps
            )
            return self._run_update_phase(phase_key, learned, states, actions, targets)

        return lax.fori_loop(0, num_update_phases * step_mask.any(), run_phase, learned)

    @jax.jit
    def fit_tree(self, key: Array, learned: QState, tree: jmcts.Tree) -> QState:
        """Runs one update phase on the mean returns of a tree's edges.

        Edges are sampled in proportion to the square root of their visit counts, so that deep
        edges are trained too.

        Args:
            key: A PRNG key.
            learned: The network's state.
            tree: One tree, or a batch of trees.

        Returns:
            The updated network state.
        """
        nodes = tree.nodes
        num_leading_axes = tree.size.ndim + 1  # the batch axes and the node axis
        allocated_mask = jnp.arange(tree.capacity + 1) < tree.size[..., None]
        edge_weights = jnp.sqrt(nodes.visits) * allocated_mask[..., None]
        states, q, edge_weights = jax.tree.map(
            lambda leaf: leaf.reshape(-1, *leaf.shape[num_leading_axes:]),
            (nodes.state, nodes.q, edge_weights),
        )
        return self.fit_q_values(key, learned, states, q, edge_weights)

    @jax.jit
    def fit_q_values(
        self, key: Array, learned: QState, states: State, q: Array, weights: Array
    ) -> QState:
        """Runs one update phase on given Q values.

        Args:
            key: A PRNG key.
            learned: The network's state.
            states: Shape [B, ...].
            q: The targets, shape [B, A].
            weights: Unnormalized sampling probabilities of the targets, shape [B, A].

        Returns:
            The updated network state, or `learned` if all weights are 0.
        """
        state_indices, actions = self._sample_indices(key, weights)
        sampled_states = jax.tree.map(lambda leaf: leaf[state_indices], states)

        def run_updates() -> QState:
            targets = q[state_indices, actions]
            return self._run_update_phase(key, learned, sampled_states, actions, targets)

        return lax.cond(weights.any(), run_updates, lambda: learned)

    @property
    def _env(self) -> CheckedEnv:
        return CheckedEnv(self.search.env)

    def _build_learner(self) -> Learner:
        return Learner(
            self._env,
            _DEFAULT_NETWORK_CONFIG,
            network=self.network,
            optimizer=self.optimizer,
            loss=_compute_q_loss,
        )

    def _sample_indices(self, key: Array, weights: Array) -> tuple[Array, ...]:
        """Returns an index array of shape [num_updates, batch_size] for each axis of `weights`."""
        flat_weights = weights.ravel().astype(jnp.float32)
        sample_shape = (self.num_updates, self.batch_size)
        flat_indices = jax.random.choice(key, weights.size, sample_shape, p=flat_weights)
        return jnp.unravel_index(flat_indices, weights.shape)

    def _run_update_phase(
        self, key: Array, learned: QState, states: State, actions: Array, targets: Array
    ) -> QState:
        """Minimizes the squared error on data of shape [num_updates, batch_size, ...]."""
        learner = self._build_learner()
        is_target = jax.nn.one_hot(actions, self._env.num_actions, dtype=bool)
        q = jnp.where(is_target, targets[..., None], 0)

        def apply_update(
            learner_state: LearnerState, inputs: tuple[Array, State, Array, Array]
        ) -> tuple[LearnerState, None]:
            key, states, q, is_target = inputs
            batch = Batch(jax.vmap(self._env.observe)(states), q=q, visited=is_target)
            return learner.update(key, learner_state, batch)[0], None

        keys = jax.random.split(jax.random.fold_in(key, 2), self.num_updates)
        weights = Weights(learned.params, jnp.float32(self.scale))
        (weights, optimizer_state), _ = lax.scan(
            apply_update,
            LearnerState(weights, learned.optimizer_state),
            (keys, states, q, is_target),
        )
        return QState(weights.params, optimizer_state)


def _compute_q_loss(outputs: Outputs, batch: Batch) -> tuple[Array, dict[str, Array]]:
    _require_q(outputs.q)
    return compute_loss(outputs, batch)


def _undo_truncation(
    env: jmcts.Env, key: Array, state: State, action: Array, recorded: jmcts.Step
) -> jmcts.Step:
    """Returns `recorded`, or a new sample with no time limit if that limit ends the step."""
    unlimited_env = remove_time_limit(env)
    if unlimited_env is env:
        return recorded
    env = CheckedEnv(env)
    unlimited_env = CheckedEnv(unlimited_env)
    # Episodes do not record their keys. With one new key, only the limit makes the envs differ.
    step = unlimited_env.step(key, state, action)
    is_over = agents.is_finished(env, env.step(key, state, action).state)
    return select_pytree(is_over & ~agents.is_finished(unlimited_env, step.state), step, recorded)


def _require_q(q: Array | None) -> Array:
    if q is None:
        raise TypeError("network must return Q alone, got (logits, value)")
    return q


class _OnlineAgentState(NamedTuple):
    learned: QState
    trees: jmcts.Tree  # [B, ...]


class _OnlineQAgent(NamedTuple):
    """The `StatefulAgent` of `QLearner.online`: it reuses its trees, and trains on them."""

    learner: QLearner
    initial_learned: QState

    def init_state(self, states: State) -> _OnlineAgentState:
        trees = self._build_search_agent(self.initial_learned).init_state(states)
        return _OnlineAgentState(self.initial_learned, trees)

    def select_actions(
        self,
        keys: Array,
        env: jmcts.Env,
        states: State,
        agent_state: _OnlineAgentState,
        active_mask: Array,
    ) -> agents.AgentOutput:
        search_agent = self._build_search_agent(agent_state.learned)
        output = search_agent.select_actions(keys, env, states, agent_state.trees, active_mask)
        trees = output.agent_state
        learned = self.learner.fit_tree(jax.random.fold_in(keys[0], 1), agent_state.learned, trees)
        return agents.AgentOutput(output.actions, output.status, _OnlineAgentState(learned, trees))

    def update_state(
        self, agent_state: _OnlineAgentState, actions: Array, states: State
    ) -> _OnlineAgentState:
        return agent_state._replace(trees=jmcts.advance(agent_state.trees, actions, states))

    def _build_search_agent(self, learned: QState) -> jmcts.Reusing:
        return jmcts.Reusing(self.learner.planner(learned))
