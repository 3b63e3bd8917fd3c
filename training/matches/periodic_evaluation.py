"""The matches that measure a run's progress, limited to a small share of its time."""

import concurrent.futures
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

import jmcts
from jmcts.planning.agents import StatefulAgent
from jmcts.training.adapters.network import NetworkEvaluator, Weights
from jmcts.training.config import Config
from jmcts.training.evaluation import compute_opening_scores, summarize_games
from jmcts.training.matches.opponents import build_network_search
from jmcts.training.matches.rating_history import RatingHistory
from jmcts.training.matches.timed_match import GameResults, MatchAgent, TimedMatch
from jmcts.training.metrics import MetricsRow
from jmcts.training.timing import ActivityTimer

# Shares of the run's time. With that of checkpoints, they leave room for the last one below 5%.
_RATING_SHARE = 0.022
_OPPONENTS_SHARE = 0.01
# No agent is traced after this share of a time budget: training needs the rest.
_MAX_STARTUP_SHARE = 1 / 3
# What a match may take beyond its share, where the length of the run is unknown.
_GRACE_SECONDS = 10.0
# Of a time budget, for the last evaluation under an explicit interval.
_MAX_RESERVED_SHARE = 0.25
_DURATION_MARGIN = 1.5  # Games get longer as the network learns.

# A young network improves fastest, and a one-sided match measures little.
_MIN_SPACING_SECONDS = 1.0
_SPACING_SECONDS = 10.0
_EARLY_SPACING_SHARE = 0.5  # of the training time so far, until that gives `_SPACING_SECONDS`
_LATE_SPACING_SHARE = 0.05

_MIN_SIMULATIONS = 2  # the fewest with which the value head affects the move
_MAX_BATCHES = 8  # of one match
_MIN_MATCHES_PER_OPPONENT = 3  # that its simulation budget must leave time for
_BEATEN_SCORE = 0.95
_BEATEN_MATCH_COUNT = 2

_logger = logging.getLogger("jmcts")


@dataclasses.dataclass
class _Series:
    """The matches against one opponent, or against the run's earlier networks."""

    name: str
    share: float  # of the run's time
    opponent: MatchAgent
    simulation_budget: int | None  # None until it has been chosen
    metric_suffix: str = ""
    spent_seconds: float = 0.0
    batch_seconds: float = 0.0  # expected; 0 until one has been tried
    match_seconds: float = 0.0  # of the latest match, with all its batches
    beaten_count: int = 0  # of consecutive matches with at least `_BEATEN_SCORE`
    has_result: bool = False


