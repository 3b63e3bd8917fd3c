"""A pole on a cart (Barto, Sutton and Anderson, 1983), with the constants of CartPole-v1."""

import dataclasses
import math
from dataclasses import KW_ONLY
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jmcts import Step, Stream, part, static
from jmcts.envs.transitions import NO_TIME_LIMIT, finalize_step, is_in_range
from jmcts.utils.validation import validate_field, validate_float, validate_int

# In SI units.
_GRAVITY = 9.8
_FORCE = 10.0
_TIME_STEP = 0.02
_POLE_MASS = 0.1
_TOTAL_MASS = 1.1
_POLE_HALF_LENGTH = 0.5
_MAX_POSITION = 2.4
_MAX_ANGLE = math.radians(12)

# The distance from the pivot to the center of mass of the cart and the pole together.
_CENTER_OF_MASS_OFFSET = _POLE_MASS * _POLE_HALF_LENGTH / _TOTAL_MASS
_OBSERVATION_SCALES = np.array([1, 1, 0.1, 1], np.float32)


class CartPoleState(NamedTuple):
    """The state of a `CartPole`.

    Attributes:
        motion: The position, velocity, angle and angular velocity, shape [4].
        steps: The number of steps so far, shape [].
        over: Whether the episode has ended, shape [].
    """

    motion: Array
    steps: Array
    over: Array


@part
class CartPole:
    """Balance a pole by pushing a cart left (action 0) or right (1). Each step has a reward of 1.

    An episode ends when the pole's angle exceeds 12 degrees, when the cart is more than 2.4 from
    the center, or after `max_steps`. That limit truncates the episode: values look beyond it.

    Attributes:
        max_steps: The maximum length of an episode.
        discount: The discount of each step, in [0, 1].

    Raises:
        TypeError: If an option has the wrong type.
        ValueError: If an option is out of bounds.
    """

    _: KW_ONLY
    max_steps: int = static(default=500)
    discount: float = 0.99

    num_actions = 2
    num_players = 1
    action_names = ("left", "right")

    def __post_init__(self) -> None:
        validate_field(self, validate_int, "max_steps")
        validate_field(self, validate_float, "discount", minimum=0, maximum=1)

    def without_time_limit(self) -> Self:
        """Returns the env in which only the pole's angle and the cart's position end an episode."""
        return dataclasses.replace(self, max_steps=NO_TIME_LIMIT)

    def init(self, key: Array) -> CartPoleState:
        """Samples an initial state.

        Args:
            key: A PRNG key.

        Returns:
            A state in which each entry of `motion` is uniform in (-0.05, 0.05).
        """
        motion = 0.1 * Stream.of(key).uniform((4,)) - 0.05
        return CartPoleState(motion, steps=jnp.int32(0), over=jnp.bool_(False))

    def step(self, key: Array, state: CartPoleState, action: Array) -> Step:
        """Pushes the cart for one Euler step.

        Args:
            key: Unused.
            state: The current state.
            action: 0 for left or 1 for right, shape [].

        Returns:
            The next state, the reward [1] and the discount [].
        """
        derivatives = _compute_derivatives(state.motion, action)
        motion = state.motion + _TIME_STEP * derivatives
        steps = state.steps + 1
        is_out_of_bounds = (abs(motion[0]) > _MAX_POSITION) | (abs(motion[2]) > _MAX_ANGLE)
        next_state = CartPoleState(motion, steps, over=is_out_of_bounds | (steps >= self.max_steps))
        is_legal = is_in_range(action, self.num_actions)
        return finalize_step(state, is_legal, next_state, jnp.ones(1), self.discount)

    def legal_actions(self, state: CartPoleState) -> Array:
        """Computes which actions are legal.

        Args:
            state: The current state.

        Returns:
            A bool mask, shape [2]: all True until the episode ends.
        """
        return jnp.full(self.num_actions, ~state.over)

    def player(self, state: CartPoleState) -> Array:
        """Returns the current player.

        Args:
            state: The current state.

        Returns:
            0, shape [].
        """
        return jnp.int32(0)

    def is_terminal(self, state: CartPoleState) -> Array:
        """Tests whether the episode has ended.

        Args:
            state: The current state.

        Returns:
            A bool, shape [].
        """
        return state.over

    def observe(self, state: CartPoleState) -> Array:
        """Computes a network's input.

        Args:
            state: The current state.

        Returns:
            `motion`, shape [4], with the angle in units of 0.1 radians so that the scales match.
        """
        return state.motion / _OBSERVATION_SCALES

    def render(self, state: CartPoleState) -> str:
        """Formats a state as text.

        Args:
            state: A concrete state.

        Returns:
            One line for the cart, and one for the pole.
        """
        return "cart {:+.2f} at {:+.2f}/s\npole {:+.3f} at {:+.2f}/s".format(*state.motion.tolist())


def _compute_derivatives(motion: Array, action: Array) -> Array:
    """Returns the time derivative of `motion`, shape [4]."""
    _, velocity, angle, angular_velocity = motion
    sin = jnp.sin(angle)
    cos = jnp.cos(angle)
    force = jnp.where(action == 1, _FORCE, -_FORCE)
    base_acceleration = force / _TOTAL_MASS + _CENTER_OF_MASS_OFFSET * angular_velocity**2 * sin
    angular_acceleration = (_GRAVITY * sin - cos * base_acceleration) / (
        4 / 3 * _POLE_HALF_LENGTH - _CENTER_OF_MASS_OFFSET * cos**2
    )
    acceleration = base_acceleration - _CENTER_OF_MASS_OFFSET * angular_acceleration * cos
    return jnp.stack([velocity, acceleration, angular_velocity, angular_acceleration])
