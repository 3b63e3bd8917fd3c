"""Leaf evaluation with rollouts."""

from dataclasses import KW_ONLY
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jmcts.backend.loops import run_while
from jmcts.backend.reductions import masked_argmax, sample_index
from jmcts.core.env import Env, State
from jmcts.core.protocols import Estimate, Evaluator
from jmcts.utils.pytree_dataclass import part, plugin, static
from jmcts.utils.random import Stream
from jmcts.utils.validation import require_attributes, validate_field, validate_float, validate_int

# Long enough for the whole rollout in most small board games.
_EXPECTED_STEPS = 48


class _RolloutState(NamedTuple):
    state: State
    action: Array  # [] the next one, or negative once the episode is over
    discounted_return: Array  # [P] so far
    weight: Array  # [] the product of the discounts so far
    step_count: Array  # []


@part
class Rollout:
    """Plays from the leaf to the end of the episode, and sums the discounted rewards.

    The leaf's prior and Q come from `bootstrap` if it gives them, or else from `policy`.

    Attributes:
        max_steps: The rollout is truncated after this many moves.
        policy: An evaluator that chooses the moves: a sample from its logits, or its best Q.
            By default, moves are uniformly random.
        bootstrap: An evaluator for the state at which a rollout is truncated. Without one, the
            rest of the episode counts as 0 and the search raises `Status.ROLLOUT_CUT`.
        epsilon: The probability of a random move, if `policy` gives Q.

    Raises:
        TypeError: If `policy` or `bootstrap` has no `evaluate`, or an option has the wrong type.
        ValueError: If an option is out of bounds.
    """

    _: KW_ONLY
    max_steps: int = static(default=1000)
    policy: Evaluator | None = plugin("evaluate", default=None)
    bootstrap: Evaluator | None = plugin("evaluate", default=None)
    epsilon: float = 0.1

    def __post_init__(self) -> None:
        validate_field(self, validate_int, "max_steps", minimum=0)
        validate_field(self, validate_float, "epsilon", minimum=0, maximum=1)
        for name in ("policy", "bootstrap"):
            if getattr(self, name) is not None:
                require_attributes(name, getattr(self, name), ["evaluate"])

    def evaluate(self, key: Array, env: Env, state: State) -> Estimate:
        """Runs one rollout.

        Args:
            key: The PRNG key of the moves and of chance.
            env: The env.
            state: The leaf's state.

        Returns:
            The estimate, whose value [P] is the rollout's return.

        Raises:
            ValueError: If `policy` gives neither logits nor Q.
        """
        rng = Stream.of(key)
        end = self._run_rollout(rng, env, state)
        value = end.discounted_return
        is_truncated = _should_continue(end)
        if self.bootstrap is not None:
            tail_value = self.bootstrap.evaluate(rng.fold(0).key(), env, end.state).value
            value += jnp.where(end.action >= 0, end.weight * tail_value, 0)
        estimate = Estimate(value, cut=is_truncated & (self.bootstrap is None))
        for evaluator in (self.bootstrap, self.policy):
            if evaluator is not None and estimate.logits is None and estimate.q is None:
                prior = evaluator.evaluate(rng.fold(1).key(), env, state)
                estimate = estimate._replace(logits=prior.logits, q=prior.q)
        return estimate

    def _run_rollout(self, rng: Stream, env: Env, state: State) -> _RolloutState:
        def enter_state(
            state: State, discounted_return: Array, weight: Array, step_count: Array
        ) -> _RolloutState:
            action, is_finite = self._select_action(rng, step_count, env, state)
            is_terminal = env.is_terminal(state)
            discounted_return = jnp.where(is_finite | is_terminal, discounted_return, jnp.nan)
            action = jnp.where(is_terminal, -1, action)
            return _RolloutState(state, action, discounted_return, weight, step_count)

        def take_step(rollout: _RolloutState) -> _RolloutState:
            key = rng.fold(2 * rollout.step_count + 2).key()
            step = env.step(key, rollout.state, rollout.action)
            return enter_state(
                step.state,
                rollout.discounted_return + rollout.weight * step.reward,
                rollout.weight * step.discount,
                rollout.step_count + 1,
            )

        def is_running(rollout: _RolloutState) -> Array:
            return _should_continue(rollout) & (rollout.step_count < self.max_steps)

        zero_return = jnp.zeros(env.num_players, jnp.float32)
        start = enter_state(state, zero_return, jnp.float32(1), jnp.int32(0))
        expected_steps = min(_EXPECTED_STEPS, self.max_steps)
        return run_while(is_running, take_step, start, expected_steps=expected_steps)

    def _select_action(
        self, rng: Stream, step_count: Array, env: Env, state: State
    ) -> tuple[Array, Array | bool]:
        """Returns the next move, and whether the policy's scores had no NaN or +inf."""
        legal = env.legal_actions(state)
        if self.policy is None:
            return sample_index(legal, rng, step_count), True
        rng = rng.fold(2 * step_count + 3)
        estimate = self.policy.evaluate(rng.key(), env, state)
        if estimate.logits is not None:
            scores = estimate.logits + rng.fold(0).gumbel(legal.shape)
        elif estimate.q is not None:
            is_greedy = rng.fold(0).uniform() >= jnp.float32(self.epsilon)
            scores = estimate.q * is_greedy.astype(estimate.q.dtype)
        else:
            raise ValueError("a rollout's policy must give logits or q")
        return masked_argmax(scores, legal, rng.fold(1)), jnp.all((scores < jnp.inf) | ~legal)


def _should_continue(rollout: _RolloutState) -> Array:
    """Returns whether the episode continues, and its weight is above float32's precision."""
    return (rollout.action >= 0) & ~(jnp.abs(rollout.weight) < 2.0**-24)