class PeriodicEvaluation:
    """Rates the current network against earlier ones, and plays it against each opponent.

    Each series of matches has its own share of the time, so a slow one does not block the others.
    Nothing is played before `prepare`.

    Args:
        env: The env.
        config: Supplies the simulation budget, and the length at which a game is truncated.
        opponents: The result of `build_opponents`. If it is empty, there are no matches.
        timer: Counts the waits for compilation, and has the time from which the shares count.
        deadline: The value of `time.monotonic` at which the time budget ends, or infinity.
        has_explicit_interval: Whether each evaluation plays all matches, whatever their share.
    """

    def __init__(
        self,
        env: jmcts.Env,
        config: Config,
        opponents: Mapping[str, StatefulAgent],
        *,
        timer: ActivityTimer,
        deadline: float,
        has_explicit_interval: bool,
    ) -> None:
        self._env = env
        self._config = config
        self._opponents = opponents
        self._timer = timer
        self._start_time = timer.start_time
        self._deadline = deadline
        self._has_explicit_interval = has_explicit_interval
        self._series: list[_Series] = []  # The first is the rating.
        self._round_count = config.max_episode_steps  # of the latest batch
        self._training_start_time = math.inf
        self._last_evaluation_time = -math.inf

    def prepare(
        self,
        run_directory: Path,
        iteration: int,
        evaluator: NetworkEvaluator,
        rows: Sequence[MetricsRow],
    ) -> None:
        """Traces the matches for which there is time. They compile in the background.

        Args:
            run_directory: The locked run directory.
            iteration: The iteration that the run starts or resumes from.
            evaluator: The network after `iteration`.
            rows: The metrics so far, whose simulation budgets are kept.
        """

        def has_time() -> bool:
            available_seconds = self._deadline - self._start_time
            is_early = time.monotonic() - self._start_time < _MAX_STARTUP_SHARE * available_seconds
            return is_early or self._has_explicit_interval

        if not self._opponents or not has_time():
            return
        config = self._config
        self._history = RatingHistory(run_directory, iteration, evaluator.params)
        self._match = TimedMatch(self._env, config.max_episode_steps)
        self._network = self._match.add_agent(build_network_search(self._env, config, evaluator))
        rating_budget = config.num_simulations
        if config.head != "value":  # Without a prior, a search must try the actions itself.
            rating_budget = min(rating_budget, _MIN_SIMULATIONS)
        self._series = [_Series("earlier networks", _RATING_SHARE, self._network, rating_budget)]
        logged = {name: value for row in rows for name, value in row.items()}
        for index, (name, agent) in enumerate(self._opponents.items()):
            if not has_time():
                break
            suffix = f"_{name}" if index else ""
            budget = logged.get(f"simulations{suffix}")
            series = _Series(
                name,
                _OPPONENTS_SHARE / len(self._opponents),
                self._match.add_agent(agent),
                simulation_budget=int(budget) if budget else None,
                metric_suffix=suffix,
            )
            self._series.append(series)

    def start_schedule(self) -> None:
        """Marks the start of training, from which the default spacing counts."""
        self._training_start_time = time.monotonic()
        self._last_evaluation_time = self._training_start_time

    def is_due(self) -> bool:
        """Returns whether the default schedule has an evaluation now."""
        current_time = time.monotonic()
        training_seconds = current_time - self._training_start_time
        spacing = max(
            _MIN_SPACING_SECONDS,
            min(_EARLY_SPACING_SHARE * training_seconds, _SPACING_SECONDS),
            _LATE_SPACING_SHARE * training_seconds,
        )
        if current_time - self._last_evaluation_time < spacing:
            return False
        return any(self._is_match_due(series) for series in self._series)

    def estimate_final_seconds(self) -> float:
        """Returns the time to reserve for the evaluation at the end of a time budget."""
        if math.isinf(self._deadline):
            return 0.0
        return sum(map(self._estimate_final_match, self._series))

    def evaluate(
        self, iteration: int, weights: Weights, *, is_final: bool, is_cancelled: Callable[[], bool]
    ) -> MetricsRow:
        """Plays the matches for which there is time.

        Args:
            iteration: The number of completed iterations.
            weights: The current network.
            is_final: Whether no later evaluation needs a share of the time.
            is_cancelled: Called between moves.

        Returns:
            `elo`, `elo_lower` and `elo_upper`; `score`, `mean_return` and `simulations` for the
            first opponent, and the same with the suffix `_NAME` for each other one. A match that
            did not finish has none. With one player, `mean_return` is that of the rating match.

        Raises:
            ValueError: If an agent chooses an illegal action or meets NaN or infinity.
        """
        metrics: MetricsRow = {}
        for series in self._series:
            is_required = is_final or self._has_explicit_interval
            if is_cancelled() or not (is_required or self._is_match_due(series)):
                continue
            if not self._wait_for_compilation(series, is_cancelled):
                continue
            start_time = time.monotonic()
            limits = _Limits(
                end_time=start_time + self._compute_timeout(series, is_final=is_final),
                repeat_end_time=start_time + self._compute_repeat_seconds(series, is_final),
                is_cancelled=is_cancelled,
            )
            if series is self._series[0]:
                metrics |= self._rate_network(series, iteration, weights, limits)
            else:
                metrics |= self._play_opponent(series, iteration, weights, limits)
            series.spent_seconds += time.monotonic() - start_time
        self._last_evaluation_time = time.monotonic()
        if is_final and not is_cancelled():
            self._warn_of_missing_scores()
        return metrics

    def close(self) -> None:
        """Cancels the compilations that have not started, as the process would wait for them."""
        for series in self._series:
            for compilation in self._list_compilations(series):
                compilation.cancel()

    def _rate_network(
        self, series: _Series, iteration: int, weights: Weights, limits: "_Limits"
    ) -> MetricsRow:
        opponent = self._history.select_opponent()
        first = self._network.replace_weights(weights)
        second = self._network.replace_weights(opponent.weights)
        games = self._play_match(series, first, second, iteration, limits)
        if games is None:
            return {}
        result = summarize_games(games.returns, games.is_finished)
        scores = compute_opening_scores(games.returns)
        rating = self._history.add_network(iteration, weights, opponent, scores)
        lower, upper = rating.interval
        metrics = {"elo": rating.elo, "elo_lower": lower, "elo_upper": upper}
        if self._env.num_players == 1:
            metrics["mean_return"] = result.returns[0]
        return metrics

    def _play_opponent(
        self, series: _Series, iteration: int, weights: Weights, limits: "_Limits"
    ) -> MetricsRow:
        network = self._network.replace_weights(weights)
        if series.simulation_budget is None:
            series.simulation_budget = self._choose_simulation_budget(series, network, limits)
        games = self._play_match(series, network, series.opponent, iteration, limits)
        if games is None:
            return {}
        result = summarize_games(games.returns, games.is_finished)
        series.beaten_count = series.beaten_count + 1 if result.score >= _BEATEN_SCORE else 0
        metrics = {"score": result.score, "simulations": series.simulation_budget}
        # One curve must not mix simulation budgets.
        if series.metric_suffix or self._env.num_players > 1:
            metrics["mean_return"] = result.returns[0]
        return {name + series.metric_suffix: value for name, value in metrics.items()}

    def _choose_simulation_budget(
        self, series: _Series, network: MatchAgent, limits: "_Limits"
    ) -> int:
        """Returns that of self-play, or the largest power of 2 with which a few matches fit."""

        def predict_batch_seconds(budget: int) -> float:
            pair = (network.limit_simulations(budget), series.opponent.limit_simulations(budget))
            return self._round_count * self._match.measure_round(*pair)

        max_budget = self._config.num_simulations
        budget = min(_MIN_SIMULATIONS, max_budget)
        predict_batch_seconds(budget)  # A program's first call is slower.
        batch_seconds = predict_batch_seconds(budget)
        # Fewer simulations do not help if the time goes elsewhere, as into a user's agent.
        max_seconds = max(
            self._compute_allowance(series) / _MIN_MATCHES_PER_OPPONENT, 1.5 * batch_seconds
        )
        while budget < max_budget and not limits.is_cancelled():
            larger_budget = min(2 * budget, max_budget)
            seconds = predict_batch_seconds(larger_budget)
            if seconds > max_seconds:
                break
            budget = larger_budget
            batch_seconds = seconds
        # The first round is the slowest: all games are active, and rollouts are longest.
        series.batch_seconds = batch_seconds / 2
        return budget

    def _play_match(
        self,
        series: _Series,
        first: MatchAgent,
        second: MatchAgent,
        iteration: int,
        limits: "_Limits",
    ) -> GameResults | None:
        """Plays one batch if it is expected to fit, and more of them if there is time to spare."""
        assert series.simulation_budget is not None
        first = first.limit_simulations(series.simulation_budget)
        second = second.limit_simulations(series.simulation_budget)
        match_start_time = time.monotonic()
        batches: list[GameResults] = []
        for batch_index in range(_MAX_BATCHES):
            start_time = time.monotonic()
            end_time = min(limits.end_time, limits.repeat_end_time if batches else math.inf)
            if start_time + series.batch_seconds > end_time:
                break
            timeout = limits.end_time - start_time
            games = self._match.play(
                first,
                second,
                seed=iteration * _MAX_BATCHES + batch_index,
                timeout=timeout,
                is_cancelled=limits.is_cancelled,
            )
            if games is None:
                if not batches:  # The next attempt waits until it can have twice the time.
                    series.batch_seconds = 2 * timeout
                break
            batches.append(games)
            series.batch_seconds = time.monotonic() - start_time
            series.match_seconds = time.monotonic() - match_start_time
            series.has_result = True
            self._round_count = games.round_count
        if not batches:
            return None
        return GameResults(
            np.concatenate([games.returns for games in batches]),
            np.concatenate([games.is_finished for games in batches]),
            self._round_count,
        )

    def _compute_credit(self, series: _Series, end_time: float) -> float:
        """Returns what is left of the series' share of the time until `end_time`."""
        return series.share * (end_time - self._start_time) - series.spent_seconds

    def _compute_allowance(self, series: _Series) -> float:
        """Returns the time that the rest of the series can count on."""
        if math.isinf(self._deadline):
            return self._compute_credit(series, time.monotonic()) + _GRACE_SECONDS
        return self._compute_credit(series, self._deadline)

    def _compute_final_allowance(self, series: _Series) -> float:
        """The last result matters most, so a slower match than expected does not lose it."""
        return max(self._compute_allowance(series), 2 * series.match_seconds)

    def _compute_timeout(self, series: _Series, *, is_final: bool) -> float:
        remaining_seconds = self._deadline - time.monotonic()
        if self._has_explicit_interval:
            return remaining_seconds
        timeout = self._compute_allowance(series)
        if is_final:
            timeout = self._compute_final_allowance(series)
        else:
            timeout = max(timeout - _DURATION_MARGIN * series.batch_seconds, timeout / 2)
        return min(timeout, remaining_seconds)

    def _compute_repeat_seconds(self, series: _Series, is_final: bool) -> float:
        """Returns the time within which further batches must end."""
        credit = self._compute_credit(series, time.monotonic())
        if is_final:
            return min(credit, _DURATION_MARGIN * series.match_seconds)
        # Saved-up credit goes into more evaluations, and not into longer ones.
        run_seconds = time.monotonic() - self._start_time
        interval_seconds = series.share * max(_SPACING_SECONDS, _LATE_SPACING_SHARE * run_seconds)
        return min(credit - _DURATION_MARGIN * series.batch_seconds, interval_seconds)

    def _is_match_due(self, series: _Series) -> bool:
        """Returns whether a match fits the series' share now, and leaves time for the final one."""
        return (
            series.beaten_count < _BEATEN_MATCH_COUNT
            and self._compute_credit(series, time.monotonic()) >= series.batch_seconds
            and self._compute_allowance(series) >= (1 + _DURATION_MARGIN) * series.batch_seconds
            and all(compilation.done() for compilation in self._list_compilations(series))
        )

    def _estimate_final_match(self, series: _Series) -> float:
        limit = self._compute_final_allowance(series)
        expected_seconds = _DURATION_MARGIN * (series.match_seconds or series.batch_seconds)
        if self._has_explicit_interval and expected_seconds:
            limit = _MAX_RESERVED_SHARE * (self._deadline - self._start_time) / len(self._series)
        if series.batch_seconds > limit:
            return 0.0
        return min(expected_seconds or limit, limit)

    def _list_compilations(self, series: _Series) -> list[concurrent.futures.Future]:
        parts = (self._match, self._network, series.opponent)
        return [compilation for part in parts for compilation in part.compilations]

    def _wait_for_compilation(self, series: _Series, is_cancelled: Callable[[], bool]) -> bool:
        """Returns whether the series' programs were compiled before the deadline."""
        with self._timer.measure("compilation"):
            while concurrent.futures.wait(self._list_compilations(series), timeout=0.05).not_done:
                if is_cancelled() or time.monotonic() >= self._deadline:
                    return False
        return True

    def _warn_of_missing_scores(self) -> None:
        scored_names = {series.name for series in self._series[1:] if series.has_result}
        if names := [name for name in self._opponents if name not in scored_names]:
            _logger.warning(
                "no score was logged against %s: a match needs more than its share of the run's "
                "time. A longer run, or evaluate_seconds (--evaluate-seconds), gives one",
                ", ".join(names),
            )


@dataclasses.dataclass(frozen=True)
class _Limits:
    """When one match stops, as values of `time.monotonic`."""

    end_time: float
    repeat_end_time: float  # for every batch but the first
    is_cancelled: Callable[[], bool]
