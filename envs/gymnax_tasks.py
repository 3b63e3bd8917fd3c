"""An adapter for gymnax's tasks."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmcts import Step, part, static
from jmcts.backend.tracing import trace_function
from jmcts.core.env import State
from jmcts.envs.transitions import NO_TIME_LIMIT, finalize_step, is_in_range
from jmcts.utils.optional_imports import import_optional
from jmcts.utils.promotion import use_standard_promotion
from jmcts.utils.pytrees import PyTree, select_pytree
from jmcts.utils.validation import require_attributes, validate_float

_HIDDEN_INFORMATION_TASKS = {
    "BernoulliBandit-misc",
    "DiscountingChain-bsuite",
    "GaussianBandit-misc",
    "MemoryChain-bsuite",
    "MetaMaze-misc",
    "MNISTBandit-bsuite",
    "SimpleBandit-bsuite",
    "UmbrellaChain-bsuite",
}


class GymnaxTask(Protocol):
    """The members of gymnax's `Environment` that the adapter uses.

    `step` and `step_env` return the observation, the state, the reward, one or two flags for the
    end of the episode, and an info dictionary. A wrapper with its own `step` needs none of
    `reset_env`, `step_env` and `get_obs`.
    """

    @property
    def default_params(self) -> PyTree:
        """See `gymnax.environments.environment.Environment`."""

    def action_space(self, params: PyTree, /) -> object:
        """See `gymnax.environments.environment.Environment`."""

    def reset(self, key: Array, params: PyTree, /) -> tuple[PyTree, State]:
        """See `gymnax.environments.environment.Environment`."""

    def reset_env(self, key: Array, params: PyTree, /) -> tuple[PyTree, State]:
        """See `gymnax.environments.environment.Environment`."""

    def step(self, key: Array, state: State, action: Array, params: PyTree, /) -> PyTree:
        """See `gymnax.environments.environment.Environment`."""

    def step_env(self, key: Array, state: State, action: Array, params: PyTree, /) -> PyTree:
        """See `gymnax.environments.environment.Environment`."""

    def get_obs(self, state: State, /, *, params: PyTree) -> PyTree:
        """See `gymnax.environments.environment.Environment`."""


class GymnaxState(NamedTuple):
    """The state of a `GymnaxEnv`.

    Attributes:
        inner: gymnax's state.
        observation: The latest observation, or None if it can be computed from `inner`.
        over: Whether the episode has ended, shape [].
    """

    inner: State
    observation: PyTree
    over: Array


def from_gymnax(
    task: str | GymnaxTask | tuple[GymnaxTask, PyTree],
    params: PyTree = None,
    *,
    discount: float = 0.99,
    finite_horizon: bool | None = None,
) -> GymnaxEnv:
    """Adapts a gymnax task with discrete actions to the `Env` protocol.

    An episode ends where gymnax would reset. The time limit, `params.max_steps_in_episode`, only
    truncates it: searches and value targets look beyond the limit.

    Args:
        task: A gymnax environment, its name, such as `"Acrobot-v1"`, or the `(task, params)` pair
            that `gymnax.make` returns.
        params: The task's parameters. Defaults to `task.default_params`.
        discount: The discount of each step, in (0, 1].
        finite_horizon: Whether the time limit is a part of the task, so that nothing is gained
            after it. By default it is exactly if the observation depends on the time.

    Returns:
        An env for one player. Its `adopt` method converts a state from gymnax.

    Raises:
        ModuleNotFoundError: If `task` is a name and gymnax is not installed.
        TypeError: If `task` is neither a name nor a gymnax environment.
        ValueError: If the name is unknown, the task has hidden information or continuous actions,
            or `discount` is out of bounds.
    """
    if isinstance(task, tuple):
        return from_gymnax(*task, discount=discount, finite_horizon=finite_horizon)
    name = task if isinstance(task, str) else getattr(task, "name", type(task).__name__)
    if name in _HIDDEN_INFORMATION_TASKS:
        raise ValueError(
            f"{name} has hidden information: a search of its state would see what the agent cannot"
        )
    if isinstance(task, str):
        task = _make_task(task)
    require_attributes("task", task, ["reset", "step", "action_space", "default_params"])
    if params is None:
        params = task.default_params
    num_actions = getattr(task.action_space(params), "n", None)
    if num_actions is None:
        raise ValueError(f"{name} has continuous actions, but a search requires discrete ones")
    discount = validate_float("discount", discount, above=0, maximum=1)
    adapter = _TaskAdapter(task, params, int(num_actions), finite_horizon)
    return GymnaxEnv(adapter, f"gymnax:{name}", discount)


@functools.cache  # Equal envs share their compilations, and gymnax tasks compare by identity.
def _make_task(name: str) -> GymnaxTask:
    gymnax = import_optional("gymnax", "gymnax")
    if name not in gymnax.registered_envs:
        choices = ", ".join(sorted(set(gymnax.registered_envs) - _HIDDEN_INFORMATION_TASKS))
        raise ValueError(f"gymnax has no task called {name!r}; choose from {choices}")
    task, _ = gymnax.make(name)
    return task


class _TaskStep(NamedTuple):
    observation: PyTree
    inner: State
    reward: Array  # []
    is_terminal: Array  # [] terminated or truncated


class _TaskAdapter:
    """A hashable task with its parameters, and one interface for all versions of gymnax."""

    def __init__(
        self, task: GymnaxTask, params: PyTree, num_actions: int, finite_horizon: bool | None
    ) -> None:
        self._task = task
        self._params = params
        self._finite_horizon = finite_horizon
        self.num_actions = num_actions
        # gymnax's `step` samples a reset from its key, which would make every task stochastic. So
        # `step_env` replaces it, unless a subclass or a wrapper overrides `step`.
        step_owner = next(cls for cls in type(task).__mro__ if "step" in vars(cls))
        self.auto_resets = step_owner.__module__ != "gymnax.environments.environment"
        leaves, treedef = jax.tree.flatten(params)
        values = str([np.asarray(leaf).tolist() for leaf in leaves])
        self._cache_key = (task, treedef, values, finite_horizon)

        def reset_and_step() -> tuple[tuple[PyTree, State], tuple[PyTree, State]]:
            key = jax.random.key(0)
            observation, inner = self.reset(key)
            step = self.step(key, inner, jnp.int32(0))
            return (observation, inner), (step.observation, step.inner)

        reset_shapes, step_shapes = jax.eval_shape(reset_and_step)
        # A field can be an integer after `reset` and a float after `step`.
        with use_standard_promotion():
            self._dtypes = jax.tree.map(jnp.result_type, reset_shapes, step_shapes)
        _, inner_shapes = reset_shapes
        self._stores_observation = self.auto_resets or not self._can_observe(inner_shapes)

    def __hash__(self) -> int:
        return hash(self._cache_key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TaskAdapter) and self._cache_key == other._cache_key

    @functools.cached_property
    def unlimited(self) -> _TaskAdapter:
        """The adapter of the same task without its time limit, if that limit is a truncation."""
        finite_horizon = self._finite_horizon
        if not hasattr(self._params, "max_steps_in_episode"):
            return self
        if _observes_time(self._task, self._params) if finite_horizon is None else finite_horizon:
            return self
        params = dataclasses.replace(self._params, max_steps_in_episode=NO_TIME_LIMIT)
        return _TaskAdapter(self._task, params, self.num_actions, finite_horizon=True)

    @use_standard_promotion()
    def reset(self, key: Array) -> tuple[PyTree, State]:
        return self._task.reset(key, self._params)

    @use_standard_promotion()
    def step(self, key: Array, inner: State, action: Array) -> _TaskStep:
        step_task = self._task.step if self.auto_resets else self._task.step_env
        observation, next_inner, reward, *end_flags, _ = step_task(key, inner, action, self._params)
        if not self.auto_resets and hasattr(self._task, "is_truncated"):
            end_flags.append(self._task.is_truncated(next_inner, self._params))
        return _TaskStep(observation, next_inner, reward, jnp.any(jnp.array(end_flags, bool)))

    def make_state(self, observation: PyTree, inner: State, is_terminal: Array) -> GymnaxState:
        observation, inner = jax.tree.map(jnp.asarray, (observation, inner), self._dtypes)
        return GymnaxState(inner, observation if self._stores_observation else None, is_terminal)

    def get_observation(self, state: GymnaxState) -> PyTree:
        if self._stores_observation:
            return state.observation
        return self._compute_observation(state.inner)

    @use_standard_promotion()
    def _compute_observation(self, inner: State) -> PyTree:
        return self._task.get_obs(inner, params=self._params)

    def _can_observe(self, inner_shapes: State) -> bool:
        try:
            jax.eval_shape(self._compute_observation, inner_shapes)
        except (TypeError, NotImplementedError):
            return False
        return True


@use_standard_promotion()
def _observes_time(task: GymnaxTask, params: PyTree) -> bool:
    """Returns whether the observation depends on the state's `time` or on the time limit."""
    if not hasattr(task, "step_env"):
        return False

    def observe_step(time: Array, time_limit: Array) -> PyTree:
        key = jax.random.key(0)
        traced_params = dataclasses.replace(params, max_steps_in_episode=time_limit)
        _, inner = task.reset_env(key, traced_params)
        if hasattr(inner, "time"):
            inner = dataclasses.replace(inner, time=time)
        return task.step_env(key, inner, jnp.int32(0), traced_params)[0]

    try:
        return any(trace_function(observe_step, np.int32(0), np.int32(0)).get_used_inputs())
    except TypeError:  # The limit cannot be traced, for example because it is an array's size.
        return True


