"""UCT on the 4 by 3 grid world as one would write it in plain Python, with subtree reuse."""

import math
import random

Cell = tuple[int, int]

DISCOUNT = 0.9
SLIP_PROBABILITY = 0.1  # to each side
TERMINATE_ACTION = 4
START_CELL = (0, 0)
WALL_CELL = (1, 1)
TERMINAL_REWARDS = {(3, 2): 1, (3, 1): -1}
DIRECTIONS = ((0, 1), (0, -1), (-1, 0), (1, 0))


def get_legal_actions(cell: Cell) -> tuple[int, ...]:
    """Returns the four directions, or only `TERMINATE_ACTION` in a cell with a reward."""
    return (TERMINATE_ACTION,) if cell in TERMINAL_REWARDS else (0, 1, 2, 3)


def sample_transition(cell: Cell, action: int) -> tuple[Cell | None, float]:
    """Returns the next cell, or None at the end of the episode, and the reward."""
    if action == TERMINATE_ACTION:
        return None, TERMINAL_REWARDS[cell]
    if (sample := random.random()) < 2 * SLIP_PROBABILITY:
        action = (2 if action < 2 else 0) + (sample < SLIP_PROBABILITY)
    x = cell[0] + DIRECTIONS[action][0]
    y = cell[1] + DIRECTIONS[action][1]
    is_open = 0 <= x < 4 and 0 <= y < 3 and (x, y) != WALL_CELL
    return ((x, y) if is_open else cell), 0


def run_rollout(cell: Cell | None) -> float:
    """Returns the discounted return of random actions from `cell`."""
    total_return = 0.0
    weight = 1.0
    while cell is not None:
        cell, reward = sample_transition(cell, random.choice(get_legal_actions(cell)))
        total_return += weight * reward
        weight *= DISCOUNT
    return total_return


class Node:
    """A cell's statistics by action, and its children by action and next cell."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.children: dict[tuple[int, Cell | None], Node] = {}
        self.visits = dict.fromkeys(get_legal_actions(cell), 0)
        self.q = dict.fromkeys(get_legal_actions(cell), 0.0)

    def select_action(self) -> int:
        """Returns an unvisited action if there is one, and otherwise the highest UCB's."""
        if unvisited := [action for action, count in self.visits.items() if not count]:
            return random.choice(unvisited)
        log_total = math.log(sum(self.visits.values()))
        return max(
            self.q, key=lambda action: self.q[action] + math.sqrt(log_total / self.visits[action])
        )

    def run_simulation(self) -> float:
        """Adds one simulation to the subtree, and returns its return."""
        action = self.select_action()
        cell, value = sample_transition(self.cell, action)
        if (action, cell) in self.children:
            value += DISCOUNT * self.children[action, cell].run_simulation()
        elif cell is not None:
            self.children[action, cell] = Node(cell)
            value += DISCOUNT * run_rollout(cell)
        self.visits[action] += 1
        self.q[action] += (value - self.q[action]) / self.visits[action]
        return value


def play_episode(num_simulations: int) -> float:
    """Returns the discounted return of one episode, with `num_simulations` for each move."""
    node = Node(START_CELL)
    weight = 1.0
    while True:
        for _ in range(num_simulations):
            node.run_simulation()
        action = max(node.visits, key=node.visits.__getitem__)
        cell, reward = sample_transition(node.cell, action)
        if cell is None:
            return weight * reward
        node = node.children.get((action, cell)) or Node(cell)
        weight *= DISCOUNT
