"""The `opponents` option of `train`."""

import os
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

import jmcts
from jmcts.planning.agents import Agent, RandomAgent, StatefulAgent, wrap_agent
from jmcts.training.adapters.network import Module
from jmcts.training.config import Config
from jmcts.training.loading import has_custom_network, load
from jmcts.training.matches.timed_match import BudgetedSearch

# "uct", "random", a run as for `load`, or an agent as for `match`.
Opponent: TypeAlias = str | os.PathLike[str] | Agent
Opponents: TypeAlias = Opponent | Iterable[Opponent] | Mapping[str, Opponent]


def build_opponents(
    env: jmcts.Env, config: Config, opponents: Opponents, network: Module | None
) -> dict[str, StatefulAgent]:
    """Builds the agents for the `opponents` option of `train`.

    Args:
        env: The env.
        config: Supplies the maximum simulation budget of an opponent given as a string or a path.
        opponents: One opponent, several, or a mapping from names to opponents.
        network: The module for any run among them that was trained with a custom network.

    Returns:
        The agents by name. An unnamed agent is named by its class.

    Raises:
        TypeError: If an opponent is neither a string, a path nor an agent.
        ValueError: If two opponents have the same name, or a run cannot be loaded for `env`.
    """
    if not isinstance(opponents, Mapping):
        is_single = isinstance(opponents, str) or not isinstance(opponents, Iterable)
        opponent_list: list = [opponents] if is_single else list(opponents)  # type: ignore[arg-type]
        names = [
            str(opponent) if isinstance(opponent, str | os.PathLike) else type(opponent).__name__
            for opponent in opponent_list
        ]
        if len(set(names)) < len(names):
            raise ValueError(f"opponents must have distinct names, got {names}; pass a dictionary")
        opponents = dict(zip(names, opponent_list, strict=True))
    return {
        name: _build_opponent(env, config, opponent, network)
        for name, opponent in opponents.items()
    }


def build_network_search(
    env: jmcts.Env, config: Config, evaluator: jmcts.Evaluator
) -> BudgetedSearch:
    """Builds the search with which a network plays in a run's matches.

    Args:
        env: The env.
        config: Supplies the maximum simulation budget.
        evaluator: The network.

    Returns:
        Gumbel search with no exploration noise.
    """
    search = jmcts.MCTS(
        env, rule=jmcts.Gumbel(), evaluator=evaluator, num_simulations=config.num_simulations
    )
    return BudgetedSearch(search, np.int32(config.num_simulations))


def _build_opponent(
    env: jmcts.Env, config: Config, opponent: Opponent, network: Module | None
) -> StatefulAgent:
    if not isinstance(opponent, str | os.PathLike):
        return wrap_agent("an opponent", opponent)
    if str(opponent).lower() == "uct":
        search = jmcts.MCTS(env, num_simulations=config.num_simulations)
        return BudgetedSearch(search, np.int32(config.num_simulations))
    if str(opponent).lower() == "random":
        return wrap_agent("an opponent", RandomAgent())
    evaluator = load(opponent, env=env, network=network if has_custom_network(opponent) else None)
    return build_network_search(env, config, evaluator)
