"""The costs and gains of parallel search, as Liu et al., 2020 measure them."""

import dataclasses
import functools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from numpy.typing import ArrayLike

import jmcts
from jmcts import backend
from jmcts.core.env import State
from jmcts.planning.ensemble import Search
from jmcts.utils.pytrees import PyTree
from jmcts.utils.validation import validate_int

# Only these two batch sizes are ever compiled.
_SMALL_BATCH_SIZE = 16
_LARGE_BATCH_SIZE = 256
_ANY_ACTION = -1


class SearchOutputs(NamedTuple):
    """The results of a batch of searches, as NumPy arrays with a leading axis of B.

    Attributes:
        result: The results, with None for `tree`, or for an ensemble only the roots' rows.
        edges: The roots' edges, or None for an ensemble.
    """

    result: jmcts.Result
    edges: jmcts.Edges | None


def answers(
    search: Search,
    keys: Array,
    states: State,
    budgets: ArrayLike | None = None,
    first_action: int = _ANY_ACTION,
) -> SearchOutputs:
    """Searches any number of states, on all local devices of the default device's platform.

    Args:
        search: The search to run.
        keys: One random key for each state, shape [B].
        states: The root states, with leaves of shape [B, ...].
        budgets: The number of simulations, shape [] or [B]. Defaults to `search.num_simulations`.
        first_action: The only action that a sequential search may take at the root, or -1 for any.

    Returns:
        The outputs for each state.
    """
    devices = jax.local_devices(backend=backend.get_default_platform())
    mesh = Mesh(np.array(devices), "batch")
    state_count = len(keys)
    batch_size = max(get_batch_size(state_count), len(devices))
    budgets = np.broadcast_to(search.num_simulations if budgets is None else budgets, state_count)
    # Every sequential search is wrapped, so that it compiles once for all values of `first_action`.
    if isinstance(search, jmcts.MCTS) and search.parallel is None:
        search = dataclasses.replace(search, env=_FirstActionEnv(search.env))
        states = (states, np.full(state_count, first_action, np.int32))
    inputs = jax.device_get((jax.random.key_data(keys), states))

    outputs = []
    for start in range(0, state_count, batch_size):
        # The last batch is padded with states from the start, which get no simulations.
        padded_indices = np.arange(start, start + batch_size)
        indices = padded_indices % state_count
        batch_keys, batch_states = _take_rows(inputs, indices)
        batch_budgets = (budgets[indices] * (padded_indices < state_count)).astype(np.int32)
        outputs.append(_search_batch(search, batch_keys, batch_states, batch_budgets, mesh))
    return jax.tree.map(lambda *batches: np.concatenate(batches)[:state_count], *outputs)


def get_batch_size(state_count: int) -> int:
    """Returns the number of states that `answers` searches at once.

    Args:
        state_count: The total number of states.

    Returns:
        The batch size, unless there are more devices than that.
    """
    return _LARGE_BATCH_SIZE if state_count >= _LARGE_BATCH_SIZE else _SMALL_BATCH_SIZE


def cumulative_regret(
    result: jmcts.Result, optimum: ArrayLike, q: ArrayLike | None = None
) -> np.ndarray:
    """Computes the sum, over a search's simulations, of `optimum` minus the simulation's return.

    Args:
        result: Search results; `visits` has shape [B, A].
        optimum: The optimal return, shape [] or [B].
        q: Exact action values, shape [A] or [B, A]. With them, only the choice at the root counts;
            for a bandit that has the same mean and less variance. Defaults to `result.q`.

    Returns:
        Cumulative regret, shape [B].
    """
    visited_q = np.where(result.visits > 0, result.q if q is None else q, 0)
    return np.sum(result.visits * (np.asarray(optimum)[..., None] - visited_q), -1)


def excess_regret(
    result: jmcts.Result, sequential: jmcts.Result, q: ArrayLike | None = None
) -> np.ndarray:
    """Computes the cumulative regret of `result` minus that of `sequential`.

    Args:
        result: Results of a parallel search; `visits` has shape [B, A].
        sequential: Results of a sequential search of the same states.
        q: Exact action values, shape [A] or [B, A]. Defaults to each result's own `q`.

    Returns:
        Excess regret, shape [B].

    Raises:
        ValueError: If the two searches made different numbers of simulations for any state.
    """
    if np.any(result.visits.sum(-1) != sequential.visits.sum(-1)):
        raise ValueError("result and sequential must have the same number of simulations")
    return cumulative_regret(result, 0, q) - cumulative_regret(sequential, 0, q)


