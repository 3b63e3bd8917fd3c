"""Checks a user's env and evaluator, and traces them for the search loop."""

import jax
import jax.numpy as jnp
from jax import Array

from jmcts.backend.tracing import TracedFunction, trace_function
from jmcts.core.env import CheckedEnv, Env, State
from jmcts.core.protocols import Estimate, Evaluator
from jmcts.search.chance import OutcomeSample, compute_fingerprint
from jmcts.search.spec import (
    INDEX_SHAPE,
    RNG_SHAPE,
    LeafEvaluation,
    TracedModel,
    Transition,
    uses_rng,
)
from jmcts.utils.random import Stream
from jmcts.utils.validation import require_attributes, require_same_shapes, validate_array


def trace_model(env: CheckedEnv, evaluator: Evaluator, state: State) -> TracedModel:
    """Traces expansion and evaluation.

    Args:
        env: The env. It has chance exactly if the results of its `step` depend on the key.
        evaluator: The evaluator.
        state: One state, for its shapes and dtypes.

    Returns:
        The traced model.

    Raises:
        TypeError, ValueError: If a result has the wrong structure, shape or dtype.
    """

    def sample(rng: Stream, state: State, action: Array) -> OutcomeSample:
        next_state, reward, discount, _ = traced_expand(rng, state, action)
        fingerprint = compute_fingerprint(next_state)
        return OutcomeSample(fingerprint, env.is_terminal(next_state), reward, discount)

    traced_expand = trace_step(env, state)
    has_chance = uses_rng(traced_expand)
    return TracedModel(
        expand=traced_expand,
        evaluate=trace_evaluation(env, evaluator, state),
        sample=trace_function(sample, RNG_SHAPE, state, INDEX_SHAPE) if has_chance else None,
    )


def trace_step(env: CheckedEnv, state: State) -> TracedFunction:
    """Traces `env.step`.

    Args:
        env: The env.
        state: One state, for its shapes and dtypes.

    Returns:
        `TracedModel.expand`.
    """

    def expand(rng: Stream, state: State, action: Array) -> Transition:
        return Transition(*env.step(rng.key(), state, action))

    return trace_function(expand, RNG_SHAPE, state, INDEX_SHAPE).prune()


def trace_evaluation(env: CheckedEnv, evaluator: Evaluator, state: State) -> TracedFunction:
    """Traces the evaluator, and the env's description of a leaf.

    Args:
        env: The env.
        evaluator: The evaluator.
        state: One state, for its shapes and dtypes.

    Returns:
        `TracedModel.evaluate`.
    """

    def evaluate(rng: Stream, state: State, prediction: None) -> LeafEvaluation:
        estimate = _validate_estimate(evaluator.evaluate(rng.key(), env, state), env)
        legal = env.legal_actions(state) & ~env.is_terminal(state)
        terminal = ~legal.any()
        return LeafEvaluation(
            player=env.player(state),
            terminal=terminal,
            legal=legal,
            value=jnp.where(terminal, 0, estimate.value),
            logits=estimate.logits,
            q=estimate.q,
            truncated=jnp.asarray(estimate.cut) & ~terminal,
        )

    return trace_function(evaluate, RNG_SHAPE, state, None).prune()


def trace_queries(env: CheckedEnv, state: State) -> TracedFunction:
    """Traces the env's methods that describe a state.

    Args:
        env: The env.
        state: One state, for its shapes and dtypes.

    Returns:
        A function from a state to its legal actions, its player and whether it is terminal.
    """

    def query(state: State) -> tuple[Array, Array, Array]:
        return env.legal_actions(state), env.player(state), env.is_terminal(state)

    return trace_function(query, state).prune()


def _validate_estimate(estimate: Estimate, env: CheckedEnv) -> Estimate:
    def validate_row(name: str, row: Array | None) -> Array | None:
        if row is None:
            return None
        return validate_array(f"Estimate.{name}", row, (env.num_actions,), jnp.float32)

    require_attributes("the result of evaluator.evaluate", estimate, Estimate._fields)
    return Estimate(
        value=validate_array("Estimate.value", estimate.value, (env.num_players,), jnp.float32),
        logits=validate_row("logits", estimate.logits),
        q=validate_row("q", estimate.q),
        cut=validate_array("Estimate.cut", estimate.cut, (), jnp.bool_),
    )


def check_states(env: Env, states: State, *, batched: bool) -> None:
    """Checks that states have the structure and the shapes that `env.init` gives.

    Args:
        env: The env.
        states: One state, or a batch of them.
        batched: Whether each leaf must have a batch axis in front.

    Raises:
        TypeError: If the structure differs.
        ValueError: If a shape differs.
    """
    example = jax.eval_shape(lambda: env.init(jax.random.key(0)))
    batch_shape: tuple[int, ...] = ()
    if batched:
        leaves = jax.tree.leaves(states)
        if not leaves or not leaves[0].ndim:
            raise ValueError("states has no batch axis; `search` takes one state")
        batch_shape = leaves[0].shape[:1]
    require_same_shapes(
        "states" if batched else "state",
        states,
        jax.tree.map(lambda x: jax.ShapeDtypeStruct(batch_shape + x.shape, x.dtype), example),
        hint="; `search` takes one state as from env.init, and `search_batch` a batch axis on each",
    )
