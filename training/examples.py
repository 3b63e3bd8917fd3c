"""The conversion of self-play's trajectories to examples, and of examples to batches."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

import jmcts
from jmcts.core.env import CheckedEnv
from jmcts.training.batch import Batch, require_leading_axis
from jmcts.training.config import Config
from jmcts.training.replay import Example
from jmcts.training.self_play import Trajectory
from jmcts.training.targets import apply_temperature, compute_value_targets
from jmcts.utils.pytrees import PyTree
from jmcts.utils.validation import validate_int

# Maps the steps of one game to the user's own targets, both of shape [T, ...].
TargetFunction: TypeAlias = Callable[[Trajectory], PyTree]


class ExampleBuilder:
    """Attaches targets to the steps of self-play, `config.num_moves` steps of each game at once.

    Args:
        env: The env.
        config: The value target, and the number of moves in an iteration.
        has_q_head: Whether examples store the search's Q, and not its policy.
        targets: The user's own targets, as described for `Trainer`, or None.

    Attributes:
        max_delay: The number of later steps after which targets are always ready. It is a multiple
            of `config.num_moves`.
        needs_next_state: Whether trajectories must have `next_state`.

    Raises:
        TypeError: If `targets` is not a function.
    """

    def __init__(
        self, env: jmcts.Env, config: Config, has_q_head: bool, targets: TargetFunction | None
    ) -> None:
        if targets is not None and not callable(targets):
            raise TypeError(f"targets must be a function, got a {type(targets).__name__}")
        self._env = CheckedEnv(env)
        self._config = config
        self._has_q_head = has_q_head
        self._targets = targets
        lookahead = config.lookahead
        if targets is not None:
            requested = getattr(targets, "lookahead", config.max_episode_steps)
            requested = validate_int("targets.lookahead", requested, minimum=0)
            lookahead = max(lookahead, min(requested, config.max_episode_steps))
        self.max_delay = math.ceil(lookahead / config.num_moves) * config.num_moves
        self.needs_next_state = targets is not None

    def are_targets_ready(self, history: Trajectory, start_index: Array) -> Array:
        """Tests whether later moves can no longer change the targets of `create_examples`.

        Args:
            history: The latest steps, shape [B, max_delay + num_moves, ...].
            start_index: The index in `history` of the first example, shape [].

        Returns:
            Whether `max_delay` steps follow the examples, or all their episodes have ended.
        """
        last_index = start_index + self._config.num_moves - 1
        is_later = jnp.arange(history.ended.shape[1])[None] >= last_index
        has_ended = ((history.ended | history.cut) & is_later).any(axis=1)
        return (start_index == 0) | has_ended.all()

    def create_examples(self, history: Trajectory, start_index: ArrayLike) -> Example:
        """Computes the targets of `num_moves` consecutive steps in each game.

        Args:
            history: The latest steps, shape [B, T, ...].
            start_index: The index in `history` of the first example, shape [].

        Returns:
            Examples of shape [B, num_moves, ...].

        Raises:
            ValueError: If a leaf of the user's targets lacks the axis T.
        """
        value_targets = jax.vmap(functools.partial(compute_value_targets, self._config))(history)
        if self._has_q_head:
            action_targets = jnp.where(history.visited, history.q, jnp.nan)
        else:
            action_targets = apply_temperature(history.policy, self._config.policy_temperature)
        extras = jax.vmap(self._compute_extras)(history)
        examples = Example(history.state, value_targets, action_targets, history.action, extras)
        return jax.tree.map(
            lambda leaf: lax.dynamic_slice_in_dim(leaf, start_index, self._config.num_moves, 1),
            examples,
        )

    def create_batch(self, key: Array, examples: Example) -> Batch:
        """Converts examples to the input of a loss, each under a random symmetry of the env.

        Args:
            key: A PRNG key.
            examples: Shape [B, ...].

        Returns:
            The batch. It has `q` and `visited` for a Q head, and otherwise `policy`.
        """
        env = self._env
        batch = Batch(
            observation=jax.vmap(env.observe)(examples.state),
            legal=jax.vmap(env.legal_actions)(examples.state),
            value=jax.vmap(jnp.roll)(examples.value, -jax.vmap(env.player)(examples.state)),
            action=examples.action,
            extras=examples.extras,
        )
        if self._has_q_head:
            visited = ~jnp.isnan(examples.target)
            batch = batch._replace(q=jnp.where(visited, examples.target, 0), visited=visited)
        else:
            batch = batch._replace(policy=examples.target)

        keys = jax.random.split(key, len(examples.action))
        if self._targets is None:
            return batch.apply_symmetry(keys, env)
        transform_targets = getattr(self._targets, "symmetric", None)
        if transform_targets is None or not hasattr(env, "symmetric"):
            # A target such as a board's ownership would no longer match its observation.
            return batch
        extras = jax.vmap(transform_targets)(keys, batch.extras)
        return batch.apply_symmetry(keys, env)._replace(extras=extras)

    def _compute_extras(self, trajectory: Trajectory) -> PyTree:
        if self._targets is None:
            return None
        extras = self._targets(trajectory)
        require_leading_axis("targets(trajectory)", extras, len(trajectory.action))
        return extras
