"""Which stored state follows an action, when the env's `step` is random.

Each visit samples `step` again, and continues in the stored outcome with an equal state or adds
one. States are compared by a 64-bit fingerprint. The outcomes of one action form a binary trie on
its bits, so finding one among K takes about log K steps.

If states never repeat, such a search would never go deeper. So outcomes widen progressively
(Couetoux et al., 2011): after N visits, one is added only while there are at most `2 * sqrt(N)`.
A sample that is refused keeps its reward, and continues in the outcome that was added last. That
was also a sample which matched no stored state, so it has the same distribution and Q is unbiased.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jmcts.backend.base import Choice, Node
from jmcts.backend.loops import run_while
from jmcts.backend.reductions import reduce_sum
from jmcts.backend.tables import NONE, Tables, Write
from jmcts.core.env import State
from jmcts.utils.random import Stream, mix

_WIDENING_FACTOR = 2.0
_EXPECTED_TRIE_DEPTH = 6


class OutcomeSample(NamedTuple):
    """One draw of the env's `step`."""

    fingerprint: Array  # [2]
    terminal: Array  # []
    reward: Array  # [P]
    discount: Array  # []


class _TriePosition(NamedTuple):
    node: Array  # [] the outcome here, or NONE if the position is free
    predecessor: Array  # [] the outcome that points here, or NONE at the top
    side: Array  # [] through which of its two `siblings`
    depth: Array  # []
    is_match: Array  # [] whether `node` has the fingerprint that is looked up


class OutcomeSlot(NamedTuple):
    """Where a sampled outcome is stored, or would be."""

    rng: Stream  # reproduces the sample
    fingerprint: Array  # [2]
    first_outcome: Array  # [] of the same action, or NONE
    predecessor: Array  # [] see `_TriePosition`
    side: Array  # []
    is_stored: Array  # []
    can_be_added: Array  # []


def create_placeholder_choice(num_players: int) -> Choice:
    """Creates a placeholder for the results of `select_outcome`.

    Args:
        num_players: P.

    Returns:
        A choice of the same shapes and dtypes.
    """
    index = jnp.int32(0)
    flag = jnp.bool_(False)
    rng = Stream(jnp.uint32(0), jnp.uint32(0))
    slot = OutcomeSlot(rng, jnp.zeros(2, np.uint32), index, index, index, flag, flag)
    child_values = {"reward": jnp.zeros(num_players, np.float32), "discount": jnp.float32(0)}
    return Choice(index, jnp.int32(NONE), child_values, slot)


def select_outcome(node: Node, action: Array, rng: Stream, sample: OutcomeSample) -> Choice:
    """Finds the node in which a sampled transition continues.

    Args:
        node: Where the transition starts.
        action: Its action, shape [].
        rng: The stream that `sample` was drawn with.
        sample: Its result.

    Returns:
        A choice whose `extra` is an `OutcomeSlot`.
    """
    tables = node.tables
    first_outcome = node.read("child", action)
    position = _look_up_fingerprint(tables, first_outcome, sample.fingerprint)
    head = jnp.maximum(first_outcome, 0)
    outcome_count = tables.read("outcome_count", head).astype(np.float32)
    visits = node.read("visits", action)
    can_widen = (first_outcome == NONE) | (
        outcome_count**2 <= _WIDENING_FACTOR**2 * jnp.float32(visits)
    )

    # A terminal state needs no node, so it is never replaced by another outcome.
    is_replaced = ~(position.is_match | can_widen | sample.terminal)
    child = jnp.where(is_replaced, tables.read("newest_outcome", head), position.node)
    # Rewards can vary between equal states, so the child carries this one to the backup.
    stored_discount = tables.read("discount", jnp.maximum(child, 0))
    child_values = {
        "reward": sample.reward,
        "discount": jnp.where(is_replaced, stored_discount, sample.discount),
    }
    slot = OutcomeSlot(
        rng,
        sample.fingerprint,
        first_outcome,
        position.predecessor,
        position.side,
        is_stored=position.is_match,
        can_be_added=can_widen & ~sample.terminal,
    )
    return Choice(action, child, child_values, slot)


def link_outcome(tables: Tables, node: Array, slot: OutcomeSlot) -> list[Write]:
    """Enters a new node among the outcomes of its action.

    Args:
        tables: The tables of one tree.
        node: The new node, or NONE to do nothing, shape [].
        slot: From `select_outcome`.

    Returns:
        The writes, without the link from the parent to a first outcome.
    """
    has_siblings = (node != NONE) & (slot.first_outcome != NONE)
    head = jnp.where(has_siblings, slot.first_outcome, node)
    outcome_count = tables.read("outcome_count", jnp.maximum(head, 0)) + 1
    return [
        Write(node, {"fingerprint": slot.fingerprint}),
        Write(jnp.where(has_siblings, slot.predecessor, NONE), {"siblings": node}, slot.side),
        Write(head, {"outcome_count": outcome_count, "newest_outcome": node}),
    ]


def _look_up_fingerprint(tables: Tables, first_outcome: Array, fingerprint: Array) -> _TriePosition:
    def visit(node: Array, predecessor: Array, side: Array, depth: Array) -> _TriePosition:
        is_equal = (tables.read("fingerprint", jnp.maximum(node, 0)) == fingerprint).all()
        return _TriePosition(node, predecessor, side, depth, (node != NONE) & is_equal)

    def follow_bit(position: _TriePosition) -> _TriePosition:
        side = (fingerprint[0] >> (position.depth & 31).astype(np.uint32)).astype(np.int32) & 1
        sibling = tables.read("siblings", jnp.maximum(position.node, 0), side)
        return visit(sibling, position.node, side, position.depth + 1)

    return run_while(
        lambda position: (position.node != NONE) & ~position.is_match,
        follow_bit,
        visit(first_outcome, jnp.int32(NONE), jnp.int32(0), jnp.int32(0)),
        expected_steps=_EXPECTED_TRIE_DEPTH,
    )


def compute_fingerprint(state: State) -> Array:
    """Hashes a state, so that equal states have equal hashes.

    Args:
        state: One state.

    Returns:
        The hash, uint32 of shape [2].
    """
    words = jnp.concatenate([jnp.zeros(1, np.uint32), *map(_to_words, jax.tree.leaves(state))])
    salts = [Stream(jnp.uint32(seed), jnp.uint32(seed)).bits(words.shape) for seed in (1, 2)]
    return jnp.stack([reduce_sum(mix(mix(words ^ salt) + salt)) for salt in salts])


def _to_words(leaf: Array) -> Array:
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        # The two zeros are equal, but their bits differ.
        dtype = np.float64 if leaf.dtype == np.float64 else np.float32
        leaf = jnp.where(leaf == 0, 0, leaf).astype(dtype)
    if leaf.dtype.itemsize < 4:
        leaf = leaf.astype(np.int32)
    return lax.bitcast_convert_type(leaf, np.uint32).ravel()
