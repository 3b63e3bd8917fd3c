"""Traces a policy's rule, runs the search, and builds mctx's output."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jmcts.backend import sharding
from jmcts.backend.compilation import jit_search
from jmcts.backend.tracing import TracedFunction, get_array_type, trace_function
from jmcts.mctx_compat import afterstates, options, qtransforms
from jmcts.mctx_compat.export import compute_root_logits, export_tree
from jmcts.mctx_compat.model import Prediction
from jmcts.mctx_compat.types import GumbelMuZeroExtraData, LoopFn, PolicyOutput, RecurrentState
from jmcts.search.execution import execute_search
from jmcts.search.rule_tracing import trace_rule
from jmcts.search.spec import SearchInput, SearchSpec, TracedModel, TracedRule
from jmcts.strategies.rules import PUCT, Gumbel
from jmcts.strategies.rules.gumbel import GumbelRootState
from jmcts.utils.pytrees import PyTree
from jmcts.utils.random import Stream
from jmcts.utils.validation import MAX_SIMULATIONS, validate_int

# An index for `Stream.fold` that the search does not use.
_SAMPLING_RNG = np.uint32(2**32 - 2)


class _Roots(NamedTuple):
    """What differs between the searches of a batch."""

    embedding: RecurrentState  # [B, ...]
    prediction: Prediction
    temperature: Array | None  # [B, A] unless the rule has it


def run_policy(
    key: Array,
    embedding: RecurrentState,
    prediction: Prediction,
    model: TracedModel,
    rule: PUCT | Gumbel,
    *,
    qtransform: qtransforms.QTransform,
    num_simulations: int,
    max_depth: ArrayLike | None,
    loop_fn: LoopFn,
    has_mask: bool,
) -> PolicyOutput[PyTree]:
    """Runs a policy whose model is traced.

    As in mctx, the callbacks are traced at every call, so whatever they read is current. Equal
    traces share one compilation.

    Args:
        key: One typed PRNG key.
        embedding: The roots' embeddings, shape [B, ...].
        prediction: The roots' prediction, for A actions.
        model: The model. If its nodes have more than A edges, the others are chance outcomes.
        rule: The rule, with options from `options.validate_option`.
        qtransform: Replaces the rule's `transform`.
        num_simulations: The policy's argument.
        max_depth: The policy's argument.
        loop_fn: The policy's argument.
        has_mask: Whether the caller passed `invalid_actions`.

    Returns:
        The policy's output.

    Raises:
        TypeError, ValueError: If an option is invalid.
    """
    num_simulations = validate_int("num_simulations", num_simulations, maximum=MAX_SIMULATIONS)
    static_max_depth, traced_max_depth = options.validate_max_depth(max_depth)
    temperature = None
    if isinstance(rule, PUCT) and jnp.ndim(rule.temperature):
        temperature = jnp.broadcast_to(rule.temperature, prediction.logits.shape)
        rule = dataclasses.replace(rule, temperature=0.0)

    with sharding.use_plain_types_if_needed(prediction):
        count_simulations = options.trace_loop(loop_fn, num_simulations)
        trace_variant = functools.partial(
            _trace_rule_variant,
            rule,
            qtransform,
            num_actions=prediction.logits.shape[1],
            num_edges=model.evaluate.output_shapes.legal.size,
            num_simulations=num_simulations,
            fixes_budget=count_simulations is not None,
        )
        traced_rule = _combine_rule_variants(trace_variant, jnp.asarray(rule.noise), qtransform)
    spec = SearchSpec(
        model=model,
        rule=traced_rule,
        num_simulations=num_simulations,
        capacity=num_simulations + 1,
        max_depth=static_max_depth,
        traced_max_depth=traced_max_depth,
    )
    return _search(
        spec,
        count_simulations,
        key,
        _Roots(embedding, prediction, temperature),
        has_mask=has_mask,
        has_batched_noise=jnp.ndim(rule.noise) == 2,
    )


def _combine_rule_variants(
    trace_variant: Callable[[Array, bool], TracedRule],
    noise: Array,
    qtransform: qtransforms.QTransform,
) -> TracedRule:
    """If `noise` differs between the searches, the leaves of `begin` have the batch axis."""
    shared_noise = noise[0] if noise.ndim == 2 else noise
    rule = trace_variant(shared_noise, True)
    if not qtransforms.is_built_in(qtransform):  # It may test whether its node is the root.
        rule = dataclasses.replace(rule, score=trace_variant(shared_noise, False).score)
    if noise.ndim == 2:
        begin = jax.vmap(lambda row: trace_variant(row, True).begin)(noise)
        rule = dataclasses.replace(rule, begin=begin)
    return rule


def _trace_rule_variant(
    rule: PUCT | Gumbel,
    qtransform: qtransforms.QTransform,
    noise: PyTree,
    is_root: bool,
    *,
    num_actions: int,
    num_edges: int,
    num_simulations: int,
    fixes_budget: bool,
) -> TracedRule:
    if noise.ndim and noise.size > 1 and isinstance(rule, PUCT):
        # PUCT leaves an action of weight 0 out of the Dirichlet sample, which mctx does not.
        noise = jnp.maximum(noise, np.finfo(np.float32).tiny)
    transform = qtransforms.adapt_qtransform(qtransform, num_simulations, is_root=is_root)
    rule = dataclasses.replace(rule, noise=noise, transform=transform)
    has_outcomes = isinstance(rule, PUCT) and num_edges > num_actions
    traced = trace_rule(
        jax.tree.map(
            jnp.asarray,
            afterstates.AlternatingRule(cast(PUCT, rule), num_actions) if has_outcomes else rule,
        ),
        num_actions=num_edges,
        num_simulations=num_simulations,
        random_ties=not isinstance(rule, Gumbel),
    )
    if not fixes_budget:
        return traced

    # In mctx, a loop that ends early truncates the schedule of `num_simulations`.
    def begin(*leaves: Array) -> PyTree:
        return traced.begin(*leaves[:-1], jnp.int32(num_simulations))

    argument_types = map(get_array_type, traced.begin.code.jaxpr.invars)
    return dataclasses.replace(traced, begin=trace_function(begin, *argument_types))


@jit_search(static_argnames=("has_mask", "has_batched_noise"))
def _search(
    spec: SearchSpec,
    count_simulations: TracedFunction | None,
    key: Array,
    roots: _Roots,
    *,
    has_mask: bool,
    has_batched_noise: bool,
) -> PolicyOutput[PyTree]:
    def search(shared: PyTree, roots: _Roots) -> PolicyOutput[PyTree]:
        spec, count_simulations, key = shared
        embedding, prediction, temperature = roots
        batch_size, num_actions = prediction.logits.shape
        rngs = Stream.of(key).fold(jnp.arange(batch_size))
        inputs = SearchInput(
            rngs,
            embedding,
            prediction.pad_actions(spec.rule.score.output_shapes.size),
            simulation_budget=count_simulations and jnp.full(batch_size, count_simulations()),
        )
        mask = _get_begin_mask(spec) if has_batched_noise else None
        result, rule_state = execute_search(
            spec, inputs, batch_size=batch_size, batched_spec_mask=mask
        )

        action = result.action
        weights = result.policy[:, :num_actions]
        if temperature is not None:
            action = jax.vmap(_sample_action)(rngs, action, weights, temperature)
        is_gumbel = isinstance(rule_state, GumbelRootState)
        root_logits = compute_root_logits(
            prediction, None if is_gumbel else rule_state, masked=has_mask
        )
        extra_data = GumbelMuZeroExtraData(root_gumbel=rule_state.noise) if is_gumbel else None
        tree = jax.vmap(export_tree)(result.tree, root_logits, prediction.invalid, extra_data)
        return PolicyOutput(action=action, action_weights=weights, search_tree=tree)

    # `recurrent_fn` takes the whole batch, so the batch cannot be mapped over shards.
    return sharding.isolate_types(search, is_batched=True)((spec, count_simulations, key), roots)


def _get_begin_mask(spec: SearchSpec) -> tuple[bool, ...]:
    """Returns, for each leaf of `spec`, whether it belongs to the rule's `begin`."""
    mask = jax.tree.map(lambda _: False, spec)
    begin_mask = jax.tree.map(lambda _: True, spec.rule.begin)
    mask = dataclasses.replace(mask, rule=dataclasses.replace(mask.rule, begin=begin_mask))
    return tuple(jax.tree.leaves(mask))


def _sample_action(rng: Stream, greedy_action: Array, weights: Array, temperature: Array) -> Array:
    """Samples with a temperature for each action, shape [A], unless they are all 0."""
    logits = jnp.log(weights / weights.max()) / jnp.maximum(temperature, np.finfo(np.float32).tiny)
    sampled = jnp.argmax(logits + rng.fold(_SAMPLING_RNG).gumbel(weights.shape)).astype(jnp.int32)
    return jnp.where((temperature > 0).any() & (greedy_action >= 0), sampled, greedy_action)
