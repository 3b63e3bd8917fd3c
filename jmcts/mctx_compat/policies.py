"""mctx's policies, with its signatures and defaults."""

import functools

import jax
from jax import Array
from jax.typing import ArrayLike

from jmcts.mctx_compat import afterstates, qtransforms
from jmcts.mctx_compat.execution import run_policy
from jmcts.mctx_compat.model import trace_model, validate_root
from jmcts.mctx_compat.options import validate_one_key, validate_option
from jmcts.mctx_compat.types import (
    ChanceRecurrentFn,
    DecisionRecurrentFn,
    GumbelMuZeroExtraData,
    LoopFn,
    PolicyOutput,
    RecurrentFn,
    RootFnOutput,
)
from jmcts.strategies.rules import PUCT, Gumbel
from jmcts.utils.pytrees import PyTree
from jmcts.utils.validation import validate_int


def muzero_policy(
    params: PyTree,
    rng_key: Array,
    root: RootFnOutput,
    recurrent_fn: RecurrentFn,
    num_simulations: int,
    invalid_actions: Array | None = None,
    max_depth: int | None = None,
    loop_fn: LoopFn = jax.lax.fori_loop,
    *,
    qtransform: qtransforms.QTransform = qtransforms.qtransform_by_parent_and_siblings,
    dirichlet_fraction: ArrayLike = 0.25,
    dirichlet_alpha: ArrayLike = 0.3,
    pb_c_init: ArrayLike = 1.25,
    pb_c_base: ArrayLike = 19652,
    temperature: ArrayLike = 1.0,
) -> PolicyOutput[None]:
    """Runs MuZero's search: `jmcts.PUCT`, by default with root noise and a sampled action.

    Args:
        params: The first argument of `recurrent_fn`.
        rng_key: One PRNG key, typed or raw. The model gets keys of the same type.
        root: The roots' logits [B, A], values [B] and embeddings [B, ...].
        recurrent_fn: `(params, key, action [B], embedding) -> (RecurrentFnOutput, embedding)`.
        num_simulations: The simulation budget of each search.
        invalid_actions: Nonzero where a root's action is not allowed, shape [B, A].
        max_depth: The depth at which descents end. It may be traced.
        loop_fn: Like `jax.lax.fori_loop`. Each call of the loop's body is one simulation.
        qtransform: `(tree, node_index) -> [A]`, the normalised Q of one node.
        dirichlet_fraction: `PUCT.noise`; broadcasts to [B, A].
        dirichlet_alpha: `PUCT.noise_alpha`; broadcasts to [A].
        pb_c_init: `PUCT.c`; broadcasts to [A].
        pb_c_base: `PUCT.c_base`; broadcasts to [A].
        temperature: `PUCT.temperature`; broadcasts to [B, A].

    Returns:
        The actions [B], the normalised visit counts [B, A] and the trees.

    Raises:
        TypeError, ValueError: If an argument or a result of `recurrent_fn` is invalid.
    """
    key = validate_one_key(rng_key)
    embedding, prediction = validate_root(root, invalid_actions)
    rule = _create_puct(
        prediction.logits.shape,
        dirichlet_fraction,
        dirichlet_alpha,
        pb_c_init,
        pb_c_base,
        temperature,
    )
    model = trace_model(params, rng_key, recurrent_fn, embedding, prediction)
    return run_policy(
        key,
        embedding,
        prediction,
        model,
        rule,
        qtransform=qtransform,
        num_simulations=num_simulations,
        max_depth=max_depth,
        loop_fn=loop_fn,
        has_mask=invalid_actions is not None,
    )


