"""Value and policy targets for the trajectory of one game.

Value targets have shape [T, P] and are indexed by player id, so a change of turn needs no sign
flip. The return after a terminal step is 0. The target of a truncated step is the search's value,
and so is that of the last step, whose successors are not known yet.
"""

import jax.numpy as jnp
from jax import Array, lax

from jmcts.training.config import Config
from jmcts.training.self_play import Trajectory
from jmcts.utils.pytrees import select_pytree


def compute_value_targets(config: Config, trajectory: Trajectory) -> Array:
    """Computes the value targets that `config.target` specifies.

    Args:
        config: The kind of target and its parameters.
        trajectory: The steps of one game, shape [T, ...].

    Returns:
        Targets of shape [T, P].
    """
    if config.target == "search":
        return trajectory.search_value
    if config.target == "n-step":
        return compute_n_step_returns(trajectory, config.lookahead)
    if config.target == "outcome":
        return compute_lambda_returns(trajectory, 1)
    if config.target == "corrected-lambda":
        returns = compute_corrected_lambda_returns(trajectory, config.target_lambda)
        return jnp.clip(returns, -1, 1) if config.bounded else returns
    return compute_lambda_returns(trajectory, config.target_lambda)


def compute_n_step_returns(trajectory: Trajectory, num_steps: int) -> Array:
    """Computes `num_steps` discounted rewards, bootstrapped from the search's value.

    Args:
        trajectory: The steps of one game, shape [T, ...].
        num_steps: The number of rewards before the bootstrap.

    Returns:
        Returns of shape [T, P].
    """
    trajectory = _truncate_last_step(trajectory)

    def add_step(_: Array, returns: Array) -> Array:
        return _apply_bellman_backup(trajectory, jnp.roll(returns, -1, axis=0))

    return lax.fori_loop(0, num_steps, add_step, trajectory.search_value)


def compute_lambda_returns(trajectory: Trajectory, lambda_: float) -> Array:
    """Computes `G = reward + discount * ((1 - lambda) * next search value + lambda * next G)`.

    Args:
        trajectory: The steps of one game, shape [T, ...].
        lambda_: From 0, for one-step returns, to 1, for the outcome of the episode.

    Returns:
        Returns of shape [T, P].
    """

    def back_up_step(next_return: Array, step: Trajectory) -> tuple[Array, Array]:
        target = _apply_bellman_backup(step, next_return)
        return (1 - lambda_) * step.search_value + lambda_ * target, target

    last_value = trajectory.search_value[-1]
    _, targets = lax.scan(back_up_step, last_value, _truncate_last_step(trajectory), reverse=True)
    return targets


def compute_corrected_lambda_returns(trajectory: Trajectory, lambda_: float) -> Array:
    """Computes `G = (1 - lambda) * search value + lambda * (reward + regret + discount * next G)`.

    Adding each move's regret removes what the search expected an exploratory move to lose. So G
    estimates the return of greedy play, as in Q*(lambda) (Harutyunyan et al., 2016).

    Args:
        trajectory: The steps of one game, shape [T, ...], with `regret`.
        lambda_: From 0, for the search's value, to 1, for the corrected outcome of the episode.

    Returns:
        Returns of shape [T, P].
    """

    def back_up_step(next_return: Array, step: Trajectory) -> tuple[Array, Array]:
        assert step.regret is not None
        backup = _apply_bellman_backup(step._replace(reward=step.reward + step.regret), next_return)
        target = (1 - lambda_) * step.search_value + lambda_ * backup
        return target, target

    last_value = trajectory.search_value[-1]
    _, targets = lax.scan(back_up_step, last_value, _truncate_last_step(trajectory), reverse=True)
    return targets


def apply_temperature(policy: Array, temperature: float) -> Array:
    """Computes a policy target in proportion to `policy ** (1 / temperature)`.

    Gumbel's policy adds a multiple of Q to the network's logits, so logits that are fitted to it
    grow without bound, and a later search cannot correct their errors. Above a temperature of 1
    they converge to a multiple of Q instead.

    Args:
        policy: The search's policy, shape [..., A]. It is 0 where there is no legal action.
        temperature: A positive number.

    Returns:
        The target, with the shape and the zeros of `policy`.
    """
    if temperature == 1:
        return policy
    largest = policy.max(-1, keepdims=True)
    weights = (policy / jnp.where(largest > 0, largest, 1)) ** (1 / temperature)
    return weights / jnp.maximum(weights.sum(-1, keepdims=True), 1)


def _apply_bellman_backup(steps: Trajectory, next_returns: Array) -> Array:
    """Returns the return of each step, given the return of the step after it."""
    returns = steps.reward + steps.discount[..., None] * next_returns
    returns = select_pytree(steps.cut, steps.search_value, returns)
    return select_pytree(steps.ended, steps.reward, returns)


def _truncate_last_step(trajectory: Trajectory) -> Trajectory:
    return trajectory._replace(cut=trajectory.cut.at[-1].set(True))
