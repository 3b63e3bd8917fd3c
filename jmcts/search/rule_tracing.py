"""Checks a user's rule and parallel scheme, and traces them for the search loop."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jmcts.backend.reductions import reduce_max
from jmcts.backend.tracing import TracedFunction, capture_as_data, trace_function
from jmcts.core.decisions import prefer_most_visited
from jmcts.core.protocols import Rule, Scheme
from jmcts.core.tree import Edges
from jmcts.search.spec import INDEX_SHAPE, RNG_SHAPE, TracedModel, TracedRule, uses_rng
from jmcts.utils.pytrees import PyTree
from jmcts.utils.random import Stream
from jmcts.utils.validation import cast_like, validate_array


def trace_rule(
    rule: Rule,
    *,
    num_actions: int,
    num_simulations: int,
    scheme: Scheme | None = None,
    has_seed_visits: bool = False,
    has_logits: bool = True,
    is_noisy: bool = False,
    random_ties: bool = True,
) -> TracedRule:
    """Traces each method that a rule has, and a default for each that it lacks.

    Args:
        rule: The rule.
        num_actions: A.
        num_simulations: The largest budget of the search.
        scheme: Transforms the edges before the rule scores them.
        has_seed_visits: Whether a Q network gives each edge an initial value.
        has_logits: The value of `Edges.has_logits`.
        is_noisy: The value of `Edges.noisy`.
        random_ties: See `TracedRule`.

    Returns:
        The traced rule.

    Raises:
        TypeError, ValueError: If a method's result has the wrong structure, shape or dtype.
    """
    get_rule: Callable[[], PyTree] = capture_as_data(rule)
    get_scheme: Callable[[], PyTree] = capture_as_data(scheme)

    def apply_scheme(edges: Edges) -> Edges:
        if scheme is not None:
            edges = cast_like("the result of parallel.view", get_scheme().view(edges), edges)
        return edges._replace(noisy=is_noisy, has_logits=has_logits)

    def view_between_rounds(edges: Edges) -> Edges:
        """With nothing pending, a scheme only decides how started simulations are counted."""
        started = apply_scheme(edges).started
        return edges._replace(noisy=is_noisy, has_logits=has_logits, started=started)

    def validate_row(method: str, values: ArrayLike) -> Array:
        name = f"the result of {type(rule).__name__}.{method}"
        return validate_array(name, values, (num_actions,), jnp.float32)

    def score_with_scheme(method: str, edges: Edges, score: Callable[[Edges], Array]) -> Array:
        viewed = apply_scheme(edges)
        scores = validate_row(method, score(viewed._replace(legal=edges.legal)))
        if viewed.legal is edges.legal:
            return scores
        # The scheme's mask is ignored if it leaves no candidate.
        masked_scores = jnp.where(edges.legal & viewed.legal, scores, -jnp.inf)
        return jnp.where(reduce_max(masked_scores) > -jnp.inf, masked_scores, scores)

    def begin(rng: Stream, edges: Edges, simulation_budget: Array) -> PyTree:
        if not hasattr(rule, "begin"):
            return None
        return get_rule().begin(rng.key(), view_between_rounds(edges), simulation_budget)

    def score_root(rule_state: PyTree, edges: Edges, simulation_index: Array) -> Array:
        return score_with_scheme(
            "score_root", edges, lambda e: get_rule().score_root(rule_state, e, simulation_index)
        )

    def score(edges: Edges) -> Array:
        return score_with_scheme("score", edges, get_rule().score)

    def decide(rng: Stream, rule_state: PyTree, edges: Edges) -> tuple[Array, Array]:
        if hasattr(rule, "decide"):
            preference, policy = get_rule().decide(
                rng.key(), rule_state, view_between_rounds(edges)
            )
        else:
            preference, policy = prefer_most_visited(edges)
        return validate_row("decide", preference), validate_row("decide", policy)

    edges = _declare_edges(num_actions, has_seed_visits)
    traced_begin = trace_function(begin, RNG_SHAPE, edges, INDEX_SHAPE)
    rule_state = traced_begin.output_shapes
    traced_score = trace_function(score, edges).prune()
    used_fields = [_get_used_inputs(traced_score, (edges,))[0]]
    traced_score_root = None
    if hasattr(rule, "score_root"):
        root_arguments = rule_state, edges, INDEX_SHAPE
        traced_score_root = trace_function(score_root, *root_arguments).prune()
        used_fields.append(_get_used_inputs(traced_score_root, root_arguments)[1])
    estimate_depth = getattr(rule, "estimate_depth", None)
    return TracedRule(
        begin=traced_begin,
        score_root=traced_score_root,
        score=traced_score,
        decide=trace_function(decide, RNG_SHAPE, rule_state, edges),
        reads_spread=any(used.spread for used in used_fields),
        reads_worst=any(used.worst for used in used_fields),
        expected_depth=estimate_depth and estimate_depth(num_actions, num_simulations),
        random_ties=random_ties,
    )


def trace_rule_for_model(
    rule: Rule, scheme: Scheme | None, model: TracedModel, num_simulations: int
) -> TracedRule:
    """Calls `trace_rule` with the options that follow from an env and an evaluator.

    Args:
        rule: The rule.
        scheme: The parallel scheme, or None.
        model: The env and the evaluator.
        num_simulations: The largest budget of the search.

    Returns:
        The traced rule.
    """
    evaluation = model.evaluate.output_shapes
    return trace_rule(
        rule,
        num_actions=evaluation.legal.size,
        num_simulations=num_simulations,
        scheme=scheme,
        has_seed_visits=evaluation.q is not None,
        has_logits=evaluation.logits is not None,
        is_noisy=model.is_noisy,
    )


def is_sampling_rule(rule: Rule, num_actions: int) -> Array:
    """Tests whether a rule plays a sample instead of its best action.

    Args:
        rule: The rule.
        num_actions: A.

    Returns:
        `rule.samples_action`, or without it whether `rule.decide` uses its key, shape [].
    """
    samples_action = getattr(rule, "samples_action", None)
    if samples_action is None:
        samples_action = hasattr(rule, "decide") and uses_rng(
            trace_rule(rule, num_actions=num_actions, num_simulations=1).decide
        )
    return validate_array("rule.samples_action", samples_action, (), jnp.bool_)


def _get_used_inputs(function: TracedFunction, arguments: PyTree) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(arguments), function.get_used_inputs())


def _declare_edges(num_actions: int, has_seed_visits: bool) -> Edges:
    def declare_row(dtype: DTypeLike) -> PyTree:
        return jax.ShapeDtypeStruct((num_actions,), dtype)

    scalar: PyTree = jax.ShapeDtypeStruct((), np.float32)
    return Edges(
        q=declare_row(np.float32),
        visits=declare_row(np.int32),
        known=declare_row(bool),
        prior=declare_row(np.float32),
        legal=declare_row(bool),
        value=scalar,
        estimate=scalar,
        spread=scalar,
        seed_visits=scalar if has_seed_visits else None,
        worst=scalar,
        pending=declare_row(np.int32),
        started=declare_row(np.int32),
        mean_pending=declare_row(np.float32),
    )
