"""AlphaZero on Connect Four as an mctx and pgx user would write it, with jmcts's preset network.

python -m benchmarks.peer_training --minutes 10 --positions solved.csv
"""

import math
import time
from pathlib import Path
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import optax
import pgx
import tyro
from jax import Array, lax

from benchmarks.programs import build_pgx_gumbel_search
from jmcts import envs, training
from jmcts.cli.positions import read_positions
from jmcts.training.networks import build_network
from jmcts.utils.pytrees import PyTree, select_pytree

ENV = envs.ConnectFour()
GAME = pgx.make("connect_four")
CONFIG = training.preset(ENV)
NETWORK = build_network(CONFIG, num_actions=7, num_players=2)
OPTIMIZER = optax.adam(1e-3)

_MAX_GAME_LENGTH = 42
_SELF_PLAY_SIMULATIONS = 32  # as in pgx's own AlphaZero example
_MOVES_PER_ITERATION = 64
_UPDATES_PER_ITERATION = 128
_BATCH_SIZE = 1024
_EVALUATION_SIMULATIONS = 600
_EVALUATION_BATCH_SIZE = 250


class Trajectory(NamedTuple):
    """T moves of B games."""

    observation: Array  # [T, B, 6, 7, 2]
    policy: Array  # [T, B, A]
    reward: Array  # [T, B] for the player who moved
    terminated: Array  # [T, B]


class TrainState(NamedTuple):
    """What one iteration passes to the next."""

    params: PyTree
    optimizer_state: optax.OptState
    games: pgx.State


def apply_network(params: PyTree, observations: Array) -> tuple[Array, Array]:
    """Returns logits [B, A] and values [B] in (-1, 1)."""
    logits, values = cast(tuple[Array, Array], NETWORK.apply(params, observations))
    return logits, jnp.tanh(values)


def sample_openings(key: Array, num_games: int) -> pgx.State:
    """Returns non-terminal states after a random number of random moves."""
    init_key, length_key, move_key = jax.random.split(key, 3)
    lengths = jax.random.randint(length_key, (num_games,), 0, CONFIG.max_opening_moves + 1)

    def play_random_move(move_index: Array, states: pgx.State) -> pgx.State:
        logits = jnp.log(states.legal_action_mask.astype(jnp.float32))
        actions = jax.random.categorical(jax.random.fold_in(move_key, move_index), logits)
        next_states = jax.vmap(GAME.step)(states, actions)
        return select_pytree((move_index < lengths) & ~next_states.terminated, next_states, states)

    states = jax.vmap(GAME.init)(jax.random.split(init_key, num_games))
    return lax.fori_loop(0, CONFIG.max_opening_moves, play_random_move, states)


def play_moves(
    params: PyTree, key: Array, states: pgx.State, num_moves: int, num_simulations: int
) -> tuple[pgx.State, Trajectory]:
    """Plays `num_moves` moves in each game, and replaces a finished game with an opening."""
    search = build_pgx_gumbel_search(mctx, GAME, apply_network, num_simulations)
    num_games = len(states.terminated)

    def play_move(states: pgx.State, key: Array) -> tuple[pgx.State, Trajectory]:
        search_key, opening_key = jax.random.split(key)
        outputs = search(params, search_key, states)
        next_states = jax.vmap(GAME.step)(states, outputs.action)
        rewards = next_states.rewards[jnp.arange(num_games), states.current_player]
        move = Trajectory(states.observation, outputs.policy, rewards, next_states.terminated)
        openings = sample_openings(opening_key, num_games)
        return select_pytree(next_states.terminated, openings, next_states), move

    return lax.scan(play_move, states, jax.random.split(key, num_moves))


def compute_outcomes(trajectory: Trajectory) -> Array:
    """Returns each move's outcome [T, B] for its player, or NaN if its game is unfinished."""

    def propagate_outcome(next_outcome: Array, move: Trajectory) -> tuple[Array, Array]:
        outcome = jnp.where(move.terminated, move.reward, -next_outcome)
        return outcome, outcome

    unknown_outcomes = jnp.full(trajectory.reward.shape[1], jnp.nan)
    return lax.scan(propagate_outcome, unknown_outcomes, trajectory, reverse=True)[1]


