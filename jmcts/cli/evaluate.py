"""`jmcts eval`: counts a search's mistakes on solved positions."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Iterable
from json import dumps
from pathlib import Path
from typing import TypedDict

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jmcts import Env, Status, backend
from jmcts.cli import devices
from jmcts.cli.env_options import EnvOptions
from jmcts.cli.options import (
    OptionalInt,
)
from jmcts.cli.output import NON_FINITE_MESSAGE, make_progress_bar, print_table
from jmcts.cli.positions import PositionBatch, read_batches, read_positions
from jmcts.cli.search_options import SearchOptions
from jmcts.core.env import State
from jmcts.planning.ensemble import Search
from jmcts.utils.validation import validate_int

# Positions on each device, by whether the backend prefers large batches.
_SMALL_BATCH_SIZE = 250
_LARGE_BATCH_SIZE = 8192
_MAX_NODES_PER_DEVICE = 2**22  # Bounds the memory of a backend that holds all trees at once.


class _MistakeSummary(TypedDict):
    positions: int
    mistakes: int
    mistake_rate: float


class _EvaluationReport(_MistakeSummary):
    sets: dict[str, _MistakeSummary]
    simulations: int
    simulations_per_second: float


@dataclasses.dataclass
class _Totals:
    """Counts by set name, and the cost of the searches, padding included."""

    positions: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    mistakes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    search_count: int = 0
    search_seconds: float = 0.0


def run_command(
    environment: EnvOptions,
    search: SearchOptions,
    positions: Path,
    batch_size: OptionalInt = None,
    json: bool = False,
) -> None:
    """Search solved positions, and count moves with a worse outcome than the best move's.

    Args:
        environment: The environment.
        search: The search.
        positions: A table with the columns moves, c1, c2, ... (the current player's exact score
            after each action, empty if it is illegal) and optionally set.
        batch_size: The number of positions searched at once. It does not change the moves.
        json: Print JSON instead of a table.

    Raises:
        ValueError: If an option or a row is invalid, or a search encounters NaN or infinity.
    """
    env = environment.build_env()
    searcher = search.build_search(env)
    simulations = searcher.num_simulations * search.trees
    first_batch_size = _count_first_batch(env, positions, _get_batch_size(batch_size, simulations))

    with devices.use_fastest_device(
        tree_count=first_batch_size * search.trees, uses_network=search.run is not None
    ):
        key = search.make_key()
        batch_size = _get_batch_size(batch_size, simulations)  # The default depends on the device.
        # A first pass reports an invalid row before any search.
        position_count = None
        if not _is_stream(positions):
            batches = read_batches(env, key, positions, batch_size)
            position_count = sum(len(batch.positions) for batch in batches)
        mesh = devices.make_mesh(min(batch_size, position_count or batch_size))
        devices.print_device(mesh)
        batches = read_batches(env, key, positions, batch_size)
        totals = _count_mistakes(searcher, key, batches, mesh, positions, position_count)

    report = _build_report(totals, simulations)
    if json:
        print(dumps(report))
    else:
        _print_report(report)


def _get_batch_size(requested_size: int | None, simulations: int) -> int:
    """Returns `requested_size`, or the default for the current backend and devices."""
    if requested_size is not None:
        return validate_int("--batch-size", requested_size)
    preferred_size = _LARGE_BATCH_SIZE if backend.prefers_large_batches() else _SMALL_BATCH_SIZE
    size_per_device = max(1, min(preferred_size, _MAX_NODES_PER_DEVICE // simulations))
    return size_per_device * devices.count_devices()


def _is_stream(path: Path) -> bool:
    """Returns whether `path` is a pipe or a terminal, which can be read only once."""
    return path.is_fifo() or path.is_char_device()


def _count_first_batch(env: Env, path: Path, batch_size: int) -> int:
    """Returns the size of the first batch. A stream is not read, and is assumed to fill it."""
    if _is_stream(path):
        return batch_size
    return sum(1 for _ in itertools.islice(read_positions(env, path), batch_size))


def _count_mistakes(
    search: Search,
    key: Array,
    batches: Iterable[PositionBatch],
    mesh: Mesh | None,
    path: Path,
    position_count: int | None,
) -> _Totals:
    """Searches every batch, with a progress bar up to `position_count`."""
    totals = _Totals()
    compiled_search = None
    with make_progress_bar() as progress_bar:
        task = progress_bar.add_task("positions", total=position_count)
        for batch in batches:
            padded_size = len(jax.tree.leaves(batch.states)[0])
            indices = totals.positions.total() + np.arange(padded_size)
            arguments = (search, key, indices, batch.states)
            if compiled_search is None:  # Compiled ahead of time, to exclude it from the timing.
                compiled_search = _select_actions.lower(*arguments, mesh=mesh).compile()
            start_time = time.perf_counter()
            actions, statuses = jax.device_get(compiled_search(*arguments))
            totals.search_seconds += time.perf_counter() - start_time
            totals.search_count += padded_size

            for position, outcomes, action, status in zip(
                batch.positions, batch.outcomes, actions, statuses, strict=False
            ):
                if status & Status.NOT_FINITE:
                    raise ValueError(f"{path}, line {position.line_number}: {NON_FINITE_MESSAGE}")
                totals.positions[position.set_name] += 1
                totals.mistakes[position.set_name] += bool(outcomes[action] < np.nanmax(outcomes))
            progress_bar.advance(task, len(batch.positions))
    return totals


@jax.jit(static_argnames="mesh")
def _select_actions(
    search: Search, key: Array, indices: Array, states: State, *, mesh: Mesh | None
) -> tuple[Array, Array]:
    """Returns actions and statuses [B]. Keys depend on the row index, and not on the batching."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, indices)
    result = search.search_batch(keys, states, mesh=mesh)
    return result.action, result.status


def _summarize_mistakes(position_count: int, mistake_count: int) -> _MistakeSummary:
    return {
        "positions": position_count,
        "mistakes": mistake_count,
        "mistake_rate": mistake_count / position_count,
    }


def _build_report(totals: _Totals, simulations: int) -> _EvaluationReport:
    return {
        **_summarize_mistakes(totals.positions.total(), totals.mistakes.total()),
        "sets": {
            set_name: _summarize_mistakes(position_count, totals.mistakes[set_name])
            for set_name, position_count in totals.positions.items()
            if set_name
        },
        "simulations": simulations,
        "simulations_per_second": totals.search_count * simulations / totals.search_seconds,
    }


def _print_report(report: _EvaluationReport) -> None:
    rows = [
        [name, f"{row['positions']:,}", f"{row['mistakes']:,}", f"{row['mistake_rate']:.1%}"]
        for name, row in [*report["sets"].items(), ("all", report)]
    ]
    print_table(["set", "positions", "mistakes", "rate"], rows)
    print(
        f"{report['simulations']:,} simulations a position, "
        f"{report['simulations_per_second']:,.0f} simulations/s (compilation excluded)"
    )