def action_value_gap(
    key: Array, search: Search, states: State, num_repeats: int = 64
) -> np.ndarray:
    """Measures how far the Q that workers see at the root is from a sequential search's.

    Just before the last M backpropagations, an action has m simulations, finished or pending. The
    scheme's Q for it is compared with that of a sequential search that spends m simulations on that
    action alone. Differences are averaged over the repeats, and their absolute values over the
    actions, both weighted by m. Noise makes the gap positive even with one worker, so measure that
    as a baseline.

    Args:
        key: The random key.
        search: The search to measure, with M workers.
        states: The root states, with leaves of shape [B, ...].
        num_repeats: The number of searches from each state.

    Returns:
        The gap, shape [B].

    Raises:
        ValueError: If `num_repeats` is below 1.
    """
    state_count = len(jax.tree.leaves(states)[0])
    indices = np.arange(state_count).repeat(validate_int("num_repeats", num_repeats))
    states = _take_rows(states, indices)
    keys, *keys_by_action = jax.random.split(key, (1 + search.env.num_actions, len(indices)))
    result = answers(search, keys, states).result
    selection_q = result.q
    if isinstance(search, jmcts.MCTS) and search.parallel is not None:
        # A search with M fewer simulations equals the full one while its last M are pending.
        finished_count = max(search.num_simulations - search.parallel.num_workers, 0)
        edges = answers(search, keys, states, finished_count).edges
        selection_q = _compute_selection_q(search.parallel, edges, result.visits)

    sequential = make_sequential_search(search)
    weighted_errors = np.zeros(result.visits.shape)
    for action, action_keys in enumerate(keys_by_action):
        budgets = result.visits[:, action]
        sequential_q = answers(sequential, action_keys, states, budgets, action).result.q
        weighted_errors[:, action] = budgets * (selection_q - sequential_q)[:, action]
    mean_errors = weighted_errors.reshape(state_count, num_repeats, -1).mean(1)
    return np.abs(mean_errors).sum(1) / sequential.num_simulations


def speed_up(key: Array, search: Search, state: State, num_repeats: int = 5) -> np.ndarray:
    """Measures the time of the equivalent sequential search divided by that of `search`.

    Args:
        key: The random key of every search.
        search: The search to measure.
        state: The root state, with no batch axis.
        num_repeats: The number of timings. Compilation is excluded from them.

    Returns:
        The ratios, shape [num_repeats].
    """

    def time_search(timed_search: Search) -> float:
        start_time = time.perf_counter()
        jax.block_until_ready(timed_search.search(key, state))
        return time.perf_counter() - start_time

    sequential = make_sequential_search(search)
    ratios = [time_search(sequential) / time_search(search) for _ in range(num_repeats + 1)]
    return np.array(ratios[1:])  # The first pair of calls compiles.


def make_sequential_search(search: Search) -> jmcts.MCTS:
    """Removes the parallelism from a search.

    Args:
        search: A search with any number of trees and workers.

    Returns:
        The search with one tree, one worker, and the same total number of simulations.
    """
    if isinstance(search, jmcts.MCTS):
        return dataclasses.replace(search, parallel=None)
    total_simulations = search.num_trees * search.num_simulations
    return dataclasses.replace(
        search.first_member, num_simulations=total_simulations, parallel=None
    )


def _take_rows(batch: PyTree, indices: np.ndarray) -> PyTree:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[indices], batch)


@functools.partial(jax.jit, static_argnames="mesh")
def _search_batch(
    search: Search, keys: Array, states: State, budgets: Array, mesh: Mesh
) -> SearchOutputs:
    result = search.search_batch(keys, states, num_simulations=budgets, mesh=mesh)
    if result.members is not None:
        roots = jax.tree.map(lambda table: table[:, :, :1], result.tree.nodes)
        return SearchOutputs(result._replace(tree=result.tree._replace(nodes=roots)), None)
    edges = jax.vmap(jmcts.Tree.edges)(result.tree)
    return SearchOutputs(result._replace(tree=None), edges)  # type: ignore[arg-type]


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0))
def _compute_selection_q(scheme: jmcts.Scheme, edges: jmcts.Edges, started: Array) -> Array:
    """Returns the Q [A] that `scheme` gives the rule once `started` simulations have begun."""
    q = jnp.where(edges.known, edges.q, edges.value)
    return scheme.view(edges._replace(q=q, started=started, pending=started - edges.visits)).q


@jmcts.part
class _FirstActionEnv:
    """An env whose states are paired with the only action allowed next, or -1 for any."""

    env: jmcts.Env = jmcts.plugin("step")

    @property
    def num_actions(self) -> int:
        return self.env.num_actions

    @property
    def num_players(self) -> int:
        return self.env.num_players

    @property
    def max_return(self) -> float | None:
        return getattr(self.env, "max_return", None)

    def init(self, key: Array) -> tuple[State, Array]:
        return self.env.init(key), jnp.int32(_ANY_ACTION)

    def step(self, key: Array, state: tuple[State, Array], action: Array) -> jmcts.Step:
        step = self.env.step(key, state[0], action)
        return jmcts.Step((step.state, jnp.int32(_ANY_ACTION)), step.reward, step.discount)

    def legal_actions(self, state: tuple[State, Array]) -> Array:
        inner_state, forced_action = state
        allowed_mask = (forced_action < 0) | (jnp.arange(self.num_actions) == forced_action)
        return self.env.legal_actions(inner_state) & allowed_mask

    def player(self, state: tuple[State, Array]) -> Array:
        return self.env.player(state[0])

    def is_terminal(self, state: tuple[State, Array]) -> Array:
        return self.env.is_terminal(state[0])

    def observe(self, state: tuple[State, Array]) -> PyTree:
        return self.env.observe(state[0])
