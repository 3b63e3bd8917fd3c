"""Root parallelism: independent trees, merged into one result."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jmcts.backend import sharding
from jmcts.core.env import Env, State
from jmcts.core.result import Result
from jmcts.core.tree import Tree
from jmcts.planning.base import Searcher
from jmcts.planning.mcts import MCTS
from jmcts.search.root import MERGE_RNG
from jmcts.search.rule_tracing import is_sampling_rule
from jmcts.search.spec import SearchInput
from jmcts.strategies.merge import MERGES, Merge, merge_results
from jmcts.utils.pytree_dataclass import part, static
from jmcts.utils.random import Stream
from jmcts.utils.validation import (
    MAX_VISITS,
    require_same_shapes,
    validate_array,
    validate_field,
    validate_float,
    validate_int,
)

_DEFAULT_DIVERSITY = 0.25
_DEFAULT_NUM_TREES = 8
_MAX_NUM_TREES = 2**16

# One entry for each leaf of a search: an array if the members differ in that leaf, and else None.
_LeafOverrides: TypeAlias = tuple[Array | None, ...]


@part
class Ensemble(Searcher):
    """Runs K independent searches, each with the whole simulation budget, and merges the results.

    >>> from jmcts import envs
    >>> env = envs.Bandit([0.1, 0.9, 0.4])
    >>> key = jax.random.key(0)
    >>> result = Ensemble(MCTS(env, num_simulations=50), num_trees=4).search(key, env.init(key))
    >>> result.members.visits.shape, int(result.visits.sum())
    ((4, 3), 200)

    Attributes:
        members: One search, or a list of searches that differ only in weights or float options.
            Of a list, this attribute keeps the first search, and `differences` the rest.
        num_trees: K. Defaults to the length of the list, or to 8 for one search.
        merge: The action to play is the one with the most `"visits"` in total, the best
            visit-`"weighted-q"`, the best `"mean-q"`, or the majority in the members' `"vote"`.
            If the members sample their actions, `"vote"` plays the action of a random member.
        diversity: The scale in [0, 1] of the noise with which each member sees its nodes if the
            env and the evaluator are deterministic, where copies of one search would otherwise
            agree. Defaults to 0.25 for copies, and to no noise for members that differ.
        mesh: The devices over which to shard the trees.
        differences: Computed from a list of members. For each leaf of `members`, the stacked values
            [K, ...] if the members differ in it, and otherwise None.

    Raises:
        TypeError: If a member is not an `MCTS`, or the members differ in a static option.
        ValueError: If an option is out of bounds, `merge` is unknown, `num_trees` is not the
            length of the list, or the members' weights differ in shape.
    """

    members: MCTS | Sequence[MCTS]
    num_trees: int = static(default=cast(int, None))  # `__post_init__` replaces None
    _: KW_ONLY
    merge: Merge = static(default="visits")
    diversity: float | None = None
    mesh: Mesh | None = static(default=None)
    differences: _LeafOverrides = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        member_count = self._normalize_members()
        if self.num_trees is None:
            object.__setattr__(self, "num_trees", member_count or _DEFAULT_NUM_TREES)
        validate_field(self, validate_int, "num_trees", maximum=_MAX_NUM_TREES)
        total_simulations = self.num_trees * self.num_simulations
        validate_int("num_trees times num_simulations", total_simulations, maximum=MAX_VISITS)
        if member_count not in (None, self.num_trees):
            raise ValueError(f"num_trees is {self.num_trees}, but there are {member_count} members")
        if self.merge not in MERGES:
            raise ValueError(f"merge must be one of {MERGES}, got {self.merge!r}")
        if self.diversity is not None:
            validate_field(self, validate_float, "diversity", minimum=0, maximum=1)

    def _normalize_members(self) -> int | None:
        """Splits a list into `members` and `differences`. Returns K if the members determine it."""
        members = self.members
        searches = members if isinstance(members, Sequence) else [members]
        if not searches or not all(isinstance(search, MCTS) for search in searches):
            type_names = [type(search).__name__ for search in searches]
            raise TypeError(f"members must be an MCTS, or a list of them, got {type_names}")
        if isinstance(members, Sequence):
            object.__setattr__(self, "members", searches[0])
            object.__setattr__(self, "differences", _stack_differing_leaves(searches))
            return len(searches)
        # `dataclasses.replace` passes the fields of an ensemble whose list is already split.
        stacked_leaves = jax.tree.leaves(self.differences)
        return len(stacked_leaves[0]) if stacked_leaves else None

    @property
    def first_member(self) -> MCTS:
        """The search of member 0, whose static options all members share."""
        return cast(MCTS, self.members)

    @property
    def env(self) -> Env:  # type: ignore[override]
        """The first member's env."""
        return self.first_member.env

    @property
    def num_simulations(self) -> int:  # type: ignore[override]
        """The simulation budget of each member."""
        return self.first_member.num_simulations

    def check_code_version(self) -> None:
        """See `MCTS.check_code_version`."""
        self.first_member.check_code_version()

    def run_search(self, root: SearchInput, batch_size: int | None) -> Result:
        """Traces the members' searches and the merge.

        Args:
            root: The inputs of one search, or of a batch. Its `tree` has an axis of size K after
                the batch axis.
            batch_size: B, or None if `root` has no batch axis.

        Returns:
            The merged result, with the batch axis of `root`.

        Raises:
            ValueError: If `root.tree` does not hold K trees for each state.
        """
        batch_shape = () if batch_size is None else (batch_size,)
        if root.tree is not None:
            validate_array("tree.size", root.tree.size, (*batch_shape, self.num_trees), jnp.int32)
        diversity = self._get_diversity()
        if diversity is not None:
            root = root._replace(diversity=jnp.full(batch_shape, diversity, jnp.float32))

        def search_member(
            shared: tuple[MCTS, SearchInput],
            member_index: Array,
            overrides: _LeafOverrides,
            tree: Tree | None,
        ) -> Result:
            first_member, root = shared
            member = _override_leaves(first_member, overrides)
            member_root = root._replace(rng=root.rng.fold(member_index), tree=tree)
            return member.build_tree(member_root, batch_size)

        search_members = sharding.shard_batch(jax.vmap(search_member, (None, 0, 0, 0)), self.mesh)
        trees = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, len(batch_shape), 0), root.tree)
        member_results = search_members(
            (self.first_member, root._replace(tree=None)),
            jnp.arange(self.num_trees),
            self.differences,
            trees,
        )
        if batch_size is None:
            return self._merge_members(root.rng, root.state, member_results)
        return jax.vmap(self._merge_members, (0, 0, 1))(root.rng, root.state, member_results)

    def _get_diversity(self) -> float | None:
        if self.diversity is None and self.num_trees > 1 and not jax.tree.leaves(self.differences):
            return _DEFAULT_DIVERSITY
        return self.diversity

    def _merge_members(self, rng: Stream, state: State, member_results: Result) -> Result:
        def finish_member(
            member_index: Array, overrides: _LeafOverrides, result: Result
        ) -> tuple[Result, Array]:
            member = _override_leaves(self.first_member, overrides)
            result = member.apply_win(rng.fold(member_index), state, result)
            return result, is_sampling_rule(member.rule, self.env.num_actions)

        member_results, is_sampling = jax.vmap(finish_member)(
            jnp.arange(self.num_trees), self.differences, member_results
        )
        merged = merge_results(member_results, self.merge, rng.fold(MERGE_RNG), is_sampling.any())
        return self.first_member.apply_win(rng, state, merged)


Search = MCTS | Ensemble


def _stack_differing_leaves(searches: Sequence[MCTS]) -> _LeafOverrides:
    hint = "; members may differ in weights and float options, but not in kinds or sizes"
    for index, search in enumerate(searches):
        require_same_shapes(f"member {index}", search, searches[0], hint=hint)
    return tuple(
        None if all(_is_same_leaf(leaves[0], leaf) for leaf in leaves) else jnp.stack(leaves)
        for leaves in zip(*map(jax.tree.leaves, searches), strict=True)
    )


def _is_same_leaf(first: object, second: object) -> bool:
    """Compares arrays by identity, because their values may be traced."""
    return first is second or (type(first) is type(second) is float and first == second)


def _override_leaves(search: MCTS, overrides: _LeafOverrides) -> MCTS:
    if not overrides:
        return search
    leaves, treedef = jax.tree.flatten(search)
    new_leaves = [
        leaf if override is None else override
        for leaf, override in zip(leaves, overrides, strict=True)
    ]
    return jax.tree.unflatten(treedef, new_leaves)
