"""`jmcts plan`: searches one position and explains the result."""

from json import dumps
from typing import Annotated, TypedDict

import jax
import numpy as np
import tyro

from jmcts import Env, Result, Status, Tree, drawing, envs
from jmcts.cli import devices, routes
from jmcts.cli.env_options import EnvOptions
from jmcts.cli.moves import get_action_names, get_seat, parse_moves, replay_moves
from jmcts.cli.options import (
    OptionalPath,
)
from jmcts.cli.output import NON_FINITE_MESSAGE, print_table, render_state
from jmcts.cli.search_options import TimedSearchOptions
from jmcts.cli.variations import find_principal_variation
from jmcts.core.env import State
from jmcts.utils.validation import validate_int


class _ActionReport(TypedDict):
    action: int
    name: str
    visits: int
    value: float
    proof: str | None
    line: list[str]


class _PlanReport(TypedDict):
    position: str
    player: int
    best: str | None
    value: list[float]
    solved: bool
    simulations: int
    disagreement: float | None
    status: int
    actions: list[_ActionReport]


def run_command(
    environment: EnvOptions,
    search: TimedSearchOptions,
    moves: Annotated[str, tyro.conf.arg(metavar="MOVES", help_behavior_hint="")] = "",
    tree: OptionalPath = None,
    tree_nodes: int = 25,
    json: bool = False,
) -> None:
    """Show a position, and its best actions with their visits, values and expected lines.

    Args:
        environment: The environment.
        search: The search.
        moves: The moves that lead to the position, by name (up,right) or numbered from 1 (4,4,5,3).
            With at most 9 actions the commas are optional (4453); with more, 12 is one move.
        tree: Draw the search tree in this file: .dot, or with Graphviz installed .svg, .png, .pdf.
        tree_nodes: The number of states in the drawing, the most visited first.
        json: Print JSON instead of a table.

    Raises:
        ValueError: If an option or a move is invalid, or the search encounters NaN or infinity.
    """
    validate_int("--tree-nodes", tree_nodes)
    with devices.use_fastest_device(tree_count=search.trees, uses_network=search.run is not None):
        env = environment.build_env()
        key = search.make_key()
        replay_key, search_key = jax.random.split(key)
        states = jax.device_get(replay_moves(env, replay_key, [[], parse_moves(env, moves)]))
        initial_state = jax.tree.map(lambda leaf: leaf[0], states)
        state = jax.tree.map(lambda leaf: leaf[1], states)
        first_player = int(env.player(initial_state))
        searcher = search.build_timed_search(env)
        devices.print_device()

        result = jax.device_get(searcher.search(search_key, state, seconds=search.seconds))
        if result.status & Status.NOT_FINITE:
            raise ValueError(NON_FINITE_MESSAGE)
        if tree is not None:
            drawn_tree = _select_tree(result, int(result.action))
            drawing.save(drawing.tree_graph(drawn_tree, env, max_nodes=tree_nodes), tree)
        report = _build_report(env, state, result)
        route = None
        if isinstance(env, envs.GridWorld) and result.action >= 0:
            route = routes.plan_route(key, env, search.build_search(env), state)

    if json:
        print(dumps({**report, **(route or {})}))
        return
    _print_report(env, report, get_seat(env, report["player"], first_player))
    if isinstance(env, envs.GridWorld) and route is not None:
        routes.print_route(env, route)


def _select_tree(result: Result, action: int) -> Tree:
    """Returns the result's tree, or in an ensemble that of the member that explains `action`."""
    members = result.members
    if members is None:
        return result.tree
    if result.proof is not None and members.proof is not None and result.proof.proven[action]:
        is_candidate = members.proof.length[:, action] == result.proof.length[action]
    else:
        is_candidate = members.visits[:, action] > 0
    # Among the candidates, one that agrees with the ensemble's move is preferred.
    member_index = np.lexsort((members.action == result.action, is_candidate))[-1]
    return jax.tree.map(lambda leaf: leaf[member_index], result.tree)


def _build_report(env: Env, state: State, result: Result) -> _PlanReport:
    visited_actions = np.flatnonzero(result.visits).tolist()
    visited_actions.sort(key=lambda action: (action != result.action, -result.visits[action]))
    return {
        "position": render_state(env, state),
        "player": int(np.ravel(result.tree.nodes.player)[0]),
        "best": get_action_names(env)[int(result.action)] if result.action >= 0 else None,
        "value": result.value.tolist(),
        "solved": result.proof is not None and bool(result.proof.solved),
        "simulations": int(result.visits.sum()),
        "disagreement": None if result.members is None else float(result.disagreement),
        "status": int(result.status),
        "actions": [_build_action_report(env, result, action) for action in visited_actions],
    }


def _build_action_report(env: Env, result: Result, action: int) -> _ActionReport:
    names = get_action_names(env)
    q = float(result.q[action])
    tree = _select_tree(result, action)
    variation = find_principal_variation(tree, action)
    return {
        "action": action,
        "name": names[action],
        "visits": int(result.visits[action]),
        "value": q,
        "proof": drawing.format_proof(tree.nodes, 0, action),
        "line": [names[move] for move in variation],
    }


def _print_report(env: Env, report: _PlanReport, seat: int) -> None:
    print(report["position"], end="\n\n")
    if report["best"] is None:
        print("The game is over.")
        return
    turn = f"Player {seat} to move. " if env.num_players > 1 else ""
    print(f"{turn}Best: {report['best']}{', proven' if report['solved'] else ''}")
    separator = ", " if any(" " in name for name in get_action_names(env)) else " "
    rows = [
        [
            action["name"],
            f"{action['visits']:,}",
            action["proof"] or f"{action['value']:+.3f}",
            separator.join(action["line"]),
        ]
        for action in report["actions"]
    ]
    print_table(["action", "visits", "value", "expected line"], rows)
    if report["disagreement"] is not None:
        print(f"{report['disagreement']:.0%} of the trees would play another move.")
    if report["status"] & Status.ROLLOUT_CUT:
        print("Some rollouts were truncated, and counted the remaining return as 0.")
