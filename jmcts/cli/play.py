"""`jmcts play`: an interactive game between the user and the search."""

import itertools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jmcts import Env, advance
from jmcts.cli import devices
from jmcts.cli.env_options import EnvOptions
from jmcts.cli.moves import get_action_names, get_seat, parse_move
from jmcts.cli.output import NON_FINITE_MESSAGE, render_state
from jmcts.cli.search_options import TimedSearchOptions
from jmcts.core.env import State
from jmcts.planning.ensemble import Search
from jmcts.utils.validation import validate_int


def run_command(environment: EnvOptions, search: TimedSearchOptions, seat: int = 1) -> None:
    """Play against the search. Type a move, `hint` or `quit`.

    Args:
        environment: The environment.
        search: The search.
        seat: Your player number; player 1 moves first.

    Raises:
        ValueError: If an option is invalid, or the search encounters NaN or infinity.
    """
    with devices.use_fastest_device(tree_count=search.trees, uses_network=search.run is not None):
        env = environment.build_env()
        validate_int("--seat", seat, maximum=env.num_players)
        searcher = search.build_timed_search(env)
        key = search.make_key()
        devices.print_device()
        total_rewards = _play_game(key, env, searcher, search.seconds, seat)
    if total_rewards is not None:
        print(_format_outcome(total_rewards, seat - 1))


def _play_game(
    key: Array, env: Env, search: Search, seconds: float | None, user_seat: int
) -> np.ndarray | None:
    """Returns the total rewards [P] in the order of the seats, or None if the user quits."""
    keys = (jax.random.fold_in(key, index) for index in itertools.count())
    step = jax.jit(env.step)
    state = env.init(next(keys))
    first_player = int(env.player(state))
    tree = search.empty_tree(state)
    total_rewards = np.zeros(env.num_players)

    def search_action() -> int:
        nonlocal tree
        result = search.search(next(keys), state, tree=tree, seconds=seconds)
        if result.action < 0:
            raise ValueError(NON_FINITE_MESSAGE)
        tree = result.tree
        return int(result.action)

    while not env.is_terminal(state):
        current_seat = get_seat(env, int(env.player(state)), first_player)
        if current_seat == user_seat:
            print(f"\n{render_state(env, state)}")
            action = _prompt_action(env, state, search_action)
            if action is None:
                return None
        else:
            action = search_action()
            print(f"Player {current_seat} plays {get_action_names(env)[action]}.")
        state, reward, _ = step(next(keys), state, action)
        total_rewards = total_rewards + reward
        tree = advance(tree, action, state)
    print(f"\n{render_state(env, state)}")
    return np.roll(np.asarray(total_rewards), -first_player)


def _prompt_action(env: Env, state: State, get_hint: Callable[[], int]) -> int | None:
    """Reads standard input until it gives a legal action. Returns None if the user quits."""
    names = get_action_names(env)
    legal_actions = np.flatnonzero(env.legal_actions(state)).tolist()
    prompt = f"Your move ({' '.join(names[action] for action in legal_actions)}): "
    legal_names = {names[action].casefold() for action in legal_actions}
    while True:
        try:
            text = input(prompt).strip()
            # A move that the prompt offers takes precedence over a command of the same name.
            command = None if text.casefold() in legal_names else text.casefold()
            if command in ("q", "quit"):
                return None
            if command == "hint":
                print(f"The search would play {names[get_hint()]}.")
                continue
            action = parse_move(env, text)
            if action in legal_actions:
                return action
            print("That is not a legal move.")
        except EOFError:
            return None
        except ValueError as error:
            print(error)


def _format_outcome(total_rewards: np.ndarray, user_index: int) -> str:
    if len(total_rewards) == 1:
        return f"Your rewards add up to {total_rewards[0]:+g}."
    margin = total_rewards[user_index] - np.delete(total_rewards, user_index).max()
    if margin > 0:
        return "You win."
    return "You lose." if margin < 0 else "A draw."
