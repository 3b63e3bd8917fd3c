"""A small MuZero-style model with random weights."""

import jax
import jax.numpy as jnp
import numpy as np

NUM_ACTIONS = 4
PARAMS = np.random.default_rng(0).normal(size=(NUM_ACTIONS + 2, 6, 6)).astype(np.float32)


def represent(params, observation):
    return jnp.tanh(observation @ params[-1])


def apply_dynamics(params, embedding, action):
    """Returns the next embedding and the reward."""
    next_embedding = jnp.tanh(embedding @ jnp.asarray(params)[action])
    return next_embedding, next_embedding[0] / 2


def predict(params, embedding):
    """Returns the logits and the value."""
    heads = embedding @ params[-2]
    return heads[:NUM_ACTIONS], heads[-1] / 3


apply_dynamics_batch = jax.vmap(apply_dynamics, (None, 0, 0))
predict_batch = jax.vmap(predict, (None, 0))


def make_root(mctx, observations):
    """Returns the `RootFnOutput` of the module `mctx` for observations of shape [B, 6]."""
    embedding = represent(PARAMS, observations)
    logits, value = predict_batch(PARAMS, embedding)
    return mctx.RootFnOutput(prior_logits=logits, value=value, embedding=embedding)
