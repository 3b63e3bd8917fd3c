"""Datasets from self-play with any search.

A dataset is a sequence of whole episodes in the order of their start, of which only the last is
cut short. Taking episodes in the order of their end would favour the short ones, and taking the
first moves of each parallel game would favour openings.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jmcts
from jmcts.backend.compilation import jit_search
from jmcts.backend.memory import get_memory_limit
from jmcts.backend.sharding import make_auto_mesh
from jmcts.core.env import CheckedEnv, State
from jmcts.planning.code_versions import CodeVersion
from jmcts.planning.ensemble import Search
from jmcts.planning.user_code import get_episode_code_version
from jmcts.training import self_play, size_limits
from jmcts.training.config import Config, SettingValue
from jmcts.training.datasets.dataset import Dataset, format_env_description
from jmcts.training.distributed import ProcessGroup
from jmcts.training.faults import FAULT_MESSAGES
from jmcts.training.hardware import Hardware
from jmcts.training.identity.observations import trace_observation
from jmcts.training.presets import create_preset
from jmcts.training.self_play import SelfPlayState, Trajectory
from jmcts.training.targets import compute_value_targets
from jmcts.utils.pytree_dataclass import part, plugin, static
from jmcts.utils.pytrees import PyTree, count_bytes
from jmcts.utils.validation import require_attributes, validate_int, validate_key

# A dataset must not depend on the machine that generates it.
_REFERENCE_HARDWARE = Hardware(is_accelerator=False, device_count=2, memory_bytes=2**34)

# The fields of `Config` that affect a dataset.
GENERATION_SETTINGS = (
    "target",
    "num_target_steps",
    "target_lambda",
    "max_opening_moves",
    "max_episode_steps",
    "num_games",
    "zero_sum",
)
MAX_POSITIONS = 2**48

_MAX_PART_POSITIONS = 2**16
_MAX_PART_BYTES = 2**26
_BUFFER_COPIES = 2  # exist at once while steps are transferred or sorted
_MIN_PADDED_STEPS = 2**10
_MAX_FINISHED_STARTS = 2**12


def generate_dataset(
    key: Array,
    search: Search,
    *,
    num_positions: int,
    mesh: Mesh | None = None,
    **settings: SettingValue,
) -> Dataset:
    """Plays episodes from random openings, and returns their positions with training targets.

    Args:
        key: A PRNG key.
        search: An `MCTS` or an `Ensemble`, which plays every move. Its env must have `observe`.
        num_positions: N.
        mesh: The devices over which to shard the searches. It does not change the result.
        **settings: The `Config` fields `target`, `num_target_steps`, `target_lambda`,
            `max_opening_moves`, `max_episode_steps`, `num_games` and `zero_sum`. They default to
            those of `preset(search.env)` on two CPU cores, with fewer games if N is small, and with
            the target "lambda" in place of "corrected-lambda".

    Returns:
        Exactly N positions.

    Raises:
        TypeError: If an argument has the wrong type, or a setting is unknown.
        ValueError: If an argument is out of range, the env or the search gives NaN or infinity, or
            every episode is over at its start.
        MemoryError: If the result cannot fit in memory.
    """
    generator = DatasetGenerator(key, search, num_positions, mesh, settings)
    _require_host_memory(
        f"num_positions={num_positions:,}",
        generator.num_positions * generator.position_bytes,
        "`jmcts selfplay` writes a dataset of any size to files",
    )
    parts = generator.generate_parts()
    first_part = next(parts)
    dataset = jax.tree.map(
        lambda leaf: np.empty((generator.num_positions, *leaf.shape[1:]), leaf.dtype), first_part
    )
    start = 0
    for next_part in itertools.chain([first_part], parts):
        for leaf, values in zip(jax.tree.leaves(dataset), jax.tree.leaves(next_part), strict=True):
            leaf[start : start + len(values)] = values
        start += len(next_part)
    return dataset


class _Steps(NamedTuple):
    """Steps that have no value targets yet, shape [N, ...]."""

    trajectory: Trajectory  # with no states
    observation: PyTree
    legal: np.ndarray
    player: np.ndarray


class DatasetGenerator:
    """Self-play whose positions are returned in parts. See `generate_dataset` for the arguments.

    Attributes:
        num_positions: N.
        config: The settings, with the number of games that are played in parallel.
        position_bytes: The size of one position in the result.
    """

    def __init__(
        self,
        key: Array,
        search: Search,
        num_positions: int,
        mesh: Mesh | None,
        settings: Mapping[str, SettingValue],
    ) -> None:
        self._key = validate_key("key", key)
        if self._key.shape:
            raise ValueError(f"key has shape {self._key.shape}, expected one key")
        require_attributes("search", search, ["search_batch", "env"])
        env = CheckedEnv(search.env)
        require_attributes("search.env", search.env, ["observe"])
        self.num_positions = validate_int("num_positions", num_positions, maximum=MAX_POSITIONS)
        self.config = build_generation_config(search.env, self.num_positions, settings)
        self._search = _ShardedSearch(search, mesh)
        self._processes = ProcessGroup(None if mesh is None else make_auto_mesh(mesh))
        self._code_version = get_episode_code_version(env, [])
        self._env_description = format_env_description(search.env)

        def describe_state(state: State) -> tuple[PyTree, Array, Array]:
            return env.observe(state), env.legal_actions(state), env.player(state)

        # No code version covers `observe`, so this small program is not shared between calls.
        self._describe_states = jax.jit(jax.vmap(jax.vmap(describe_state)))
        observation = trace_observation(env)
        target_bytes = 10 * env.num_actions + 4 * env.num_players + 16
        self.position_bytes = count_bytes(jax.tree.leaves(observation)) + target_bytes
        _require_host_memory(
            f"num_games={self.config.num_games:,}",
            _BUFFER_COPIES * self.config.num_games * self.config.num_moves * self.position_bytes,
            "play fewer games in parallel",
        )

    def generate_parts(
        self,
        part_size: int | None = None,
        should_continue: Callable[[int], bool] = lambda move_count: True,
    ) -> Iterator[Dataset]:
        """Plays until there are N positions.

        Args:
            part_size: The number of positions in each part but the last. It does not change the
                positions. The default is 65,536, or as many as fit in 64 MB.
            should_continue: Called after every few moves, with the number of moves so far in all
                games. If it returns False, the dataset ends before its first unfinished episode.

        Yields:
            Consecutive parts of the dataset.

        Raises:
            ValueError: As in `generate_dataset`.
            MemoryError: If a part cannot fit in memory.
        """
        if part_size is None:
            part_size = min(_MAX_PART_POSITIONS, max(_MAX_PART_BYTES // self.position_bytes, 1))
        _require_host_memory(
            f"a shard of {part_size:,} positions",
            _BUFFER_COPIES * min(part_size, self.num_positions) * self.position_bytes,
            "use smaller shards",
        )
        move_count = 0
        buffer = _StepBuffer(self.config.num_games)
        remaining_count = self.num_positions
        for steps in self._generate_steps():
            buffer.add_steps(steps)
            ready_count = buffer.count_ready_steps()
            # The last episode may be endless, and is played only as far as its targets require.
            if buffer.count_ready_steps(self.config.lookahead) >= remaining_count:
                ready_count = remaining_count
            move_count += steps.player.size
            is_last = not should_continue(move_count) or ready_count == remaining_count
            if not is_last:
                ready_count -= ready_count % part_size
            if ready_count:
                dataset = self._create_dataset(*buffer.pop_steps(ready_count), ready_count)
                for start in range(0, ready_count, part_size):
                    yield _select_rows(dataset, slice(start, start + part_size))
                remaining_count -= ready_count
            if is_last:
                return

    def _generate_steps(self) -> Iterator[_Steps]:
        """Yields the next `num_moves` steps of every game without end, shape [B, T, ...]."""
        play_key, games = _start_games(self._key, self._search, self.config, self._code_version)
        finished_start_count = 0
        while True:
            play_key, games, trajectory, is_non_finite = _play_moves(
                play_key, self._search, games, self.config, self._code_version
            )
            steps = _Steps(
                trajectory._replace(state=None), *self._describe_states(trajectory.state)
            )
            steps, is_non_finite = self._processes.gather_to_host((steps, is_non_finite))
            _require_finite_steps(steps, is_non_finite)
            has_moves = (steps.trajectory.action >= 0).any()
            finished_start_count = 0 if has_moves else finished_start_count + steps.player.size
            if finished_start_count >= _MAX_FINISHED_STARTS:
                raise ValueError(
                    f"env.init returned {finished_start_count:,} states in a row that are terminal "
                    "or have no legal action, so there is no position to search"
                )
            yield steps

    def _create_dataset(self, steps: _Steps, episodes: np.ndarray, row_count: int) -> Dataset:
        """Returns the first `row_count` steps. The later ones contribute to their targets."""
        trajectory: PyTree = steps.trajectory  # of NumPy arrays
        trajectory.cut[-1] = True  # keeps the padding out of the targets
        # Few distinct lengths mean few compilations.
        padded_count = max(2 ** math.ceil(math.log2(len(episodes))), _MIN_PADDED_STEPS)
        padded = jax.tree.map(
            lambda leaf: np.resize(leaf, (padded_count, *leaf.shape[1:])),
            (trajectory._replace(policy=None, q=None, visited=None), steps.player),
        )
        dataset = Dataset(
            observation=steps.observation,
            legal=steps.legal,
            value=np.array(_compute_relative_values(self.config, *padded)),
            policy=trajectory.policy,
            q=np.where(trajectory.visited, trajectory.q, 0),
            visited=trajectory.visited,
            action=trajectory.action,
            player=steps.player,
            episode=episodes,
            env_description=self._env_description,
        )
        return _select_rows(dataset, slice(row_count))


class _StepBuffer:
    """Reorders the steps of parallel games by episode. Episodes are numbered as they start."""

    def __init__(self, num_games: int) -> None:
        self._current_episodes = np.arange(num_games, dtype=np.int64)  # [B]
        self._episode_count = num_games
        self._chunks: list[_Steps] = []
        self._episodes = np.zeros(0, np.int64)  # of each row of the chunks

    def add_steps(self, steps: _Steps) -> None:
        """Adds steps of shape [B, T, ...], except those of episodes that start finished."""
        end_mask = steps.trajectory.ended | steps.trajectory.cut
        episodes = np.empty(end_mask.shape, np.int64)
        for move_index, restart_mask in enumerate(end_mask.T):
            episodes[:, move_index] = self._current_episodes
            restart_count = int(restart_mask.sum())
            self._current_episodes[restart_mask] = self._episode_count + np.arange(restart_count)
            self._episode_count += restart_count
        move_mask = steps.trajectory.action >= 0
        self._chunks.append(_select_rows(steps, move_mask))
        self._episodes = np.concatenate([self._episodes, episodes[move_mask]])

    def count_ready_steps(self, lookahead: float = math.inf) -> int:
        """Counts the steps up to `lookahead` before the end of the oldest unfinished episode."""
        oldest_episode = self._current_episodes.min()
        unfinished_count = np.count_nonzero(self._episodes == oldest_episode)
        finished_count = np.count_nonzero(self._episodes < oldest_episode)
        return int(finished_count + max(unfinished_count - lookahead, 0))

    def pop_steps(self, row_count: int) -> tuple[_Steps, np.ndarray]:
        """Removes the first steps. Returns their episodes' steps so far, and episode indices."""
        steps = jax.tree.map(lambda *leaves: np.concatenate(leaves), *self._chunks)
        self._chunks.clear()
        episodes = self._episodes
        order = np.argsort(episodes, kind="stable")
        self._chunks.append(_select_rows(steps, order[row_count:]))
        self._episodes = episodes[order[row_count:]]
        selected = order[: np.count_nonzero(episodes <= episodes[order[row_count - 1]])]
        return _select_rows(steps, selected), episodes[selected]


