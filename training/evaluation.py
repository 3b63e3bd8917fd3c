"""Batched matches between two agents, with confidence intervals and Elo ratings."""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

import jmcts
from jmcts.backend import sharding
from jmcts.backend.compilation import jit_search
from jmcts.core.env import CheckedEnv, State
from jmcts.planning import agents, episodes
from jmcts.planning.code_versions import CodeVersion
from jmcts.planning.user_code import get_episode_code_version
from jmcts.training.self_play import openings
from jmcts.utils.pytrees import PyTree
from jmcts.utils.validation import validate_int, validate_key

Z_SCORE = 1.96  # for 95% confidence
MAX_SCORE_VARIANCE = 0.25  # of a variable between 0 and 1
_MAX_GAMES = 2**20


@dataclasses.dataclass(frozen=True)
class Match:
    """The first agent's results against the second. Intervals have 95% confidence.

    In each game the first agent is compared with each opponent: a higher return is a win, and an
    equal one a draw. In a one-player env, the comparison is between the two agents' episodes with
    the same initial state and the same random keys for the env.

    Attributes:
        wins: Comparisons that the first agent won.
        draws: Comparisons with equal returns.
        losses: Comparisons that the first agent lost.
        unfinished: Games truncated at `max_steps`, which are scored on their rewards so far.
        score: The mean score, with 1 for a win and 0.5 for a draw.
        score_interval: The lower and upper bound of `score`.
        elo: The rating difference that `score` implies; infinite if `score` is 0 or 1.
        elo_interval: The lower and upper bound of `elo`.
        returns: The mean discounted returns of the first and the second agent.
    """

    wins: int
    draws: int
    losses: int
    unfinished: int
    score: float
    score_interval: tuple[float, float]
    elo: float
    elo_interval: tuple[float, float]
    returns: tuple[float, float]


class ScoreEstimate(NamedTuple):
    """A mean score with the bounds of its 95% confidence interval."""

    mean: float
    lower: float
    upper: float


def match(
    key: Array,
    env: jmcts.Env,
    first: agents.Agent,
    second: agents.Agent,
    *,
    num_games: int = 200,
    max_opening_moves: int = 4,
    max_steps: int = 1000,
    mesh: Mesh | None = None,
) -> Match:
    """Plays `first` against `second` from random openings.

    Each opening is played once with `first` as each player. `second` controls all other players.

    Args:
        key: A PRNG key.
        env: The env.
        first: A search, `Reusing(search)`, or any object with `act(keys, env, states)`.
        second: Another such agent.
        num_games: The number of games. It is rounded up to a multiple of the number of players,
            or of 2 in a one-player env.
        max_opening_moves: The maximum number of random moves in an opening.
        max_steps: The number of moves after which a game is truncated.
        mesh: Devices to shard the openings over.

    Returns:
        The results of `first`.

    Raises:
        TypeError: If `first` or `second` is not an agent.
        ValueError: If a count is out of range, or an agent chooses an illegal action or meets NaN
            or infinity.
    """
    games = play_games(
        key,
        env,
        first,
        second,
        num_games=num_games,
        max_opening_moves=max_opening_moves,
        max_steps=max_steps,
        mesh=mesh,
    )
    return summarize_games(*games)


def play_games(
    key: Array,
    env: jmcts.Env,
    first: agents.Agent,
    second: agents.Agent,
    *,
    num_games: int,
    max_opening_moves: int,
    max_steps: int,
    mesh: Mesh | None,
) -> tuple[np.ndarray, np.ndarray]:
    """See `match`. Returns the arguments of `summarize_games`."""
    checked_env = CheckedEnv(env)
    agent_pair = AgentPair.create(checked_env, first, second)
    num_games = validate_int("num_games", num_games, maximum=_MAX_GAMES)
    returns, is_finished = _play_match(
        validate_key("key", key),
        checked_env,
        agent_pair,
        num_openings=math.ceil(num_games / agent_pair.games_per_opening),
        max_opening_moves=validate_int("max_opening_moves", max_opening_moves, minimum=0),
        max_steps=validate_int("max_steps", max_steps),
        mesh=mesh,
        code_version=agent_pair.get_code_version(checked_env),
    )
    return np.asarray(returns, float), np.asarray(is_finished)


