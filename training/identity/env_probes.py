"""An env's behaviour: what `init` returns, and what `step` returns from some stored states.

Each probe is a single step, so rounding errors do not accumulate. Random outputs are compared as
distributions, because the same key need not give the same sample in another version of the env or
of JAX.
"""

import functools
import re
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jmcts
from jmcts.core.env import CheckedEnv, State
from jmcts.planning.agents import is_finished
from jmcts.training.identity.summaries import fold_columns, generate_noise
from jmcts.utils.pytrees import count_bytes

# Arrays by name, as in `probes.npz`.
Probes: TypeAlias = dict[str, np.ndarray]
# The arrays of B states by field path, without any PRNG keys.
_HostStates: TypeAlias = dict[str, np.ndarray]
# Each kind of output of B transitions, as float64 of shape [B, columns].
_Features: TypeAlias = dict[str, np.ndarray]

_BATCH_SIZE = 64
_MAX_PROBE_BATCHES = 4
_MAX_PROBE_BYTES = 2**20
_MIN_EXPLORATION_STEPS = 8
_MAX_EXPLORATION_STEPS = 256
_MAX_EXPLORATION_BYTES = 2**25
_STEPS_PER_POLICY = 64
_MAX_COLUMNS = 48
_MIN_SAMPLES = 16  # if they are all equal, the outputs count as deterministic
_MAX_SAMPLES = 128
# A slow env, such as one with a host callback, gets fewer steps and samples than the maximum.
_TIMEOUT_SECONDS = 5.0
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 2e-2
_RAW_KEY_PATTERN = re.compile("key|rng", re.IGNORECASE)
# The programs run briefly, so compilation is most of their cost.
_COMPILER_OPTIONS = {"xla_backend_optimization_level": 0}


def record_env_probes(env: jmcts.Env) -> Probes:
    """Chooses states and actions by random play, and records the env's outputs for them.

    Args:
        env: The env, which must have `observe`.

    Returns:
        The states, the actions, and the means and variances of the outputs.
    """
    programs = _EnvPrograms(env)
    states, actions = _select_transitions(programs)
    probes = {
        # The file format lacks JAX's own dtypes, such as bfloat16, and float32 holds them exactly.
        f"state/{path}": leaf if leaf.dtype.isbuiltin == 1 else leaf.astype(np.float32)
        for path, leaf in states.items()
    }
    probes["actions"] = actions
    for method, statistics in (
        ("init", _measure_init(programs)),
        ("step", _measure_step(programs, states, actions)),
    ):
        for name, moments in statistics.items():
            probes |= {
                f"{method}/{name}/{field}": np.asarray(value)
                for field, value in moments._asdict().items()
            }
    return probes


def compare_env_probes(env: jmcts.Env, probes: Mapping[str, np.ndarray]) -> tuple[list[str], bool]:
    """Compares an env's outputs with recorded ones.

    Args:
        env: An env with the recorded numbers of actions and players and observation shapes.
        probes: The result of `record_env_probes`.

    Returns:
        A message for each kind of output that differs, and whether `step` could be compared. It
        cannot if the state has other fields.
    """
    programs = _EnvPrograms(env)
    states = {
        name.removeprefix("state/"): leaf
        for name, leaf in probes.items()
        if name.startswith("state/")
    }
    has_same_fields = {path: leaf.shape[1:] for path, leaf in states.items()} == {
        path: leaf.shape for path, leaf in programs.field_shapes.items()
    }
    measurements = {"init": _measure_init(programs)}
    if has_same_fields:
        measurements["step"] = _measure_step(programs, states, probes["actions"])
    differences = []
    for method, statistics in measurements.items():
        differing_names = []
        for name, moments in statistics.items():
            stored = _Moments(*(probes[f"{method}/{name}/{field}"] for field in _Moments._fields))
            if _are_different(stored, moments, programs.tolerance):
                differing_names.append(name)
        if differing_names:
            differences.append(f"env.{method} leads to another {', '.join(differing_names)}")
    return differences, has_same_fields


class _Transitions(NamedTuple):
    """The results of B calls of `init` or `step`."""

    states: _HostStates
    legal_mask: np.ndarray  # [B, A] all False where the episode has ended
    features: _Features