@part
class _ShardedSearch:
    """A search with its mesh. It is a pytree even if the search is not one."""

    search: Search = plugin("search_batch")
    mesh: Mesh | None = static(default=None)

    @property
    def env(self) -> jmcts.Env:
        return self.search.env

    def search_batch(self, key: Array, states: State) -> jmcts.Result:
        """See `MCTS.search_batch`."""
        if self.mesh is None:
            return self.search.search_batch(key, states)
        return self.search.search_batch(key, states, mesh=self.mesh)


def build_generation_config(
    env: jmcts.Env, num_positions: int, settings: Mapping[str, SettingValue]
) -> Config:
    """Completes the settings of `generate_dataset`.

    Args:
        env: The env, whose preset has the defaults.
        num_positions: N.
        settings: The values of some of `GENERATION_SETTINGS`.

    Returns:
        The configuration of self-play.

    Raises:
        TypeError: If a setting is unknown or has the wrong type.
        ValueError: If a setting is out of range.
    """
    if unknown_names := sorted(settings.keys() - set(GENERATION_SETTINGS)):
        raise TypeError(
            f"unknown setting {unknown_names[0]!r}, expected {', '.join(GENERATION_SETTINGS)}"
        )
    config = create_preset(env, _REFERENCE_HARDWARE, settings)
    if "target" not in settings and config.target == "corrected-lambda":
        # With rollouts, the highest Q of a search is mostly the noise of its rare actions.
        config = dataclasses.replace(config, target="lambda")
    size_limits.check_setting_limits(config)
    if "num_games" in settings:
        return config
    # The games in progress at the end are discarded, and this keeps their moves below about N.
    num_games = min(config.num_games, math.ceil(num_positions / config.max_episode_steps))
    return dataclasses.replace(config, num_games=num_games)


