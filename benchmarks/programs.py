"""The searches that the benchmarks compile: through `MCTS`, `mctx_compat` and mctx."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jmcts
from benchmarks.networks import ApplyFn, Params
from jmcts import mctx_compat
from jmcts.core.env import State
from jmcts.utils.pytrees import PyTree

if TYPE_CHECKING:
    import pgx

MctxLibrary = Literal["mctx", "mctx_compat"]
Search = jmcts.MCTS | jmcts.Ensemble


class Program(NamedTuple):
    """A function to compile with `jax.jit`, and its arguments."""

    function: Callable[..., PyTree]
    arguments: tuple[PyTree, ...]


class SearchOutputs(NamedTuple):
    """What self-play reads from a search. The tree is left out, so XLA need not return it."""

    action: Array  # [B]
    policy: Array  # [B, A]
    visits: Array  # [B, A]


def import_mctx(library: MctxLibrary) -> ModuleType:
    """Returns mctx, or the module of jmcts that has its interface."""
    return mctx_compat if library == "mctx_compat" else importlib.import_module("mctx")


def init_states(init: Callable[[Array], State], batch_size: int) -> State:
    """Returns a batch of initial states, with one compilation."""
    return jax.jit(lambda key: jax.vmap(init)(jax.random.split(key, batch_size)))(jax.random.key(0))


def run_jmcts(search: Search, key: Array, states: State) -> SearchOutputs:
    """Searches a batch of states."""
    result = search.search_batch(key, states)
    return SearchOutputs(result.action, result.policy, result.visits)


def select_action(search: Search, key: Array, state: State) -> Array:
    """Searches one state, and returns only the action."""
    return search.search(key, state).action


def select_actions(search: Search, key: Array, states: State) -> Array:
    """Searches a batch of states, and returns only the actions [B]."""
    return search.search_batch(key, states).action


def read_policy_output(output: mctx_compat.PolicyOutput) -> SearchOutputs:
    """Converts the output of one of mctx's policies."""
    visits = output.search_tree.summary().visit_counts
    return SearchOutputs(output.action, output.action_weights, visits)


def build_pgx_gumbel_search(
    mctx: ModuleType, game: pgx.Env, apply: ApplyFn, num_simulations: int, gumbel_scale: float = 1.0
) -> Callable[[Params, Array, pgx.State], SearchOutputs]:
    """Returns mctx's Gumbel search of a two-player pgx game, as its users write it."""

    def recurrent_fn(
        params: Params, key: Array, actions: Array, states: pgx.State
    ) -> tuple[mctx_compat.RecurrentFnOutput, pgx.State]:
        next_states = jax.vmap(game.step)(states, actions)
        logits, values = _evaluate_pgx_states(apply, params, next_states)
        output = mctx.RecurrentFnOutput(
            reward=next_states.rewards[jnp.arange(len(actions)), states.current_player],
            discount=jnp.where(next_states.terminated, 0.0, -1.0),
            prior_logits=logits,
            value=jnp.where(next_states.terminated, 0, values),
        )
        return output, next_states

    def search(params: Params, key: Array, states: pgx.State) -> SearchOutputs:
        logits, values = _evaluate_pgx_states(apply, params, states)
        output = mctx.gumbel_muzero_policy(
            params,
            key,
            mctx.RootFnOutput(prior_logits=logits, value=values, embedding=states),
            recurrent_fn,
            num_simulations,
            invalid_actions=~states.legal_action_mask,
            gumbel_scale=gumbel_scale,
        )
        return read_policy_output(output)

    return search


def build_gumbel_search(
    env: jmcts.Env, apply: ApplyFn, num_simulations: int
) -> Callable[[Params, Array, State], SearchOutputs]:
    """Returns the `MCTS` counterpart of `build_pgx_gumbel_search`."""

    def search(params: Params, key: Array, states: State) -> SearchOutputs:
        mcts = jmcts.MCTS(
            env,
            rule=jmcts.Gumbel(noise=1),
            evaluator=jmcts.Network(apply, params),
            num_simulations=num_simulations,
        )
        return run_jmcts(mcts, key, states)

    return search


def build_pgx_model_loop(
    game: pgx.Env, apply: ApplyFn, num_simulations: int
) -> Callable[[Params, Array, pgx.State], PyTree]:
    """Returns a function with the env steps and network calls of a search, but no tree.

    It evaluates the root, then steps and evaluates once for each simulation.
    """

    def run_model(params: Params, key: Array, states: pgx.State) -> PyTree:
        def step(carry: tuple[pgx.State, Array], _: None) -> PyTree:
            states, logits = carry
            next_states = jax.vmap(game.step)(states, logits.argmax(-1))
            next_logits, values = _evaluate_pgx_states(apply, params, next_states)
            return (next_states, next_logits), (values, next_states.rewards)

        logits, values = _evaluate_pgx_states(apply, params, states)
        # Every output is returned, so that XLA removes none of the work.
        return values, lax.scan(step, (states, logits), length=num_simulations)

    return run_model


def _evaluate_pgx_states(apply: ApplyFn, params: Params, states: pgx.State) -> tuple[Array, Array]:
    logits, values = apply(params, states.observation)
    return jnp.where(states.legal_action_mask, logits, jnp.finfo(logits.dtype).min), values