@jax.jit
def run_iteration(state: TrainState, key: Array) -> TrainState:
    """Plays, then trains on the moves just played."""
    play_key, update_key = jax.random.split(key)
    games, trajectory = play_moves(
        state.params, play_key, state.games, _MOVES_PER_ITERATION, _SELF_PLAY_SIMULATIONS
    )
    outcomes = compute_outcomes(trajectory)
    columns = [
        column.reshape(-1, *column.shape[2:])
        for column in (trajectory.observation, trajectory.policy, outcomes)
    ]

    def compute_loss(params: PyTree, indices: Array) -> Array:
        observations, policies, outcomes = (column[indices] for column in columns)
        logits, values = apply_network(params, observations)
        value_losses = ~jnp.isnan(outcomes) * (values - jnp.nan_to_num(outcomes)) ** 2
        return (optax.softmax_cross_entropy(logits, policies) + value_losses).mean()

    def update_params(
        carry: tuple[PyTree, optax.OptState], indices: Array
    ) -> tuple[tuple[PyTree, optax.OptState], None]:
        params, optimizer_state = carry
        gradients = jax.grad(compute_loss)(params, indices)
        updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), None

    indices_shape = (_UPDATES_PER_ITERATION, _BATCH_SIZE)
    indices = jax.random.randint(update_key, indices_shape, 0, outcomes.size)
    carry, _ = lax.scan(update_params, (state.params, state.optimizer_state), indices)
    return TrainState(*carry, games)


def measure_mistake_rate(params: PyTree, key: Array, positions_path: Path) -> float:
    """Returns the share of solved positions in which the search's move worsens the outcome."""
    positions = list(read_positions(ENV, positions_path))
    padded_actions = np.array(
        [
            position.actions + [-1] * (_MAX_GAME_LENGTH - len(position.actions))
            for position in positions
        ]
    )
    states = jax.vmap(GAME.init)(jax.random.split(key, len(positions)))
    step = jax.jit(jax.vmap(GAME.step))
    for actions in padded_actions.T:
        states = select_pytree(jnp.asarray(actions >= 0), step(states, actions.clip(0)), states)

    search = jax.jit(
        build_pgx_gumbel_search(
            mctx, GAME, apply_network, _EVALUATION_SIMULATIONS, gumbel_scale=0.0
        )
    )
    position_indices = np.arange(len(positions))
    batch_count = math.ceil(len(positions) / _EVALUATION_BATCH_SIZE)
    chosen_actions = []
    for indices in np.array_split(position_indices, batch_count):
        batch = jax.tree.map(lambda leaf, indices=indices: leaf[indices], states)
        chosen_actions.append(search(params, key, batch).action)
    outcomes = np.sign([position.scores for position in positions])
    chosen_outcomes = outcomes[position_indices, np.concatenate(chosen_actions)]
    return float(np.mean(chosen_outcomes < np.nanmax(outcomes, axis=1)))


def main(positions: Path, minutes: float = 10) -> None:
    """Trains, then counts mistakes on solved positions with 600 simulations.

    Args:
        positions: A file of solved positions, as for `jmcts eval`.
        minutes: How long to train, compilation included.
    """
    deadline = time.monotonic() + 60 * minutes
    key = jax.random.key(0)
    games = sample_openings(key, CONFIG.num_games)
    params = NETWORK.init(key, games.observation)
    state = TrainState(params, OPTIMIZER.init(params), games)
    iteration_count = 0
    while time.monotonic() < deadline:
        iteration_count += 1
        iteration_key = jax.random.fold_in(key, iteration_count)
        state = jax.block_until_ready(run_iteration(state, iteration_key))
    mistake_rate = measure_mistake_rate(state.params, key, positions)
    print(f"{iteration_count} iterations; {mistake_rate:.1%} mistakes")


if __name__ == "__main__":
    tyro.cli(main)
