"""Replacements for components that are slow to compile."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp


class PriorSearch:
    """Plays the evaluator's prior without a tree, which halves the compile time of a step."""

    def __init__(self, env, config, evaluator, min_q_range=0):
        self.env = env
        self.evaluator = evaluator

    def search_batch(self, key, states):
        estimates = jax.vmap(lambda state: self.evaluator.evaluate(key, self.env, state))(states)
        policy = jax.nn.softmax(estimates.logits, where=jax.vmap(self.env.legal_actions)(states))
        action = policy.argmax(-1)
        return SimpleNamespace(
            action=action,
            policy=policy,
            q=jnp.zeros_like(policy),
            visits=(policy > 0).astype(jnp.int32),
            value=estimates.value,
            status=jnp.zeros_like(action),
            proof=None,
        )