def compute_elo(score: float) -> float:
    """Computes `400 * log10(score / (1 - score))`.

    Args:
        score: An expected score, from 0 to 1.

    Returns:
        The Elo rating difference, which is infinite for a score of 0 or 1.
    """
    if not 1e-9 < score < 1 - 1e-9:
        return math.copysign(math.inf, score - 0.5)
    return 400 * math.log10(score / (1 - score))


def estimate_score(opening_scores: np.ndarray) -> ScoreEstimate:
    """Computes the mean score and its Wilson interval.

    Games that share an opening are not independent, so the interval uses the effective sample size
    that the variance between openings implies.

    Args:
        opening_scores: The mean score in the games of each opening, shape [openings].

    Returns:
        The mean and its 95% confidence interval.
    """
    mean = float(opening_scores.mean())
    num_openings = len(opening_scores)
    # One pseudo-observation of maximum variance keeps the interval wide if all scores are equal.
    squared_deviations = num_openings * float(opening_scores.var()) + MAX_SCORE_VARIANCE
    variance = squared_deviations / (num_openings + 1)
    bernoulli_variance = mean * (1 - mean)
    sample_size = num_openings * max(bernoulli_variance / variance, 1)

    center = mean + Z_SCORE**2 / (2 * sample_size)
    half_width = Z_SCORE * math.sqrt(
        bernoulli_variance / sample_size + Z_SCORE**2 / (4 * sample_size**2)
    )
    denominator = 1 + Z_SCORE**2 / sample_size
    return ScoreEstimate(
        mean=mean,
        lower=max((center - half_width) / denominator, 0),
        upper=min((center + half_width) / denominator, 1),
    )


def summarize_games(returns: np.ndarray, is_finished: np.ndarray) -> Match:
    """Scores the games of an `AgentPair`.

    Args:
        returns: Each player's return, shape [openings, games, P].
        is_finished: Whether each game reached a terminal state, shape [openings, games].

    Returns:
        The results of the first agent.

    Raises:
        ValueError: If a return is not finite.
    """
    if not np.isfinite(returns).all():
        raise ValueError("an agent gave no legal move, or met NaN or infinity")
    first_returns, second_returns = _split_returns(returns)
    outcomes = np.sign(first_returns - second_returns)
    score = estimate_score(compute_opening_scores(returns))
    return Match(
        wins=int((outcomes > 0).sum()),
        draws=int((outcomes == 0).sum()),
        losses=int((outcomes < 0).sum()),
        unfinished=int((~is_finished).sum()),
        score=score.mean,
        score_interval=(score.lower, score.upper),
        elo=compute_elo(score.mean),
        elo_interval=(compute_elo(score.lower), compute_elo(score.upper)),
        returns=(float(first_returns.mean()), float(second_returns.mean())),
    )


def compute_opening_scores(returns: np.ndarray) -> np.ndarray:
    """Computes the first agent's mean score in the games of each opening.

    Args:
        returns: As for `summarize_games`.

    Returns:
        Scores from 0 to 1, shape [openings].
    """
    first_returns, second_returns = _split_returns(returns)
    return (np.sign(first_returns - second_returns).mean((1, 2)) + 1) / 2