@part
class GymnaxEnv:
    """The env that `from_gymnax` returns.

    Attributes:
        task: The gymnax task and its parameters.
        name: `"gymnax:"` followed by the task's name.
        discount: The discount of each step.
    """

    task: _TaskAdapter = static()
    name: str = static()
    discount: float = 0.99

    num_players = 1

    @property
    def num_actions(self) -> int:
        """A, the size of the action space."""
        return self.task.num_actions

    def without_time_limit(self) -> Self:
        """Returns the env in which the time limit ends no episode, unless the horizon is finite."""
        return dataclasses.replace(self, task=self.task.unlimited)

    def adopt(self, observation: PyTree, state: State) -> GymnaxState:
        """Converts the output of gymnax's `reset` or `step` to a state of this env.

        Args:
            observation: gymnax's observation of one episode.
            state: gymnax's state of that episode.

        Returns:
            A non-terminal state.
        """
        return self.task.make_state(observation, state, jnp.bool_(False))

    def init(self, key: Array) -> GymnaxState:
        """Samples an initial state.

        Args:
            key: A PRNG key.

        Returns:
            The result of gymnax's `reset`.
        """
        return self.adopt(*self.task.reset(key))

    def step(self, key: Array, state: GymnaxState, action: Array) -> Step:
        """Applies an action, without gymnax's automatic reset.

        Args:
            key: A PRNG key, for stochastic tasks.
            state: The current state.
            action: gymnax's index of the action, shape [].

        Returns:
            The next state, the reward [1] and the discount [].
        """
        observation, inner, reward, is_terminal = self.task.step(
            key, state.inner, jnp.asarray(action)
        )
        next_state = self.task.make_state(observation, inner, is_terminal)
        if self.task.auto_resets:
            # After the last step, `next_state` belongs to the next episode.
            next_state = select_pytree(is_terminal, state, next_state)._replace(over=is_terminal)
        is_legal = is_in_range(action, self.num_actions)
        return finalize_step(state, is_legal, next_state, jnp.reshape(reward, 1), self.discount)

    def legal_actions(self, state: GymnaxState) -> Array:
        """Computes which actions are legal.

        Args:
            state: The current state.

        Returns:
            A bool mask, shape [A]: all True until the episode ends.
        """
        return jnp.full(self.num_actions, ~state.over)

    def player(self, state: GymnaxState) -> Array:
        """Returns the current player.

        Args:
            state: The current state.

        Returns:
            0, shape [].
        """
        return jnp.int32(0)

    def is_terminal(self, state: GymnaxState) -> Array:
        """Tests whether the episode has ended.

        Args:
            state: The current state.

        Returns:
            A bool, shape [].
        """
        return state.over

    def observe(self, state: GymnaxState) -> PyTree:
        """Computes a network's input.

        Args:
            state: The current state.

        Returns:
            gymnax's observation.
        """
        return self.task.get_observation(state)

    def render(self, state: GymnaxState) -> str:
        """Formats a state as text.

        Args:
            state: A concrete state.

        Returns:
            One line with the scalar fields of gymnax's state.
        """
        scalar_fields = [
            f"{jax.tree_util.keystr(path, simple=True, separator='.')} {float(leaf):g}"
            for path, leaf in jax.tree.leaves_with_path(state.inner)
            if not jnp.ndim(leaf)
        ]
        return f"{self.name}: {', '.join(scalar_fields)}"
