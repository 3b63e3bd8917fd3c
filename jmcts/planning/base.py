"""The public methods of `MCTS` and `Ensemble`: argument checks and the jitted entry point."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jmcts.backend import sharding
from jmcts.backend.compilation import jit_search
from jmcts.core.env import CheckedEnv, Env, State
from jmcts.core.result import Result
from jmcts.core.tree import Tree
from jmcts.planning import time_limit
from jmcts.search import model_tracing
from jmcts.search.spec import SearchInput
from jmcts.utils.pytrees import get_batch_size, remove_weak_types
from jmcts.utils.random import Stream
from jmcts.utils.validation import validate_array, validate_float, validate_int, validate_key


class Searcher:
    """Validates a call's arguments and compiles it. A subclass is a pytree, and has `run_search`.

    Attributes:
        env: The env to search.
        num_simulations: The default and maximum simulation budget of a call.
    """

    env: Env
    num_simulations: int

    def check_code_version(self) -> None:
        """See `MCTS.check_code_version`."""
        raise NotImplementedError

    def run_search(self, root: SearchInput, batch_size: int | None) -> Result:
        """Traces the search of validated inputs.

        Args:
            root: The inputs of one search, or of a batch.
            batch_size: B, or None if `root` has no batch axis.

        Returns:
            The result, with the batch axis of `root`.
        """
        raise NotImplementedError

    def search(
        self,
        key: Array,
        state: State,
        *,
        tree: Tree | None = None,
        num_simulations: ArrayLike | None = None,
        seconds: float | None = None,
    ) -> Result:
        """Searches from one state.

        Args:
            key: A PRNG key.
            state: The root state, shaped like the result of `env.init`.
            tree: A tree to continue, from an earlier result or from `advance`. If its root is not
                `state`, the search starts from an empty tree.
            num_simulations: A lower simulation budget for this call, shape []. It may be traced,
                and a new value causes no recompilation.
            seconds: A wall-clock time limit, which starts after compilation. It is not available
                under `jit`, `vmap` or `scan`.

        Returns:
            The action to play, the root's statistics and the tree.

        Raises:
            TypeError: If an argument or an output of a component has the wrong type, structure or
                dtype, or if `seconds` is given while tracing.
            ValueError: If an argument or an output of a component has the wrong shape, or is out
                of bounds.
            MemoryError: If the tree cannot fit in the device's memory.
        """
        return _dispatch_search(self, key, state, tree, num_simulations, seconds, batched=False)

    def search_batch(
        self,
        key: Array,
        states: State,
        *,
        tree: Tree | None = None,
        num_simulations: ArrayLike | None = None,
        seconds: float | None = None,
        mesh: Mesh | None = None,
    ) -> Result:
        """Searches from each state of a batch.

        Args:
            key: One PRNG key, which is split, or one for each state, shape [B]. With one for each,
                a search's result depends neither on its index nor on the rest of the batch.
            states: The root states, shape [B, ...].
            tree: A batch of B trees to continue. See `search`.
            num_simulations: A lower simulation budget for this call, shape [], or one for each
                state, shape [B], of which some may be 0. It may be traced.
            seconds: A wall-clock time limit for the whole batch. See `search`.
            mesh: The devices over which to shard the batch.

        Returns:
            A result in which every array has a leading axis of size B.

        Raises:
            TypeError: As in `search`.
            ValueError: As in `search`, or if the batch is empty, or if both this call and an
                ensemble have a mesh.
            MemoryError: If the trees cannot fit in the device's memory.
        """
        return _dispatch_search(
            self, key, states, tree, num_simulations, seconds, batched=True, mesh=mesh
        )

    def empty_tree(self, state: State) -> Tree:
        """Creates a tree with no nodes, as the initial carry of a `scan` that reuses trees.

        Args:
            state: One state, for its shapes and dtypes.

        Returns:
            An empty tree with the shapes of this search's `result.tree`.
        """
        return _create_empty_tree(self, state, batched=False)


def _dispatch_search(
    searcher: Searcher,
    key: Array,
    states: State,
    tree: Tree | None,
    num_simulations: ArrayLike | None,
    seconds: float | None,
    *,
    batched: bool,
    mesh: Mesh | None = None,
) -> Result:
    """Calls the jitted search once, or repeatedly if there is a time limit."""
    budget = None
    if num_simulations is not None:
        budget = _validate_budget(num_simulations, searcher.num_simulations)
    if seconds is None:
        return _search(searcher, key, states, tree, budget, batched=batched, mesh=mesh)
    leaves = jax.tree.leaves((searcher, key, states, budget))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError(
            "seconds needs the host's clock; under jit, vmap or scan set num_simulations"
        )
    return time_limit.search_until(
        functools.partial(_search, searcher, states=states, batched=batched, mesh=mesh),
        validate_key("key", key),
        _create_empty_tree(searcher, states, batched=batched) if tree is None else tree,
        np.asarray(
            searcher.num_simulations if budget is None else jax.device_get(budget), np.int32
        ),
        validate_float("seconds", seconds, above=0),
    )


def _validate_budget(num_simulations: ArrayLike, maximum: int) -> Array | np.ndarray:
    """Checks the bounds of a concrete budget. `_search` clips a traced one."""
    if isinstance(num_simulations, jax.core.Tracer):
        return num_simulations
    budget = np.asarray(jax.device_get(num_simulations))
    minimum = 0 if budget.ndim else 1
    for extremum in (budget.min(), budget.max()):
        validate_int("num_simulations", extremum.item(), minimum=minimum, maximum=maximum)
    return num_simulations if isinstance(num_simulations, Array) else budget.astype(np.int32)


@jit_search(static_argnames=("batched", "mesh"))
def _search(
    searcher: Searcher,
    key: Array,
    states: State,
    tree: Tree | None,
    budget: Array | np.ndarray | None,
    *,
    batched: bool,
    mesh: Mesh | None = None,
) -> Result:
    """The jitted entry point. Its checks run once for each trace, and not at each call."""
    searcher.check_code_version()
    states = remove_weak_types(states)
    model_tracing.check_states(CheckedEnv(searcher.env), states, batched=batched)
    batch_shape = (get_batch_size(states),) if batched else ()
    if batch_shape == (0,):
        raise ValueError("states is an empty batch")
    if budget is not None:
        budget_shape = batch_shape if budget.ndim else ()
        budget = validate_array("num_simulations", budget, budget_shape, jnp.int32)
        budget = jnp.broadcast_to(jnp.clip(budget, 0, searcher.num_simulations), batch_shape)
    if tree is not None and not isinstance(tree, Tree):
        raise TypeError(f"tree is a {type(tree).__name__}, expected a search's `result.tree`")
    has_own_mesh = getattr(searcher, "mesh", None) is not None
    if mesh is not None and has_own_mesh:
        raise ValueError("pass mesh to Ensemble (to shard its trees) or to this call; not to both")

    def search_shard(searcher: Searcher, root: SearchInput) -> Result:
        return searcher.run_search(root, get_batch_size(root.rng) if batched else None)

    root = SearchInput(
        _create_streams(key, batch_shape), states, simulation_budget=budget, tree=tree
    )
    if batched and not has_own_mesh:
        return sharding.shard_batch(search_shard, mesh)(searcher, root)
    search = sharding.isolate_types(search_shard, is_batched=batched, uses_own_mesh=has_own_mesh)
    return search(searcher, root)


@jit_search(static_argnames="batched")
def _create_empty_tree(searcher: Searcher, states: State, *, batched: bool) -> Tree:
    def create_tree(searcher: Searcher, states: State) -> Tree:
        search = functools.partial(_search, batched=batched)
        tree_shapes = jax.eval_shape(search, searcher, jax.random.key(0), states, None, None).tree
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree_shapes)

    # As a loop's carry, the tree must have the same sharding and varying axes as `result.tree`.
    return sharding.keep_sharding(create_tree, is_batched=batched)(searcher, states)


def _create_streams(key: Array, batch_shape: tuple[int, ...]) -> Stream:
    """Returns a random stream for each search."""
    key = validate_key("key", key)
    if batch_shape and key.shape == ():
        key = jax.random.split(key, batch_shape)
    if key.shape != batch_shape:
        expected = f"one key or {batch_shape[0]}, one for each state" if batch_shape else "one key"
        raise ValueError(f"key has shape {key.shape}, expected {expected}")
    return Stream.of(key)