def _split_returns(returns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns those of the first agent, and those that each is compared with."""
    num_players = returns.shape[-1]
    if num_players == 1:
        return returns[:, :1], returns[:, 1:]
    # In game `i` of an opening, the first agent is player `i`.
    first_mask = np.eye(num_players, dtype=bool)
    second_returns = returns[:, ~first_mask].reshape(-1, num_players, num_players - 1)
    return returns[:, first_mask, None], second_returns


@jmcts.part
class AgentPair:
    """Two agents as one `StatefulAgent`, whose state is the pair of their states.

    The games of an opening are adjacent in the batch. In game `i` of them, `first` is player `i`.
    """

    first: agents.StatefulAgent
    second: agents.StatefulAgent
    games_per_opening: int = jmcts.static()

    @classmethod
    def create(cls, env: jmcts.Env, first: agents.Agent, second: agents.Agent) -> Self:
        """Pairs two agents.

        Args:
            env: Determines the number of games for each opening.
            first: The agent whose results are reported.
            second: Its opponent.

        Returns:
            The pair.

        Raises:
            TypeError: If `first` or `second` is not an agent.
        """
        return cls(
            first=agents.wrap_agent("first", first),
            second=agents.wrap_agent("second", second),
            games_per_opening=max(env.num_players, 2),
        )

    def get_code_version(self, env: CheckedEnv) -> CodeVersion | None:
        """Identifies what the env and both agents compute now.

        Args:
            env: The env.

        Returns:
            A static argument that keeps a compiled match from outliving the user's code.
        """
        return get_episode_code_version(env, [self.first, self.second])

    def init_state(self, states: State) -> tuple[PyTree, PyTree]:
        """See `StatefulAgent`."""
        return self.first.init_state(states), self.second.init_state(states)

    def select_actions(
        self,
        keys: Array,
        env: jmcts.Env,
        states: State,
        agent_state: tuple[PyTree, PyTree],
        active_mask: Array,
    ) -> agents.AgentOutput:
        """See `StatefulAgent`."""
        first_state, second_state = agent_state
        first_player_index = jnp.arange(len(keys)) % self.games_per_opening
        is_first_turn = jax.vmap(env.player)(states) == first_player_index
        # The games of an opening share the env's random keys, but not those of the agents.
        keys = jmcts.Stream.of(keys).fold(first_player_index).key()
        first_output = self.first.select_actions(
            keys, env, states, first_state, active_mask & is_first_turn
        )
        second_output = self.second.select_actions(
            keys, env, states, second_state, active_mask & ~is_first_turn
        )
        return agents.AgentOutput(
            actions=jnp.where(is_first_turn, first_output.actions, second_output.actions),
            status=first_output.status | second_output.status,
            agent_state=(first_output.agent_state, second_output.agent_state),
        )

    def update_state(
        self, agent_state: tuple[PyTree, PyTree], actions: Array, states: State
    ) -> tuple[PyTree, PyTree]:
        """See `StatefulAgent`."""
        first_state, second_state = agent_state
        return (
            self.first.update_state(first_state, actions, states),
            self.second.update_state(second_state, actions, states),
        )


@jit_search(
    static_argnames=("num_openings", "max_opening_moves", "max_steps", "mesh", "code_version")
)
def _play_match(
    key: Array,
    env: CheckedEnv,
    agent_pair: AgentPair,
    *,
    num_openings: int,
    max_opening_moves: int,
    max_steps: int,
    mesh: Mesh | None,
    code_version: CodeVersion | None,  # only a part of the cache key
) -> tuple[Array, Array]:
    """Returns the returns [openings, games, P] and the termination flags [openings, games]."""

    def play_openings(
        replicated: tuple[CheckedEnv, AgentPair], keys: Array, opening_states: State
    ) -> tuple[Array, Array]:
        env, agent_pair = replicated
        games_shape = (len(keys), agent_pair.games_per_opening)
        opening_indices = jnp.arange(math.prod(games_shape)) // agent_pair.games_per_opening
        states = jax.tree.map(lambda leaf: leaf[opening_indices], opening_states)
        games, _ = episodes.play_episodes(env, agent_pair, keys[opening_indices], states, max_steps)
        return games.returns.reshape(*games_shape, -1), games.finished.reshape(games_shape)

    opening_key, games_key = jax.random.split(key)
    opening_states = openings(env.env, opening_key, num_openings, max_opening_moves)
    keys = jax.random.split(games_key, num_openings)
    return sharding.shard_batch(play_openings, mesh)((env, agent_pair), keys, opening_states)
