"""A multi-armed bandit: one decision, with a noisy reward."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmcts import Step, part
from jmcts.envs.transitions import finalize_step, is_in_range
from jmcts.utils.validation import validate_field, validate_float


class BanditState(NamedTuple):
    """The state of a `Bandit`.

    Attributes:
        over: Whether an arm has been pulled, shape [].
    """

    over: Array


@part
class Bandit:
    """An env of one step, in which arm `a` has the reward `means[a]` plus Gaussian noise.

    Attributes:
        means: The mean reward of each arm, shape [A]. It is stored as a float32 array.
        noise: The non-negative standard deviation of the noise.

    Raises:
        TypeError: If `noise` is not a number.
        ValueError: If `means` is not a non-empty vector of finite numbers, or `noise` is negative.
    """

    means: Sequence[float] | np.ndarray | Array = (0.0, 0.25, 0.5, 0.75, 1.0)
    noise: float = 1.0

    num_players = 1

    def __post_init__(self) -> None:
        means = self.means if isinstance(self.means, Array) else np.asarray(self.means)
        if means.ndim != 1 or not means.size:
            raise ValueError(f"means must hold one number for each arm, got shape {means.shape}")
        object.__setattr__(self, "means", validate_float("means", means))
        validate_field(self, validate_float, "noise", minimum=0)

    @property
    def _mean_array(self) -> Array:
        return cast(Array, self.means)  # `__post_init__` converted it

    @property
    def num_actions(self) -> int:
        """The number of arms."""
        return int(self._mean_array.shape[-1])

    def init(self, key: Array) -> BanditState:
        """Creates the initial state.

        Args:
            key: Unused.

        Returns:
            The state before the decision.
        """
        return BanditState(over=jnp.bool_(False))

    def step(self, key: Array, state: BanditState, action: Array) -> Step:
        """Pulls an arm.

        Args:
            key: The PRNG key of the noise.
            state: The current state.
            action: The arm's index, shape [].

        Returns:
            The terminal state, the reward [1] and a discount of 0.
        """
        reward = self._mean_array[action] + self.noise * jax.random.normal(key, (1,), jnp.float32)
        is_legal = is_in_range(action, self.num_actions)
        return finalize_step(state, is_legal, BanditState(over=jnp.bool_(True)), reward)

    def legal_actions(self, state: BanditState) -> Array:
        """Computes which actions are legal.

        Args:
            state: The current state.

        Returns:
            A bool mask, shape [A]: all True until the episode ends.
        """
        return jnp.full(self.num_actions, ~state.over)

    def player(self, state: BanditState) -> Array:
        """Returns the current player.

        Args:
            state: The current state.

        Returns:
            0, shape [].
        """
        return jnp.int32(0)

    def is_terminal(self, state: BanditState) -> Array:
        """Tests whether the episode has ended.

        Args:
            state: The current state.

        Returns:
            A bool, shape [].
        """
        return state.over

    def observe(self, state: BanditState) -> Array:
        """Computes a network's input.

        Args:
            state: The current state.

        Returns:
            The constant 1, shape [1].
        """
        return jnp.ones(1, jnp.float32)

    def render(self, state: BanditState) -> str:
        """Formats a state as text.

        Args:
            state: A concrete state.

        Returns:
            One line with the arms' means.
        """
        return "means: " + " ".join(f"{mean:g}" for mean in self._mean_array.tolist())
