"""Which of a user's functions a search or an episode loop depends on. See `code_versions`."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jmcts.core.env import CheckedEnv, Env, State, remove_time_limit
from jmcts.core.protocols import Evaluator, Rule, Scheme
from jmcts.planning.code_versions import CodeVersion, get_code_version, has_user_code
from jmcts.search.model_tracing import trace_evaluation, trace_model, trace_queries, trace_step
from jmcts.search.rule_tracing import trace_rule_for_model
from jmcts.search.workers import WorkerConfig
from jmcts.strategies.evaluators import Rollout
from jmcts.utils.pytree_dataclass import part, plugin
from jmcts.utils.pytrees import PyTree, remove_weak_types


@part
class _Components:
    env: Env = plugin("step")
    evaluator: Evaluator = plugin("evaluate")
    rule: Rule = plugin("score")
    scheme: Scheme | None = plugin("view")


def get_search_code_version(
    env: Env, evaluator: Evaluator, rule: Rule, scheme: Scheme | None, num_simulations: int
) -> CodeVersion | None:
    """Identifies what the components of a search compute now, tracing only the user's.

    Args:
        env: The env.
        evaluator: The evaluator.
        rule: The rule.
        scheme: The parallel scheme, or None.
        num_simulations: The simulation budget.

    Returns:
        The token, or None if no component has code of the user's.
    """
    has_user_env = has_user_code(env)
    # Any other evaluator can call more of the env, such as `observe`.
    is_random_rollout = (
        isinstance(evaluator, Rollout) and evaluator.policy is None and evaluator.bootstrap is None
    )
    traces_evaluator = has_user_code(evaluator) or (has_user_env and not is_random_rollout)
    has_user_rule = has_user_code((rule, scheme))
    if not (has_user_env or traces_evaluator or has_user_rule):
        return None

    def trace_components(components: _Components) -> list[PyTree]:
        env = CheckedEnv(remove_time_limit(components.env))
        state = _create_state(env)
        traces = _trace_env(env, state) if has_user_env else []
        if traces_evaluator:
            traces.append(trace_evaluation(env, components.evaluator, state))
        if has_user_rule:
            model = trace_model(env, components.evaluator, state)
            traced_rule = trace_rule_for_model(
                components.rule, components.scheme, model, num_simulations
            )
            workers = dataclasses.astuple(WorkerConfig.from_scheme(components.scheme))
            traces += [traced_rule, workers, getattr(components.rule, "samples_action", None)]
        return traces

    return get_code_version(trace_components, _Components(env, evaluator, rule, scheme))


def get_episode_code_version(env: CheckedEnv, agents: Sequence[PyTree]) -> CodeVersion | None:
    """Identifies what an env and its agents compute now.

    Args:
        env: The env.
        agents: Results of `wrap_agent`. A search among them has its own version.

    Returns:
        The token, or None if none of them has code of the user's.
    """
    policies = [agent for agent in agents if not getattr(agent, "is_search", True)]
    if not has_user_code((env, policies)):
        return None

    def trace_move(arguments: tuple[CheckedEnv, list[PyTree]]) -> list[PyTree]:
        env, policies = arguments
        state = _create_state(env)
        keys = jax.random.split(jax.random.key(0), 1)
        states = jax.tree.map(lambda leaf: leaf[None], state)
        active_mask = jnp.ones(1, bool)
        outputs = [agent.select_actions(keys, env, states, None, active_mask) for agent in policies]
        return [*_trace_env(env, state), *outputs]

    return get_code_version(trace_move, (env, policies))


def _create_state(env: Env) -> State:
    return remove_weak_types(jax.tree.map(jnp.asarray, env.init(jax.random.key(0))))


def _trace_env(env: CheckedEnv, state: State) -> list[PyTree]:
    max_return = getattr(env, "max_return", None)
    is_deterministic = getattr(env, "is_deterministic", False) is True
    return [trace_step(env, state), trace_queries(env, state), max_return, is_deterministic]