@functools.partial(jax.jit, static_argnames=("config", "code_version"))
def _start_games(
    key: Array, search: _ShardedSearch, config: Config, code_version: CodeVersion | None
) -> tuple[Array, SelfPlayState]:
    """Returns the next key, and the games."""
    next_key, start_key = jax.random.split(key)
    states = self_play.sample_start_states(
        search.env, start_key, config.num_games, config.max_opening_moves
    )
    games = SelfPlayState(states, jnp.zeros(config.num_games, jnp.int32))
    return _replicate((next_key, games), search.mesh)


@jit_search(static_argnames=("config", "code_version"))
def _play_moves(
    key: Array,
    search: _ShardedSearch,
    games: SelfPlayState,
    config: Config,
    code_version: CodeVersion | None,  # only a part of the cache key
) -> tuple[Array, SelfPlayState, Trajectory, Array]:
    """Returns the next key, and the results of `generate_trajectory`."""
    next_key, play_key = jax.random.split(key)
    results = self_play.generate_trajectory(play_key, cast(Search, search), config, games)
    return _replicate((next_key, *results), search.mesh)


def _replicate(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Gives every call's results one sharding, so that `_play_moves` is compiled once."""
    if mesh is None:
        return tree
    replicated = NamedSharding(make_auto_mesh(mesh), PartitionSpec())
    return jax.lax.with_sharding_constraint(tree, replicated)


@functools.partial(jax.jit, static_argnames="config")
def _compute_relative_values(config: Config, trajectory: Trajectory, players: Array) -> Array:
    """Returns the value targets of consecutive episodes, with the current player first."""
    return jax.vmap(jnp.roll)(compute_value_targets(config, trajectory), -players)


def _require_finite_steps(steps: _Steps, has_non_finite_search: Array) -> None:
    def has_non_finite(tree: PyTree) -> bool:
        return not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))

    faults = {
        "broken_observations": has_non_finite(_select_rows(steps.observation, steps.legal.any(-1))),
        "broken_searches": has_non_finite_search,
        "broken_rewards": has_non_finite((steps.trajectory.reward, steps.trajectory.discount)),
    }
    for name, has_fault in faults.items():
        if has_fault:
            raise ValueError(FAULT_MESSAGES[name])


def _select_rows(tree: PyTree, rows: slice | np.ndarray | Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def _require_host_memory(subject: str, byte_count: int, advice: str) -> None:
    try:
        limit = get_memory_limit(jax.local_devices(backend="cpu")[0])
    except RuntimeError:  # `JAX_PLATFORMS` excludes the CPU.
        return
    if byte_count > limit:
        raise MemoryError(
            f"{subject} needs at least {byte_count / 1e9:,.1f} GB of memory, and has "
            f"{limit / 1e9:,.1f} GB; {advice}"
        )
