"""Sizes far from the usual ones, beside mctx."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jmcts
from benchmarks.hashed import HashedGame, HashedState
from benchmarks.markdown import print_row, print_table_header
from benchmarks.timing import import_peer, measure_function
from benchmarks.tree import POLICIES, HashedSearch, build_searches, format_comparison

_LARGE_STATE_WORD_COUNT = 25_000
# With any other rule, a search of `_LONG_SEARCH_SIMULATIONS` takes mctx minutes or hours.
_LONG_SEARCH_RULES = ["PUCT"] if jax.__version_info__ >= (0, 12, 1) else []
_LONG_SEARCH_SIMULATIONS = 10_000


@jmcts.part
class LargeStateGame(HashedGame):
    """A state of 100 KB, all of which changes at each step."""

    def init(self, key: Array) -> HashedState:
        return HashedState(jnp.zeros(_LARGE_STATE_WORD_COUNT, jnp.uint32), jnp.int32(0))

    def hash_child(self, path_hash: Array, action: Array) -> Array:
        return path_hash + super().hash_child(path_hash[..., 0], action)[..., None]

    def predict(self, params: None, path_hash: Array) -> tuple[Array, Array]:
        return super().predict(params, path_hash[..., 0] + path_hash[..., -1])


class Case(NamedTuple):
    """One row for each rule."""

    name: str
    game: HashedGame
    num_trees: int
    num_simulations: int
    uses_vmap: bool = False  # whether the batch is a `vmap` over batches of one


CASES = (
    Case("16,384 trees", HashedGame(7), 16_384, 32),
    Case("100,000 simulations in one tree", HashedGame(7), 1, 100_000),
    Case("4,672 actions", HashedGame(4672), 4, 32),
    Case("a state of 100 KB", LargeStateGame(7), 16, 64),
    Case("a chain 500 levels deep", HashedGame(1), 16, 500),
    Case("under vmap", HashedGame(7), 256, 64, uses_vmap=True),
)


def report_extremes(cases: Sequence[Case] = CASES) -> None:
    """Prints each side's speed in each of `cases`."""
    mctx = import_peer("mctx")
    print_table_header(
        "Unusual sizes",
        "case",
        "trees, simulations",
        "rule",
        "simulations/s: MCTS / compat / mctx",
        "speed-up",
        "compile s",
        "peak MB",
    )
    key = jax.random.key(0)
    for name, game, num_trees, num_simulations, uses_vmap in cases:
        tree_indices = jnp.arange(num_trees, dtype=jnp.uint32)
        root_hashes = jnp.add.outer(tree_indices, game.init(key).path_hash)
        for rule_name in POLICIES:
            is_feasible = (
                num_simulations < _LONG_SEARCH_SIMULATIONS or rule_name in _LONG_SEARCH_RULES
            )
            searches = build_searches(rule_name, num_simulations, mctx if is_feasible else None)
            if uses_vmap:
                searches = [functools.partial(_run_under_vmap, search) for search in searches]
            measurements = [measure_function(search, game, key, root_hashes) for search in searches]
            cells = format_comparison(num_trees * num_simulations, measurements)
            print_row(name, f"{num_trees:,}, {num_simulations:,}", rule_name, *cells)


def _run_under_vmap(
    search: HashedSearch, game: HashedGame, key: Array, root_hashes: Array
) -> tuple[Array, Array]:
    keys = jax.random.split(key, len(root_hashes))
    return jax.vmap(functools.partial(search, game))(keys, root_hashes[:, None])
