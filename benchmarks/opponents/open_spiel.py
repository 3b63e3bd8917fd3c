"""OpenSpiel's C++ MCTS bot as an `Opponent`. OpenSpiel numbers Othello's actions as pgx does."""

import time
from collections.abc import Sequence

import numpy as np

from benchmarks.opponents.othello import PASS_ACTION, OpponentError, TimedAction
from benchmarks.timing import import_peer

# The defaults of OpenSpiel's own example, `open_spiel/python/examples/mcts.py`.
_EXPLORATION_CONSTANT = 2.0
_ROLLOUT_COUNT = 1
_MAX_MEMORY_MEGABYTES = 1000


class OpenSpielOpponent:
    """UCT with random rollouts and the solver.

    Args:
        num_simulations: The simulations for each move.

    Raises:
        OpponentError: If OpenSpiel is not installed.
    """

    def __init__(self, num_simulations: int) -> None:
        pyspiel = import_peer("pyspiel")
        if pyspiel is None:
            raise OpponentError("OpenSpiel is not installed; run `pip install open_spiel`")
        self.name = f"OpenSpiel MCTS, {num_simulations:,} simulations"
        self._pyspiel = pyspiel
        self._game = pyspiel.load_game("othello")
        self._num_simulations = num_simulations

    def get_legal_squares(self, history: Sequence[int]) -> set[int]:
        """See `Opponent`."""
        return set(self._replay_game(history).legal_actions()) - {PASS_ACTION}

    def select_action(self, history: Sequence[int], seed: int) -> TimedAction:
        """See `Opponent`."""
        state = self._replay_game(history)
        bot = self._pyspiel.MCTSBot(
            self._game,
            self._pyspiel.RandomRolloutEvaluator(_ROLLOUT_COUNT, seed),
            uct_c=_EXPLORATION_CONSTANT,
            max_simulations=self._num_simulations,
            max_memory_mb=_MAX_MEMORY_MEGABYTES,
            solve=True,
            seed=seed,
            verbose=False,
        )
        start_time = time.perf_counter()
        action = bot.step(state)
        return TimedAction(action, time.perf_counter() - start_time)

    def get_outcome(self, history: Sequence[int]) -> int | None:
        """See `Opponent`."""
        state = self._replay_game(history)
        return int(np.sign(state.returns()[0])) if state.is_terminal() else None

    def close(self) -> None:
        """See `Opponent`."""

    def _replay_game(self, history: Sequence[int]):  # Returns a `pyspiel.State`.
        state = self._game.new_initial_state()
        for action in history:
            # If neither player can move, OpenSpiel ends the game at once, and pgx after two passes.
            if not (state.is_terminal() and action == PASS_ACTION):
                state.apply_action(action)
        return state
