"""The env protocol: what the search needs to know about a problem."""

from typing import Any, NamedTuple, Protocol, TypeAlias

import jax.numpy as jnp
from jax import Array

from jmcts.backend.reductions import MAX_ACTIONS
from jmcts.utils.pytree_dataclass import part, plugin
from jmcts.utils.pytrees import PyTree
from jmcts.utils.validation import cast_like, require_attributes, validate_array, validate_int

# An env's state: any pytree of arrays.
State: TypeAlias = PyTree

_REQUIRED_ATTRIBUTES = (
    "num_actions",
    "num_players",
    "init",
    "step",
    "legal_actions",
    "player",
    "is_terminal",
)


class Step(NamedTuple):
    """The result of one action. Its return is `reward + discount * (the return from state)`.

    Attributes:
        state: The next state.
        reward: The reward of each player, indexed by player id, shape [P].
        discount: Shape []. It is never negative: a change of turn needs no change of sign.
    """

    state: State
    reward: Array
    discount: Array


class Env(Protocol):
    """A turn-based problem. Each method takes one state, with no batch axis.

    Any object with these members is an env. It is stochastic exactly if `step` uses its key.
    Only a network needs `observe`.

    If `is_terminal` also reports a time limit that the observation does not show, the env should
    have a method `without_time_limit() -> Env`. See `remove_time_limit`.
    """

    @property
    def num_actions(self) -> int:
        """A, the size of the action space."""

    @property
    def num_players(self) -> int:
        """P, the number of players."""

    def init(self, key: Array) -> State:
        """Samples an initial state.

        Args:
            key: A PRNG key.

        Returns:
            A state. All states of an env have the same structure, shapes and dtypes.
        """

    def step(self, key: Array, state: State, action: Array) -> Step:
        """Applies an action.

        Args:
            key: A PRNG key, for chance events.
            state: The current state.
            action: The index of a legal action, shape [].

        Returns:
            The next state, the rewards and the discount.
        """

    def legal_actions(self, state: State) -> Array:
        """Computes which actions are legal.

        Args:
            state: The current state.

        Returns:
            A bool mask, shape [A], in which True means legal.
        """

    def player(self, state: State) -> Array:
        """Returns the current player.

        Args:
            state: The current state.

        Returns:
            The id of the player to move, from 0 to P - 1, shape [].
        """

    def is_terminal(self, state: State) -> Array:
        """Tests whether the episode has ended.

        Args:
            state: The current state.

        Returns:
            A bool, shape [].
        """

    def observe(self, state: State) -> PyTree:
        """Computes a network's input.

        Args:
            state: The current state.

        Returns:
            The observation, from the current player's perspective.
        """


@part
class CheckedEnv:
    """An `Env` that validates another's outputs, and casts them to the protocol's dtypes.

    It is a pytree whether or not the wrapped env is one, so it can also pass an env into `jit`.
    Its methods raise `TypeError` for an output of the wrong type, structure or dtype, and
    `ValueError` for one of the wrong shape. All other attributes are the wrapped env's.

    Attributes:
        env: The wrapped env.

    Raises:
        TypeError: If `env` lacks a required member, or a size is not an int.
        ValueError: If `env.num_actions` or `env.num_players` is out of bounds.
    """

    env: Env = plugin("step")

    def __post_init__(self) -> None:
        require_attributes("env", self.env, _REQUIRED_ATTRIBUTES)
        validate_int("env.num_actions", self.env.num_actions, maximum=MAX_ACTIONS)
        validate_int("env.num_players", self.env.num_players)

    def __getattr__(self, name: str) -> Any:  # an env may have members of any type
        if name.startswith("__"):  # JAX probes for these, even when the leaves are placeholders
            raise AttributeError(name)
        return getattr(self.env, name)

    def step(self, key: Array, state: State, action: Array) -> Step:
        """Calls `Env.step`.

        Args:
            key: A PRNG key, for chance events.
            state: The current state.
            action: The index of a legal action, shape [].

        Returns:
            A state with the dtypes of `state`, float32 rewards [P] and a float32 discount [].
        """
        step = self.env.step(key, state, action)
        require_attributes("the result of env.step", step, Step._fields)
        return Step(
            cast_like("env.step's state", step.state, state),
            validate_array("env.step's reward", step.reward, (self.env.num_players,), jnp.float32),
            validate_array("env.step's discount", step.discount, (), jnp.float32),
        )

    def legal_actions(self, state: State) -> Array:
        """Calls `Env.legal_actions`.

        Args:
            state: The current state.

        Returns:
            A bool mask, shape [A].
        """
        legal = self.env.legal_actions(state)
        return validate_array("env.legal_actions", legal, (self.env.num_actions,), jnp.bool_)

    def player(self, state: State) -> Array:
        """Calls `Env.player`.

        Args:
            state: The current state.

        Returns:
            An int32 player id, shape [].
        """
        return validate_array("env.player", self.env.player(state), (), jnp.int32)

    def is_terminal(self, state: State) -> Array:
        """Calls `Env.is_terminal`.

        Args:
            state: The current state.

        Returns:
            A bool, shape [].
        """
        return validate_array("env.is_terminal", self.env.is_terminal(state), (), jnp.bool_)


def remove_time_limit(env: Env) -> Env:
    """Returns the env in which values are defined: a time limit truncates an episode only.

    Args:
        env: Any env.

    Returns:
        `env.without_time_limit()`, which has the same states, or `env` if its class lacks that
        method. The result is a `CheckedEnv` if `env` is one.
    """
    if isinstance(env, CheckedEnv):
        return CheckedEnv(remove_time_limit(env.env))
    # A wrapper that forwards attributes would return the inner env, and so lose its own dynamics.
    method = getattr(type(env), "without_time_limit", None)
    return env if method is None else method(env)
