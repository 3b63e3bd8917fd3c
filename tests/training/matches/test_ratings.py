"""The rating fit, against known ratings."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jmcts
from jmcts import training
from jmcts.training.adapters.network import Weights
from jmcts.training.matches.rating_history import RatingHistory
from jmcts.training.matches.ratings import fit_ratings
from tests.games import KEY


def compute_win_probability(elo_difference):
    return 1 / (1 + 10 ** (-elo_difference / 400))


def sample_scores(rng, elo_difference, opening_count, *, independent_games=2):
    """With `independent_games=1`, the two games of an opening always have the same result."""
    wins = rng.binomial(independent_games, compute_win_probability(elo_difference), opening_count)
    return wins / independent_games


def sample_round_robin(rng, elos, opening_count, **options):
    return {
        (first, second): sample_scores(rng, elos[first] - elos[second], opening_count, **options)
        for first, second in itertools.combinations(range(len(elos)), 2)
    }


def test_the_fit_maximizes_the_likelihood():
    scores = sample_round_robin(np.random.default_rng(0), [0, 150, -100, 400], 5000)

    def compute_loss(free_elos):
        elos = [0, *free_elos]
        return -sum(
            values.sum() * math.log(compute_win_probability(elos[first] - elos[second]))
            + (1 - values).sum() * math.log(compute_win_probability(elos[second] - elos[first]))
            for (first, second), values in scores.items()
        )

    expected = optimize.minimize(compute_loss, np.zeros(3), method="Powell", tol=1e-10).x
    elos = [rating.elo for rating in fit_ratings(scores, reference_index=0)]
    assert elos == pytest.approx([0, *expected], abs=0.3)
    assert elos == pytest.approx([0, 150, -100, 400], abs=10)


@pytest.mark.parametrize("independent_games", [1, 2])
@pytest.mark.parametrize("elos", [[-100, 0, 100], [-450, -200, 50, 100, 500]])
def test_the_intervals_cover_the_true_ratings(elos, independent_games):
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(300):
        scores = sample_round_robin(rng, elos, 50, independent_games=independent_games)
        for elo, rating in zip(elos, fit_ratings(scores), strict=True):
            is_covered.append(rating.interval[0] <= elo <= rating.interval[1])
    assert 0.925 < np.mean(is_covered) < 0.98


def test_perfect_scores_give_finite_ratings_in_order():
    scores = {pair: np.ones(10_000) for pair in itertools.combinations(range(8), 2)}
    ratings = fit_ratings(scores)
    assert np.isfinite(ratings).all()
    assert all(first.elo > second.elo + 400 for first, second in itertools.pairwise(ratings))


def test_unconnected_agents_are_rejected():
    with pytest.raises(ValueError, match="must connect all agents"):
        fit_ratings({(0, 1): np.ones(2), (2, 3): np.ones(2)})


def create_weights(value):
    return Weights({"params": {"bias": np.full(2, value, jnp.bfloat16)}}, np.float32(1))


def test_a_history_equals_the_joint_fit_of_its_matches(tmp_path):
    rng = np.random.default_rng(0)
    history = RatingHistory(tmp_path, 0, create_weights(0))
    scores = {}
    ratings = []
    for iteration in range(1, 13):
        opponent = history.select_opponent()
        pair = (iteration, opponent.iteration)
        scores[pair] = sample_scores(rng, 70 * (iteration - opponent.iteration), 32)
        weights = create_weights(iteration)
        ratings.append(history.add_network(iteration, weights, opponent, scores[pair]))
    np.testing.assert_allclose(ratings, fit_ratings(scores, reference_index=0)[1:], rtol=1e-6)


def test_a_history_drops_later_and_damaged_files_when_it_resumes(tmp_path, caplog):
    history = RatingHistory(tmp_path, 0, create_weights(0))
    ratings = {
        iteration: history.add_network(
            iteration, create_weights(iteration), history.select_opponent(), np.ones(16)
        )
        for iteration in (1, 2, 3)
    }
    # Each network won every game, which must not leave the rating at a plateau.
    assert ratings[3].elo == pytest.approx(3 * 400 * math.log10(16.5 / 0.5))
    (tmp_path / "ratings/2.msgpack").write_bytes(b"damaged")
    opponent = RatingHistory(tmp_path, 2, create_weights(2)).select_opponent()
    assert (opponent.iteration, opponent.rating) == (1, ratings[1])
    jax.tree.map(np.testing.assert_array_equal, opponent.weights, create_weights(1))
    assert "2.msgpack is damaged" in caplog.text
    assert sorted(path.stem for path in tmp_path.glob("ratings/*")) == ["0", "1"]


class IndexRewardEnv:
    """An episode is one move, which returns the action's index."""

    num_actions = 1000
    num_players = 1

    def init(self, key):
        return jnp.bool_(False)

    def step(self, key, state, action):
        return jmcts.Step(jnp.bool_(True), jnp.full(1, action, jnp.float32), 1.0)

    def legal_actions(self, state):
        return jnp.ones(self.num_actions, bool)

    def player(self, state):
        return jnp.int32(0)

    def is_terminal(self, state):
        return state


@jmcts.part
class NoisyAgent:
    """The difference of two Gumbel samples is logistic, so the Bradley-Terry model holds."""

    elo: float

    def act(self, keys, env, states):
        noise = jax.vmap(jax.random.gumbel)(keys) * 400 / math.log(10)
        return jnp.clip(200 + (self.elo + noise) / 4, 0, 999).astype(jnp.int32)


@pytest.mark.compile_bound
def test_a_round_robin_recovers_known_ratings():
    elos = {"middle": 50.0, "weak": -250.0, "strong": 200.0}
    agents = {name: NoisyAgent(elo) for name, elo in elos.items()}
    result = training.round_robin(KEY, IndexRewardEnv(), agents, num_games=4000, max_steps=1)
    assert [standing.name for standing in result.standings] == ["strong", "middle", "weak"]
    for standing in result.standings:
        assert standing.elo == pytest.approx(elos[standing.name], abs=15)
    expected_score = (compute_win_probability(150) + compute_win_probability(450)) / 2
    assert result.standings[0].score == pytest.approx(expected_score, abs=0.02)
    assert result.matches["weak", "strong"].elo == pytest.approx(-450, abs=50)


@pytest.mark.parametrize(
    ("agents", "message"),
    [
        ([NoisyAgent(0.0)] * 2, "agents must map names to agents, got a list"),
        ({"only": NoisyAgent(0.0)}, "at least 2 entries, got 1"),
        ({"good": NoisyAgent(0.0), "bad": 3}, r"agents\['bad'\]"),
    ],
)
def test_a_round_robin_rejects_invalid_agents(agents, message):
    with pytest.raises((TypeError, ValueError), match=message):
        training.round_robin(KEY, IndexRewardEnv(), agents)