def stochastic_muzero_policy(
    params: PyTree,
    rng_key: Array,
    root: RootFnOutput,
    decision_recurrent_fn: DecisionRecurrentFn,
    chance_recurrent_fn: ChanceRecurrentFn,
    num_simulations: int,
    invalid_actions: Array | None = None,
    max_depth: int | None = None,
    loop_fn: LoopFn = jax.lax.fori_loop,
    *,
    qtransform: qtransforms.QTransform = qtransforms.qtransform_by_parent_and_siblings,
    dirichlet_fraction: ArrayLike = 0.25,
    dirichlet_alpha: ArrayLike = 0.3,
    pb_c_init: ArrayLike = 1.25,
    pb_c_base: ArrayLike = 19652,
    temperature: ArrayLike = 1.0,
) -> PolicyOutput[None]:
    """Runs Stochastic MuZero's search. An action and its chance outcome each take one simulation.

    Args:
        params: The first argument of both recurrent functions.
        rng_key: One PRNG key, typed or raw. The model gets keys of the same type.
        root: The roots' logits [B, A], values [B] and embeddings [B, ...].
        decision_recurrent_fn: `(params, key, action [B], embedding)` to
            `(DecisionRecurrentFnOutput, afterstate)`.
        chance_recurrent_fn: `(params, key, outcome [B], afterstate)` to
            `(ChanceRecurrentFnOutput, embedding)`.
        num_simulations: The simulation budget of each search.
        invalid_actions: Nonzero where a root's action is not allowed, shape [B, A].
        max_depth: The depth at which descents end. It may be traced.
        loop_fn: Like `jax.lax.fori_loop`. Each call of the loop's body is one simulation.
        qtransform: `(tree, node_index) -> [A]`, the normalised Q of one node.
        dirichlet_fraction: `PUCT.noise`; broadcasts to [B, A].
        dirichlet_alpha: `PUCT.noise_alpha`; broadcasts to [A].
        pb_c_init: `PUCT.c`; broadcasts to [A].
        pb_c_base: `PUCT.c_base`; broadcasts to [A].
        temperature: `PUCT.temperature`; broadcasts to [B, A].

    Returns:
        The actions [B], the normalised visit counts [B, A] and the trees.

    Raises:
        TypeError, ValueError: If an argument or a result of a recurrent function is invalid.
    """
    key = validate_one_key(rng_key)
    embedding, prediction = validate_root(root, invalid_actions)
    rule = _create_puct(
        prediction.logits.shape,
        dirichlet_fraction,
        dirichlet_alpha,
        pb_c_init,
        pb_c_base,
        temperature,
    )
    num_actions = prediction.logits.shape[1]
    state, num_outcomes = afterstates.create_root_state(
        params, rng_key, decision_recurrent_fn, embedding, prediction
    )
    recurrent_fn = afterstates.make_recurrent_fn(
        decision_recurrent_fn, chance_recurrent_fn, num_actions, num_outcomes
    )
    model = trace_model(
        params,
        rng_key,
        recurrent_fn,
        state,
        prediction.pad_actions(num_actions + num_outcomes),
        functools.partial(afterstates.get_invalid_mask, num_actions, num_outcomes),
    )
    return run_policy(
        key,
        state,
        prediction,
        model,
        rule,
        qtransform=qtransform,
        num_simulations=num_simulations,
        max_depth=max_depth,
        loop_fn=loop_fn,
        has_mask=invalid_actions is not None,
    )


def gumbel_muzero_policy(
    params: PyTree,
    rng_key: Array,
    root: RootFnOutput,
    recurrent_fn: RecurrentFn,
    num_simulations: int,
    invalid_actions: Array | None = None,
    max_depth: int | None = None,
    loop_fn: LoopFn = jax.lax.fori_loop,
    *,
    qtransform: qtransforms.QTransform = qtransforms.qtransform_completed_by_mix_value,
    max_num_considered_actions: int = 16,
    gumbel_scale: ArrayLike = 1.0,
) -> PolicyOutput[GumbelMuZeroExtraData]:
    """Runs Gumbel MuZero's search: `jmcts.Gumbel`, by default with noise.

    Args:
        params: The first argument of `recurrent_fn`.
        rng_key: One PRNG key, typed or raw. The model gets keys of the same type.
        root: The roots' logits [B, A], values [B] and embeddings [B, ...].
        recurrent_fn: `(params, key, action [B], embedding) -> (RecurrentFnOutput, embedding)`.
        num_simulations: The simulation budget of each search.
        invalid_actions: Nonzero where a root's action is not allowed, shape [B, A].
        max_depth: The depth at which descents end. It may be traced.
        loop_fn: Like `jax.lax.fori_loop`. Each call of the loop's body is one simulation.
        qtransform: `(tree, node_index) -> [A]`, the term that is added to one node's logits.
        max_num_considered_actions: `Gumbel.max_considered`.
        gumbel_scale: `Gumbel.noise`; broadcasts to [B, A].

    Returns:
        The actions [B], the improved policies [B, A] and the trees.

    Raises:
        TypeError, ValueError: If an argument or a result of `recurrent_fn` is invalid.
    """
    key = validate_one_key(rng_key)
    embedding, prediction = validate_root(root, invalid_actions)
    rule = Gumbel(
        noise=validate_option("gumbel_scale", gumbel_scale, prediction.logits.shape, minimum=0),
        max_considered=validate_int("max_num_considered_actions", max_num_considered_actions),
    )
    model = trace_model(params, rng_key, recurrent_fn, embedding, prediction)
    return run_policy(
        key,
        embedding,
        prediction,
        model,
        rule,
        qtransform=qtransform,
        num_simulations=num_simulations,
        max_depth=max_depth,
        loop_fn=loop_fn,
        has_mask=invalid_actions is not None,
    )


def _create_puct(
    shape: tuple[int, ...],
    dirichlet_fraction: ArrayLike,
    dirichlet_alpha: ArrayLike,
    pb_c_init: ArrayLike,
    pb_c_base: ArrayLike,
    temperature: ArrayLike,
) -> PUCT:
    row_shape = shape[1:]
    return PUCT(
        validate_option("pb_c_init", pb_c_init, row_shape, minimum=0),
        c_base=validate_option("pb_c_base", pb_c_base, row_shape, above=0),
        noise=validate_option(
            "dirichlet_fraction", dirichlet_fraction, shape, minimum=0, maximum=1
        ),
        noise_alpha=validate_option("dirichlet_alpha", dirichlet_alpha, row_shape, above=0),
        temperature=validate_option("temperature", temperature, shape, minimum=0),
    )