class _EnvPrograms:
    """Batched `init` and `step` on NumPy arrays. They are traced anew, as the env is now."""

    def __init__(self, env: jmcts.Env) -> None:
        self._env = CheckedEnv(env)
        self.num_actions = int(env.num_actions)
        self._state_shapes = jax.eval_shape(
            lambda: jax.tree.map(jnp.asarray, env.init(jax.random.key(0)))
        )
        self.field_shapes = _flatten_state(self._state_shapes)
        self.state_bytes = max(count_bytes(self.field_shapes.values()), 1)
        observation = jax.eval_shape(env.observe, self._state_shapes)
        dtypes = [leaf.dtype for leaf in jax.tree.leaves([self.field_shapes, observation])]
        is_half_precision = any(dtype in (jnp.float16, jnp.bfloat16) for dtype in dtypes)
        self.tolerance = _HALF_PRECISION_TOLERANCE if is_half_precision else _TOLERANCE
        self._init = jax.jit(jax.vmap(self._init_one), compiler_options=_COMPILER_OPTIONS)
        self._step = jax.jit(jax.vmap(self._step_one), compiler_options=_COMPILER_OPTIONS)

    def init(self, seed: int) -> _Transitions:
        return self._run(self._init, seed)

    def step(self, seed: int, states: _HostStates, actions: np.ndarray) -> _Transitions:
        states = {path: states[path].astype(leaf.dtype) for path, leaf in self.field_shapes.items()}
        return self._run(self._step, seed, states, actions.astype(np.int32))

    def _run(self, program: Callable[..., tuple], seed: int, *inputs: object) -> _Transitions:
        key_data = (generate_noise(2 * _BATCH_SIZE, seed) * 2**32).astype(np.uint32).reshape(-1, 2)
        with jax.default_matmul_precision("highest"), jax.transfer_guard("allow"):
            states, legal_mask, outputs = jax.device_get(program(key_data, *inputs))
        features = {
            name: fold_columns(np.clip(np.nan_to_num(output), -1e30, 1e30), _MAX_COLUMNS)
            for name, output in outputs.items()
        }
        return _Transitions(states, legal_mask, features)

    def _init_one(self, key_data: Array) -> tuple:
        state = self._env.init(jax.random.wrap_key_data(key_data, impl="threefry2x32"))
        return self._describe_state(jax.tree.map(jnp.asarray, state), {}, {})

    def _step_one(self, key_data: Array, fields: dict[str, Array], action: Array) -> tuple:
        key = jax.random.wrap_key_data(key_data, impl="threefry2x32")

        def build_leaf(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> Array:
            name = _format_path(path)
            return fields[name] if name in fields else _sample_keys(key, leaf)

        step = self._env.step(key, jax.tree.map_with_path(build_leaf, self._state_shapes), action)
        return self._describe_state(
            step.state, {"reward": step.reward}, {"discount": step.discount}
        )

    def _describe_state(
        self, state: State, outputs: dict[str, Array], ongoing_outputs: dict[str, Array]
    ) -> tuple:
        """Returns the fields, the legal actions, and the outputs as float32 vectors."""
        env = self._env
        is_ended = is_finished(env, state)
        legal_mask = env.legal_actions(state) & ~is_ended
        ongoing_outputs = ongoing_outputs | {
            "observation": env.observe(state),
            "player": env.player(state),
        }
        vectors = {
            name: _concatenate_leaves(output)
            for name, output in (
                outputs | {"termination": is_ended, "set of legal actions": legal_mask}
            ).items()
        }
        # No search reads these outputs after the end of an episode.
        for name, output in ongoing_outputs.items():
            vectors[name] = jnp.where(is_ended, 0, _concatenate_leaves(output))
        return _flatten_state(state), legal_mask, vectors


def _concatenate_leaves(output: object) -> Array:
    leaves = jax.tree.leaves(output)
    return jnp.concatenate([jnp.ravel(jnp.asarray(leaf)).astype(jnp.float32) for leaf in leaves])


def _format_path(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _flatten_state(state: State) -> dict[str, Array]:
    """Returns the leaves by path. PRNG keys are omitted: they are a source of chance."""

    def is_key(path: str, leaf: Array) -> bool:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return True
        is_raw_key = leaf.dtype == jnp.uint32 and leaf.shape[-1:] == (2,)
        return is_raw_key and bool(_RAW_KEY_PATTERN.search(path))

    leaves = {_format_path(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
    return {path: leaf for path, leaf in leaves.items() if not is_key(path, leaf)}


def _sample_keys(key: Array, leaf: jax.ShapeDtypeStruct) -> Array:
    """Returns random PRNG keys with the shape and dtype of `leaf`."""
    key = jax.random.fold_in(key, 1)
    if leaf.dtype == jnp.uint32:
        return jax.random.bits(key, leaf.shape, jnp.uint32)
    template = jnp.zeros(leaf.shape, leaf.dtype)
    key_data = jax.random.bits(key, jax.random.key_data(template).shape, jnp.uint32)
    return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(template))


def _select_transitions(programs: _EnvPrograms) -> tuple[_HostStates, np.ndarray]:
    """Returns states and actions with as many different rewards and results as possible."""
    rng = np.random.default_rng(0)
    states, actions, features = _explore(programs, rng)
    order = rng.permutation(len(actions))

    def list_distinct(*columns: np.ndarray) -> np.ndarray:
        """Returns the index of one transition for each distinct row, in random order."""
        rows = np.column_stack(columns)
        hashes = rows @ (1 + generate_noise(rows.shape[1]))
        return order[np.sort(np.unique(hashes[order], return_index=True)[1])]

    batch_count = _MAX_PROBE_BYTES // (_BATCH_SIZE * programs.state_bytes)
    probe_count = _BATCH_SIZE * int(np.clip(batch_count, 1, _MAX_PROBE_BATCHES))
    # Rare rewards and endings come first, as a uniform sample would miss them.
    endings = features["termination"]
    candidates = [
        *list_distinct(endings, np.sign(features["reward"])),
        *list_distinct(endings, features["reward"], features["discount"])[: probe_count // 4],
        *list_distinct(actions, *features.values())[:probe_count],
    ]
    indices = np.resize(np.array(list(dict.fromkeys(candidates)), int), probe_count)
    if not len(actions):  # every initial state is terminal
        indices = indices[:0]
    return {path: leaf[indices] for path, leaf in states.items()}, actions[indices]


def _explore(
    programs: _EnvPrograms, rng: np.random.Generator
) -> tuple[_HostStates, np.ndarray, _Features]:
    """Plays random episodes. Returns the states, actions and features of all their transitions."""
    step_count = _MAX_EXPLORATION_BYTES // (_BATCH_SIZE * programs.state_bytes)
    step_count = int(np.clip(step_count, _MIN_EXPLORATION_STEPS, _MAX_EXPLORATION_STEPS))
    states, legal_mask, _ = programs.init(0)
    logits = np.zeros(legal_mask.shape)
    history = []
    deadline = np.inf
    for step_index in range(step_count):
        ended_mask = ~legal_mask.any(axis=1)
        if ended_mask.any():
            start = programs.init(2 * step_index + 1)
            states, legal_mask = jax.tree.map(
                functools.partial(_select_rows, ended_mask), start[:2], (states, legal_mask)
            )
        # An episode that prefers some actions travels further than one with uniform actions.
        preferences = rng.normal(size=logits.shape) * rng.uniform(0, 3, (_BATCH_SIZE, 1))
        is_new_policy = ended_mask | (step_index % _STEPS_PER_POLICY == 0)
        logits = _select_rows(is_new_policy, preferences, logits)
        actions = np.where(legal_mask, logits + rng.gumbel(size=logits.shape), -np.inf).argmax(1)
        result = programs.step(2 * step_index + 2, states, actions)
        history.append((legal_mask.any(axis=1), states, actions, result.features))
        states = result.states
        legal_mask = result.legal_mask & legal_mask.any(axis=1, keepdims=True)
        if step_index == _MIN_EXPLORATION_STEPS:
            deadline = time.monotonic() + _TIMEOUT_SECONDS
        if time.monotonic() > deadline:
            break
    valid_mask, *transitions = jax.tree.map(lambda *steps: np.concatenate(steps), *history)
    return jax.tree.map(lambda leaf: leaf[valid_mask], tuple(transitions))


def _select_rows(mask: np.ndarray, on_true: np.ndarray, on_false: np.ndarray) -> np.ndarray:
    return np.where(mask.reshape(-1, *[1] * (on_true.ndim - 1)), on_true, on_false)


class _Moments(NamedTuple):
    """The distribution of one kind of output in each of N probes, over different keys."""

    mean: np.ndarray  # [N, 2 * columns] of the columns, and of their squares
    variance: np.ndarray  # [N, 2 * columns]
    sample_count: np.ndarray  # []


def _compute_moments(samples: np.ndarray) -> _Moments:
    """Summarizes samples of shape [samples, N, columns]."""
    samples = np.concatenate([samples, samples**2], axis=-1)
    return _Moments(samples.mean(0), (samples - samples[0]).var(0), np.asarray(len(samples)))


def _measure_init(programs: _EnvPrograms) -> dict[str, _Moments]:
    batches = [programs.init(seed).features for seed in range(_MIN_SAMPLES)]
    return jax.tree.map(lambda *rows: _compute_moments(np.concatenate(rows)[:, None]), *batches)


def _measure_step(
    programs: _EnvPrograms, states: _HostStates, actions: np.ndarray
) -> dict[str, _Moments]:
    def sample_features(sample_index: int) -> _Features:
        batches = []
        for start in range(0, len(actions), _BATCH_SIZE):
            rows = slice(start, start + _BATCH_SIZE)
            batch = {path: leaf[rows] for path, leaf in states.items()}
            seed = sample_index * len(actions) + start
            batches.append(programs.step(seed, batch, actions[rows]).features)
        return jax.tree.map(lambda *rows: np.concatenate(rows), *batches)

    def summarize(samples: list[_Features]) -> dict[str, _Moments]:
        return jax.tree.map(lambda *rows: _compute_moments(np.stack(rows)), *samples)

    if not len(actions):
        return {}
    samples = list(map(sample_features, range(_MIN_SAMPLES)))
    statistics = summarize(samples)
    if not any(moments.variance.any() for moments in statistics.values()):
        return statistics
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while len(samples) < _MAX_SAMPLES and time.monotonic() < deadline:
        samples.append(sample_features(len(samples)))
    return summarize(samples)


def _are_different(stored: _Moments, current: _Moments, tolerance: float) -> bool:
    """Tests whether two sets of samples come from different distributions."""
    if stored.mean.shape != current.mean.shape:
        return True
    magnitude = np.abs(stored.mean)
    column_count = magnitude.shape[1] // 2
    # The last term is for a column that is 0 up to the rounding errors of larger ones.
    largest = np.repeat([half.max() for half in np.split(magnitude, 2, axis=1)], column_count)
    margin = tolerance * (magnitude + magnitude.mean(axis=0) + 0.01 * largest) + 1e-12
    gap = np.maximum(np.abs(stored.mean - current.mean) - margin, 0)
    random_mask = np.maximum(stored.variance, current.variance) > margin**2
    if (gap[~random_mask] > 0).any():
        return True

    # For equal distributions, each column's sum of squared z-scores is about chi-squared, with one
    # degree of freedom for each random probe. The threshold is far in its tail.
    total_count = stored.sample_count + current.sample_count
    share = stored.sample_count / total_count
    pooled_variance = (
        share * stored.variance
        + (1 - share) * current.variance
        + share * (1 - share) * (stored.mean - current.mean) ** 2
    )
    squared_error = np.where(random_mask, pooled_variance, 1) / (share * (1 - share) * total_count)
    squared_scores = gap**2 / squared_error
    # The mean over each probe's columns is one more column, for a change that is spread out.
    mean_scores = squared_scores.sum(axis=1) / np.maximum(random_mask.sum(axis=1), 1)
    totals = np.append(squared_scores.sum(axis=0), mean_scores.sum())
    degrees = np.append(random_mask.sum(axis=0), random_mask.any(axis=1).sum())
    return bool((totals > degrees + 8 * np.sqrt(2 * degrees) + 50).any())
