"""`jmcts match`: plays two agents against each other, or more as a round robin."""

import dataclasses
import math
from json import dumps
from pathlib import Path
from typing import Annotated, Literal

import tyro

from jmcts import Env, Reusing, training
from jmcts.cli import devices
from jmcts.cli.env_options import EnvOptions
from jmcts.cli.options import (
    OptionalInt,
)
from jmcts.cli.output import print_table
from jmcts.cli.search_options import AlgorithmOptions, SearchOptions
from jmcts.cli.user_modules import OptionalReference
from jmcts.planning.ensemble import Search
from jmcts.training.loading import has_custom_network
from jmcts.utils.pytrees import PyTree
from jmcts.utils.validation import MAX_SIMULATIONS, validate_int


@dataclasses.dataclass(frozen=True)
class AgentOptions:
    """The agents."""

    first: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="FIRST")]
    """random, uct (with rollouts), a run directory, or DIRECTORY@ITERATION for a checkpoint."""
    second: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="SECOND")]
    """The opponent, in the same format."""
    others: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="AGENT")] = ()
    """Further agents, for a round robin with one Elo table."""


def run_command(
    environment: EnvOptions,
    agents: AgentOptions,
    search: AlgorithmOptions,
    network: OptionalReference = None,
    second_network: OptionalReference = None,
    second_simulations: OptionalInt = None,
    reuse: Literal["none", "first", "second", "both", "all"] = "none",
    games: int = 200,
    opening_moves: int = 4,
    json: bool = False,
) -> None:
    """Play a match from random openings with sides swapped, and estimate the Elo difference.

    With more than two agents, each pair plays a match, and each agent gets one rating.

    Args:
        environment: The environment.
        agents: The agents.
        search: The search of all agents.
        network: The module of each run that was trained with your own network, as for train.
        second_network: The second agent's module, if it differs.
        second_simulations: The second agent's number of simulations, if it differs.
        reuse: Which agents reuse their trees between moves; both means the first two.
        games: The number of games of each pair.
        opening_moves: The maximum number of random moves before each game.
        json: Print JSON, with null for an unbounded Elo.

    Raises:
        ValueError: If an option is invalid, or a search encounters NaN or infinity.
    """
    validate_int("--games", games)
    validate_int("--opening-moves", opening_moves, minimum=0)
    second_search = search
    if second_simulations is not None:
        validate_int("--second-simulations", second_simulations, maximum=MAX_SIMULATIONS)
        second_search = dataclasses.replace(search, simulations=second_simulations)
    names = [agents.first, agents.second, *agents.others]
    uses_network = any(_parse_run(name) is not None for name in names)
    references = [network if network and _has_custom_network(name) else None for name in names]
    if network is not None and not any(references):
        raise ValueError("--network needs an agent that was trained with your own network")
    if second_network is not None and _parse_run(agents.second) is None:
        raise ValueError("--second-network needs a run as the second agent")
    references[1] = second_network or references[1]
    reusing_indices = {"none": [], "first": [0], "second": [1], "both": [0, 1]}.get(
        reuse, list(range(len(names)))
    )

    with devices.use_fastest_device(tree_count=games * search.trees, uses_network=uses_network):
        env = environment.build_env()
        players = [
            _build_agent(
                env,
                name,
                second_search if index == 1 else search,
                references[index],
                reuses_tree=index in reusing_indices,
            )
            for index, name in enumerate(names)
        ]
        key = search.make_key()
        mesh = devices.make_mesh(games // 2)  # The games of one opening share a device.
        devices.print_device(mesh)
        options: dict[str, PyTree] = {
            "num_games": games,
            "max_opening_moves": opening_moves,
            "mesh": mesh,
        }
        if agents.others:
            named_players = dict(zip(_make_unique_names(names), players, strict=True))
            _print_round_robin(training.round_robin(key, env, named_players, **options), json)
            return
        result = training.match(key, env, players[0], players[1], **options)

    if json:
        print(dumps(_describe_match(result)))
    else:
        _print_result(agents, result)


def _make_unique_names(names: list[str]) -> list[str]:
    """Numbers a repeated name, as of two agents that differ only in their options."""
    unique_names: list[str] = []
    for index, name in enumerate(names):
        while name in unique_names:
            name = f"{name} #{index + 1}"
        unique_names.append(name)
    return unique_names


def _parse_run(agent_name: str) -> Path | None:
    """Returns the run that an agent's name refers to, or None for a built-in agent."""
    return None if agent_name.lower() in ("random", "uct") else Path(agent_name)


def _has_custom_network(agent_name: str) -> bool:
    run = _parse_run(agent_name)
    return run is not None and has_custom_network(run)


def _build_agent(
    env: Env, name: str, options: AlgorithmOptions, network: str | None, *, reuses_tree: bool
) -> Search | Reusing | training.RandomAgent:
    if name.lower() == "random":
        return training.RandomAgent()
    search = SearchOptions(**vars(options), run=_parse_run(name), network=network).build_search(env)
    return Reusing(search) if reuses_tree else search


def _describe_match(result: training.Match) -> dict[str, object]:
    def replace_infinity(elo: float) -> float | None:
        return elo if math.isfinite(elo) else None  # JSON has no infinity.

    report = dataclasses.asdict(result)
    report["elo"] = replace_infinity(result.elo)
    report["elo_interval"] = [replace_infinity(elo) for elo in result.elo_interval]
    return report


def _print_round_robin(result: training.RoundRobin, as_json: bool) -> None:
    if as_json:
        matches = [
            {"first": first, "second": second, **_describe_match(match)}
            for (first, second), match in result.matches.items()
        ]
        standings = [dataclasses.asdict(standing) for standing in result.standings]
        print(dumps({"standings": standings, "matches": matches}))
        return
    rows = [
        [
            standing.name,
            f"{standing.elo:+.0f}",
            "{:+.0f} to {:+.0f}".format(*standing.elo_interval),
            f"{standing.score:.1%}",
            *map(str, (standing.wins, standing.draws, standing.losses)),
        ]
        for standing in result.standings
    ]
    print_table(["Agent", "Elo", "95% interval", "Score", "Won", "Drawn", "Lost"], rows)
    _print_unfinished(sum(match.unfinished for match in result.matches.values()))


def _print_unfinished(game_count: int) -> None:
    if game_count:
        print(f"{game_count} games did not finish, and were scored by their rewards so far.")


def _print_result(agents: AgentOptions, result: training.Match) -> None:
    score_low, score_high = result.score_interval
    elo_low, elo_high = result.elo_interval
    print(
        f"{agents.first} against {agents.second}: "
        f"{result.wins} won, {result.draws} drawn, {result.losses} lost"
    )
    print(f"Score {result.score:.1%} (95% interval {score_low:.1%} to {score_high:.1%})")
    print(f"Elo {result.elo:+.0f} (95% interval {elo_low:+.0f} to {elo_high:+.0f})")
    print(f"Mean returns {result.returns[0]:+.3f} and {result.returns[1]:+.3f}")
    _print_unfinished(result.unfinished)
