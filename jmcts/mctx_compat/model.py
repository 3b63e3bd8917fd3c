"""mctx's root and `recurrent_fn`, as a one-player model for the search loop.

In mctx a change of player is a negative discount, which one player's returns can carry.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from jmcts.backend.reductions import MAX_ACTIONS
from jmcts.backend.sharding import use_plain_types_if_needed
from jmcts.backend.tracing import capture_as_data, trace_function
from jmcts.mctx_compat.types import RecurrentFn, RecurrentState, RootFnOutput
from jmcts.search.spec import RNG_SHAPE, LeafEvaluation, TracedModel, Transition
from jmcts.utils.pytrees import PyTree
from jmcts.utils.random import Stream
from jmcts.utils.validation import (
    require_attributes,
    require_same_shapes,
    validate_array,
    validate_int,
)


class Prediction(NamedTuple):
    """What a model predicts for a batch of nodes."""

    logits: Array  # [B, A]
    value: Array  # [B]
    invalid: Array  # [B, A] nonzero where the action is not allowed

    def pad_actions(self, num_edges: int) -> "Prediction":
        """Appends invalid actions.

        Args:
            num_edges: The new number of actions.

        Returns:
            The padded prediction.
        """
        padding = (0, 0), (0, num_edges - self.logits.shape[1])
        invalid = jnp.pad(self.invalid, padding, constant_values=1)
        return Prediction(jnp.pad(self.logits, padding), self.value, invalid)


def validate_root(
    root: RootFnOutput, invalid_actions: ArrayLike | None
) -> tuple[RecurrentState, Prediction]:
    """Checks a policy's root arguments.

    Args:
        root: The batch of roots.
        invalid_actions: Nonzero where a root's action is not allowed, shape [B, A].

    Returns:
        The roots' embeddings, and their prediction in float32.

    Raises:
        TypeError, ValueError: If a field is missing, or has the wrong shape or dtype.
    """
    require_attributes("root", root, ("prior_logits", "value", "embedding"))
    shape = jnp.shape(root.prior_logits)
    if len(shape) != 2:
        raise ValueError(f"root.prior_logits has shape {shape}, expected [batch, num_actions]")
    validate_int("the number of actions", shape[1], maximum=MAX_ACTIONS)
    embedding = jax.tree.map(jnp.asarray, root.embedding)
    expected = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(shape[:1] + x.shape[1:], x.dtype), embedding
    )
    require_same_shapes("root.embedding", embedding, expected)
    invalid = jnp.zeros(shape) if invalid_actions is None else invalid_actions
    return embedding, Prediction(
        validate_array("root.prior_logits", root.prior_logits, shape, jnp.float32),
        validate_array("root.value", root.value, shape[:1], jnp.float32),
        validate_array("invalid_actions", invalid, shape, jnp.float32),
    )


def trace_model(
    params: PyTree,
    example_key: Array,
    recurrent_fn: RecurrentFn,
    embedding: RecurrentState,
    root_prediction: Prediction,
    get_invalid_mask: Callable[[RecurrentState], Array] | None = None,
) -> TracedModel:
    """Traces `recurrent_fn` as the expansion of a whole batch.

    Args:
        params: The first argument of `recurrent_fn`.
        example_key: A key of the type that `recurrent_fn` gets.
        recurrent_fn: mctx's model.
        embedding: The roots' embeddings, shape [B, ...].
        root_prediction: The roots' prediction.
        get_invalid_mask: Maps a batch of embeddings below the root to a mask [B, A].

    Returns:
        A model whose evaluation only passes on the prediction of its expansion.

    Raises:
        TypeError, ValueError: If a result has the wrong structure, shape or dtype.
    """
    batch_size, num_actions = root_prediction.logits.shape
    get_params = capture_as_data(params)

    def expand(rngs: Stream, parent: RecurrentState, action: Array) -> Transition:
        key = _create_key(Stream(rngs.low[0], rngs.high[0]), example_key)
        returned = recurrent_fn(get_params(), key, action, parent)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError("recurrent_fn must return a pair: (RecurrentFnOutput, embedding)")
        output, embedding = returned

        def get_field(name: str, *shape: int) -> Array:
            require_attributes("recurrent_fn's output", output, [name])
            value = getattr(output, name)
            return validate_array(
                f"recurrent_fn's {name}", value, (batch_size, *shape), jnp.float32
            )

        logits = get_field("prior_logits", num_actions)
        invalid = jnp.zeros_like(logits)
        if get_invalid_mask is not None:
            invalid = get_invalid_mask(embedding).astype(jnp.float32)
        prediction = Prediction(logits, get_field("value"), invalid)
        embedding = _cast_embedding(embedding, parent)
        return Transition(
            embedding, get_field("reward")[:, None], get_field("discount"), prediction
        )

    def evaluate(rng: Stream, embedding: RecurrentState, prediction: Prediction) -> LeafEvaluation:
        legal = prediction.invalid == 0
        return LeafEvaluation(
            player=jnp.int32(0),
            terminal=~legal.any(),
            legal=legal,
            value=prediction.value[None],
            logits=prediction.logits,
            q=None,
            truncated=jnp.bool_(False),
        )

    def get_shapes(arrays: PyTree, first_axis: int = 0) -> PyTree:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[first_axis:], x.dtype), arrays)

    rngs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch_size,), x.dtype), RNG_SHAPE)
    actions = jax.ShapeDtypeStruct((batch_size,), jnp.int32)
    examples = get_shapes((embedding, root_prediction), 1)
    with use_plain_types_if_needed(root_prediction):
        return TracedModel(
            expand=trace_function(expand, rngs, get_shapes(embedding), actions),
            evaluate=trace_function(evaluate, RNG_SHAPE, *examples),
            expands_batch=True,
        )


def _create_key(rng: Stream, example_key: Array) -> Array:
    """Returns a key with the implementation of `example_key`, which is raw if that one is."""
    is_typed = jnp.issubdtype(example_key.dtype, jax.dtypes.prng_key)
    shape = (jax.eval_shape(jax.random.key_data, example_key) if is_typed else example_key).shape
    words = jnp.stack(rng) if shape == (len(rng),) else rng.bits(shape)
    if not is_typed:
        return words
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(example_key))


def _cast_embedding(embedding: RecurrentState, parent: RecurrentState) -> RecurrentState:
    """Broadcasts and casts each row to the root's shape and dtype, as mctx's assignment does."""
    name = "recurrent_fn's embedding"

    def broadcast_rows(leaf: ArrayLike, parent_leaf: Array) -> Array:
        rows = jnp.asarray(leaf)
        sizes = zip(reversed(rows.shape[1:]), reversed(parent_leaf.shape[1:]), strict=False)
        fits_rank = 0 < rows.ndim <= parent_leaf.ndim and len(rows) == len(parent_leaf)
        if not fits_rank or any(size not in (1, expected) for size, expected in sizes):
            return rows
        rows = jnp.expand_dims(rows, range(1, 1 + parent_leaf.ndim - rows.ndim))
        return jnp.broadcast_to(rows, parent_leaf.shape)

    def cast_leaf(path: KeyPath, leaf: Array, parent_leaf: Array) -> Array:
        if leaf.dtype == parent_leaf.dtype:
            return leaf
        if any(jnp.issubdtype(x.dtype, jax.dtypes.extended) for x in (leaf, parent_leaf)):
            leaf_name = name + jax.tree_util.keystr(path)
            raise TypeError(f"{leaf_name} has dtype {leaf.dtype}, expected {parent_leaf.dtype}")
        return leaf.astype(parent_leaf.dtype)

    structure: object = jax.tree.structure(embedding)
    if structure == jax.tree.structure(parent):
        embedding = jax.tree.map(broadcast_rows, embedding, parent)
    require_same_shapes(name, embedding, parent)
    return jax.tree.map_with_path(cast_leaf, embedding, parent)
