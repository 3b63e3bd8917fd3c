"""Pig: a dice game with chance, consecutive moves by one player, and any number of players."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jmcts import Step, Stream, part, static
from jmcts.envs.transitions import compute_win_rewards, finalize_step
from jmcts.utils.validation import validate_field, validate_int

ROLL = 0
HOLD = 1


class PigState(NamedTuple):
    """The state of a `Pig` game.

    Attributes:
        scores: Each player's points from completed turns, shape [P].
        at_risk: The turn total: the points rolled in the current turn, shape [].
        player: The current player's id, shape [].
        over: Whether the game has ended, shape [].
    """

    scores: Array
    at_risk: Array
    player: Array
    over: Array


@part
class Pig:
    """Roll a die (action 0) one or more times, then hold (action 1) to score the turn total.

    Rolling a 1 ends the turn with no points. The first player whose score plus turn total reaches
    `target` gets a reward of 1, and the others share -1.

    Attributes:
        num_players: P, from 2 to 64.
        target: The number of points that wins.

    Raises:
        TypeError: If an option is not an int.
        ValueError: If an option is out of bounds.
    """

    num_players: int = static(default=2)
    target: int = static(default=100)

    num_actions = 2
    action_names = ("roll", "hold")

    def __post_init__(self) -> None:
        validate_field(self, validate_int, "num_players", minimum=2, maximum=64)
        validate_field(self, validate_int, "target")

    def init(self, key: Array) -> PigState:
        """Creates the initial state.

        Args:
            key: Unused.

        Returns:
            A state with no points, and player 0 to move.
        """
        return PigState(
            scores=jnp.zeros(self.num_players, jnp.int32),
            at_risk=jnp.int32(0),
            player=jnp.int32(0),
            over=jnp.bool_(False),
        )

    def step(self, key: Array, state: PigState, action: Array) -> Step:
        """Rolls or holds.

        Args:
            key: The PRNG key of the die.
            state: The current state.
            action: 0 to roll or 1 to hold, shape [].

        Returns:
            The next state, the rewards [P] and the discount [].
        """
        die = (Stream.of(key).bits() % 6).astype(jnp.int32) + 1
        is_current_player = jnp.arange(self.num_players, dtype=jnp.int32) == state.player
        is_continuing = (action == ROLL) & (die > 1)
        turn_total = jnp.where(is_continuing, state.at_risk + die, 0)
        scores = state.scores + jnp.where(is_current_player & (action == HOLD), state.at_risk, 0)
        has_won = (is_current_player & (scores + turn_total >= self.target)).any()
        next_player = jnp.where(is_continuing, state.player, (state.player + 1) % self.num_players)
        is_legal = (action == ROLL) | ((action == HOLD) & (state.at_risk > 0))
        next_state = PigState(scores, at_risk=turn_total, player=next_player, over=has_won)
        rewards = compute_win_rewards(state.player, has_won, self.num_players)
        return finalize_step(state, is_legal, next_state, rewards)

    def legal_actions(self, state: PigState) -> Array:
        """Computes which actions are legal.

        Args:
            state: The current state.

        Returns:
            A bool mask, shape [2]. Holding is legal only after a roll in this turn.
        """
        return jnp.stack([~state.over, ~state.over & (state.at_risk > 0)])

    def player(self, state: PigState) -> Array:
        """Returns the current player.

        Args:
            state: The current state.

        Returns:
            The player's id, shape [].
        """
        return state.player

    def is_terminal(self, state: PigState) -> Array:
        """Tests whether the episode has ended.

        Args:
            state: The current state.

        Returns:
            A bool, shape [].
        """
        return state.over

    def observe(self, state: PigState) -> Array:
        """Computes a network's input.

        Args:
            state: The current state.

        Returns:
            Fractions of `target`, shape [P + 1]: the scores, starting with the current player's,
            and then the turn total.
        """
        player_ids = (
            jnp.arange(self.num_players, dtype=jnp.int32) + state.player
        ) % self.num_players
        return jnp.append(state.scores[player_ids], state.at_risk).astype(jnp.float32) / self.target

    def render(self, state: PigState) -> str:
        """Formats a state as text.

        Args:
            state: A concrete state.

        Returns:
            One line with the scores, the target and the turn total.
        """
        scores = " ".join(map(str, state.scores.tolist()))
        return f"scores: {scores} of {self.target}; at risk: {state.at_risk}"
