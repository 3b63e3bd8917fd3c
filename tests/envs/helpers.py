"""Checks that the tests of several envs share."""

from typing import NamedTuple

import jax
import numpy as np
import pytest

from jmcts import MCTS, Rollout, Status, envs
from tests.games import KEY, make_keys

# Every batch is padded to a multiple of this size, so each env compiles one step.
CHUNK_SIZE = 2048


class Transitions(NamedTuple):
    """A batch of steps, and what the env reports about the states after them."""

    state: object
    reward: np.ndarray
    legal: np.ndarray
    player: np.ndarray
    observation: np.ndarray


class Ply(NamedTuple):
    """The distinct positions after some number of moves."""

    path_counts: np.ndarray  # the number of move sequences that reach each position
    rewards: np.ndarray  # player 0's reward for the last move
    is_terminal: np.ndarray


def take_rows(tree, indices):
    return jax.tree.map(lambda leaf: leaf[indices], tree)


def make_initial_states(env, count):
    return jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf)[None], count, 0), env.init(KEY))


@jax.jit
def _step_chunk(env, states, actions):
    def step_one(state, action):
        next_state, reward, _ = env.step(KEY, state, action)
        queries = (env.legal_actions, env.player, env.observe)
        return Transitions(next_state, reward, *(query(next_state) for query in queries))

    return jax.vmap(step_one)(states, actions)


def step_batch(env, states, actions):
    """Steps a batch of any size, from and to NumPy arrays."""
    count = len(actions)
    chunks = []
    for start in range(0, count, CHUNK_SIZE):
        indices = np.arange(start, start + CHUNK_SIZE) % count
        chunks.append(_step_chunk(env, take_rows(states, indices), actions[indices]))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *chunks)


def enumerate_plies(env, depth):
    """Returns a `Ply` for each of the first `depth` moves, by breadth-first search."""
    states = make_initial_states(env, 1)
    legal = np.ones((1, env.num_actions), bool)
    path_counts = np.ones(1, int)
    plies = []
    for _ in range(depth):
        parents, actions = np.nonzero(legal)
        transitions = step_batch(env, take_rows(states, parents), actions)
        words = np.stack(jax.tree.leaves(transitions.state))
        order = np.lexsort(words)
        is_new = np.diff(words[:, order], prepend=-1).any(0)
        distinct = take_rows(transitions, order[is_new])
        states = distinct.state
        legal = distinct.legal
        path_counts = np.add.reduceat(path_counts[parents[order]], np.flatnonzero(is_new))
        plies.append(Ply(path_counts, distinct.reward[:, 0], states.over))
    return plies


def assert_random_games_match_open_spiel(env, game_name, num_games):
    """Plays the same random moves in `env` and in OpenSpiel, and compares after each."""
    game = pytest.importorskip("pyspiel").load_game(game_name)
    rng = np.random.default_rng(0)
    references = [game.new_initial_state() for _ in range(num_games)]
    states = make_initial_states(env, num_games)
    outcomes = set()
    while references:
        choices = [reference.legal_actions() for reference in references]
        actions = np.array([legal[rng.integers(len(legal))] for legal in choices])
        transitions = step_batch(env, states, actions)
        is_terminal = transitions.state.over
        for index, reference in enumerate(references):
            reference.apply_action(actions[index])
            player = transitions.player[index]
            assert np.flatnonzero(transitions.legal[index]).tolist() == reference.legal_actions()
            assert transitions.reward[index].tolist() == reference.returns()
            assert is_terminal[index] == reference.is_terminal()
            if not is_terminal[index]:
                assert player == reference.current_player()
                continue
            symbols = ".ox" if player else ".xo"
            symbol_indices = transitions.observation[index].astype(int) @ [1, 2]
            board = "".join(symbols[symbol_index] for symbol_index in symbol_indices.ravel())
            assert board == "".join(str(reference).split())
            outcomes.add(reference.returns()[0])
        references = [reference for reference in references if not reference.is_terminal()]
        states = take_rows(transitions.state, ~is_terminal)
    assert outcomes == {-1, 0, 1}


def sample_symmetries(env, observation):
    """Returns the distinct results of `env.symmetric`, as {permutation: observation}."""
    transform = jax.jit(jax.vmap(env.symmetric, (0, None)))
    observations, permutations = jax.device_get(transform(make_keys(200), observation))
    return dict(zip(map(tuple, permutations.tolist()), observations, strict=True))


def check_and_search(env):
    """Runs `check_env` and a short search, and returns the search's tree."""
    envs.check_env(env, num_episodes=2, max_steps=12)

    @jax.jit
    def init_with_legal_actions(key):
        state = env.init(key)
        return state, env.legal_actions(state)

    state, legal = init_with_legal_actions(KEY)
    mcts = MCTS(env, evaluator=Rollout(max_steps=2), num_simulations=12)
    result = jax.device_get(mcts.search(KEY, state))
    assert result.status in (0, Status.ROLLOUT_CUT)
    assert result.visits[np.asarray(legal)].sum() == 12
    return result.tree


def mark_slow_except(names, fast_names):
    return [
        name if name in fast_names else pytest.param(name, marks=pytest.mark.slow) for name in names
    ]
