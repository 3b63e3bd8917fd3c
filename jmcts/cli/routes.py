"""What `jmcts plan` adds for a grid world: one episode's path, and the best move in every cell."""

from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jmcts import Reusing, run_episodes
from jmcts.envs.grid_world import TERMINATE, GridState, GridWorld
from jmcts.planning.ensemble import Search

_ARROWS = "^v<>"  # Indexed by action.
_MAX_STEPS = 200
_MAX_POLICY_CELLS = 2500  # Each cell costs one search.


class PathStep(TypedDict):
    """One step of an episode.

    Attributes:
        cell: The row and column before the step.
        action: The action index.
    """

    cell: tuple[int, int]
    action: int


class RouteReport(TypedDict):
    """The JSON keys that a grid world adds to the output of `jmcts plan`.

    Attributes:
        path: The steps of one episode.
        path_return: That episode's discounted return.
        path_finished: Whether it ended within the step limit.
        policy: The map's rows with an arrow in each free cell, or None if the map is too large.
    """

    path: list[PathStep]
    path_return: float
    path_finished: bool
    policy: list[str] | None


def plan_route(key: Array, env: GridWorld, search: Search, state: GridState) -> RouteReport:
    """Plays one episode with tree reuse, and searches from every free cell.

    Args:
        key: The random key for the episode and the searches.
        env: The grid world.
        search: A search of `env`.
        state: The episode's first state, with no batch axis.

    Returns:
        The episode and the policy.
    """
    states = jax.tree.map(lambda leaf: leaf[None], state)
    episodes = run_episodes(key, env, Reusing(search), states=states, max_steps=_MAX_STEPS)
    episode = jax.tree.map(lambda leaf: leaf[0], jax.device_get(episodes))
    column_count = env.grid.shape[1]
    return {
        "path": [
            {"cell": divmod(int(cell), column_count), "action": int(action)}
            for cell, action in zip(
                episode.states.cell, episode.actions[: episode.lengths], strict=False
            )
        ],
        "path_return": float(episode.returns[0]),
        "path_finished": bool(episode.finished),
        "policy": _compute_policy(key, env, search, state),
    }


def print_route(env: GridWorld, report: RouteReport) -> None:
    """Prints the episode's path and the policy as arrows on the map.

    Args:
        env: The grid world.
        report: The result of `plan_route` for `env`.
    """
    moves = [step for step in report["path"] if step["action"] != TERMINATE]
    grid = env.grid
    for step in moves:
        grid[step["cell"]] = _ARROWS[step["action"]]
    outcome = f"return {report['path_return']:+.3f}" if report["path_finished"] else "unfinished"
    arrows = " ".join(_ARROWS[step["action"]] for step in moves)
    print(f"One episode, {len(moves)} moves, {outcome}: {arrows}\n")
    print(*_format_grid(grid), sep="\n")
    if report["policy"] is None:
        print(f"\nThe policy is drawn for maps of at most {_MAX_POLICY_CELLS:,} free cells.")
    else:
        print("\nThe best move from each cell:\n", *report["policy"], sep="\n")


def _compute_policy(
    key: Array, env: GridWorld, search: Search, state: GridState
) -> list[str] | None:
    grid = env.grid
    free_cells = np.flatnonzero(np.isin(grid, [".", "S"])).astype(np.int32)
    if len(free_cells) > _MAX_POLICY_CELLS:
        return None
    for cell in free_cells:
        action = search.search(key, state._replace(cell=jnp.asarray(cell))).action
        grid.flat[cell] = _ARROWS[int(action)]
    return _format_grid(grid)


def _format_grid(grid: np.ndarray) -> list[str]:
    return [" ".join(row) for row in grid]
