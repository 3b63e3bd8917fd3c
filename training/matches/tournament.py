"""A round robin: a match between each pair of agents, and one table of ratings."""

import dataclasses
import itertools
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

import jmcts
from jmcts.planning.agents import Agent, wrap_agent
from jmcts.training.evaluation import Match, compute_opening_scores, play_games, summarize_games
from jmcts.training.matches.ratings import fit_ratings
from jmcts.utils.validation import validate_key


@dataclasses.dataclass(frozen=True)
class Standing:
    """One agent's results in a round robin.

    Attributes:
        name: The agent's name.
        elo: Its rating. The mean rating of all agents is 0.
        elo_interval: The lower and upper bound of `elo`, with 95% confidence.
        score: Its mean score over all opponents, with 1 for a win and 0.5 for a draw.
        wins: Comparisons that it won, counted as in `Match`.
        draws: Comparisons with equal returns.
        losses: Comparisons that it lost.
    """

    name: str
    elo: float
    elo_interval: tuple[float, float]
    score: float
    wins: int
    draws: int
    losses: int


@dataclasses.dataclass(frozen=True)
class RoundRobin:
    """The results of a round robin.

    Attributes:
        standings: One for each agent, with the highest rating first.
        matches: The match of each pair of names, which are in the order that they were given in.
    """

    standings: tuple[Standing, ...]
    matches: dict[tuple[str, str], Match]


def round_robin(
    key: Array,
    env: jmcts.Env,
    agents: Mapping[str, Agent],
    *,
    num_games: int = 200,
    max_opening_moves: int = 4,
    max_steps: int = 1000,
    mesh: Mesh | None = None,
) -> RoundRobin:
    """Plays a `match` between each pair of agents, and fits one Elo rating to each agent.

    Each pair has its own openings. The ratings are those of the Bradley-Terry model, with a weak
    prior that keeps them finite.

    Args:
        key: A PRNG key.
        env: The env.
        agents: At least two agents as for `match`, by name.
        num_games: The number of games of each pair, rounded up as in `match`.
        max_opening_moves: The maximum number of random moves in an opening.
        max_steps: The number of moves after which a game is truncated.
        mesh: Devices to shard the openings over.

    Returns:
        The table and the matches.

    Raises:
        TypeError: If `agents` is not a mapping from names to agents.
        ValueError: If there are fewer than two agents, or as in `match`.
    """
    if not isinstance(agents, Mapping):
        raise TypeError(f"agents must map names to agents, got a {type(agents).__name__}")
    if len(agents) < 2:
        raise ValueError(f"agents must have at least 2 entries, got {len(agents)}")
    for name, agent in agents.items():
        wrap_agent(f"agents[{name!r}]", agent)
    names = list(agents)
    pairs = list(itertools.combinations(range(len(names)), 2))
    keys = jax.random.split(validate_key("key", key), len(pairs))
    matches = {}
    opening_scores = {}
    for match_key, (first_index, second_index) in zip(keys, pairs, strict=True):
        first = names[first_index]
        second = names[second_index]
        returns, is_finished = play_games(
            match_key,
            env,
            agents[first],
            agents[second],
            num_games=num_games,
            max_opening_moves=max_opening_moves,
            max_steps=max_steps,
            mesh=mesh,
        )
        try:
            matches[first, second] = summarize_games(returns, is_finished)
        except ValueError as error:
            raise ValueError(f"in the match of {first} against {second}, {error}") from error
        opening_scores[first_index, second_index] = compute_opening_scores(returns)

    outcome_counts = {name: np.zeros(3, int) for name in names}
    for (first, second), match in matches.items():
        outcome_counts[first] += match.wins, match.draws, match.losses
        outcome_counts[second] += match.losses, match.draws, match.wins
    standings = []
    for name, rating in zip(names, fit_ratings(opening_scores), strict=True):
        wins, draws, losses = outcome_counts[name].tolist()
        score = (wins + draws / 2) / (wins + draws + losses)
        standings.append(Standing(name, rating.elo, rating.interval, score, wins, draws, losses))
    return RoundRobin(tuple(sorted(standings, key=lambda standing: -standing.elo)), matches)
