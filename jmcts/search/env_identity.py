"""Marks a tree with the env that it was searched in, so that no other env continues it."""

import hashlib
import re

import jax.numpy as jnp
import numpy as np
from jax import Array

from jmcts.backend.tracing import TracedFunction
from jmcts.core.tree import Tree
from jmcts.search.chance import compute_fingerprint
from jmcts.utils.pytrees import PyTree

# Addresses differ between traces of the same code, and between processes.
_ADDRESS_PATTERN = re.compile(r"0x[0-9a-f]{6,}")


def compute_env_fingerprint(functions: list[TracedFunction], parameters: PyTree) -> Array:
    """Hashes what an env computes.

    Args:
        functions: The env's traced methods, of which only the code counts.
        parameters: The arrays on which a tree's statistics and proofs depend.

    Returns:
        The hash, uint32 of shape [2].
    """
    code_keys = [function.code.mesh_independent_key for function in functions]
    description = _ADDRESS_PATTERN.sub("", repr(code_keys))
    code_words = np.frombuffer(hashlib.sha256(description.encode()).digest()[:8], np.uint32)
    return compute_fingerprint((jnp.asarray(code_words), parameters))


def discard_foreign_tree(tree: Tree, env_fingerprint: Array) -> Tree:
    """Empties the trees that come from another env.

    Args:
        tree: One tree, or a batch.
        env_fingerprint: That of this search's env, shape [2].

    Returns:
        The trees as the search loop takes them, with None for `env_fingerprint`.
    """
    if tree.env_fingerprint is None:
        return tree._replace(size=jnp.zeros_like(tree.size))
    expected = jnp.broadcast_to(env_fingerprint, tree.env_fingerprint.shape)
    is_same_env = (tree.env_fingerprint == expected).all(-1)
    return tree._replace(size=jnp.where(is_same_env, tree.size, 0), env_fingerprint=None)


def mark_tree(tree: Tree, env_fingerprint: Array) -> Tree:
    """Records the env in a search's trees.

    Args:
        tree: One tree, or a batch.
        env_fingerprint: That of the search's env, shape [2].

    Returns:
        The trees, each with `env_fingerprint`.
    """
    fingerprints = jnp.broadcast_to(env_fingerprint, (*tree.size.shape, 2))
    # Every tree has a root. Depending on its size gives the fingerprint the batch's sharding.
    return tree._replace(env_fingerprint=jnp.where(tree.size[..., None] > 0, fingerprints, 0))
