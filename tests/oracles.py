"""Plain-Python reference implementations, which follow the papers and share no jmcts code."""

import dataclasses
import functools
import math

import numpy as np

VIRTUAL_LOSS = 3.0
BU_UCT_THRESHOLD = 0.57


@dataclasses.dataclass
class Node:
    state: int
    parent: int
    action: int
    edge_returns: dict  # action -> the current player's returns
    pending: np.ndarray  # [A] simulations selected and not yet backed up
    returns: list = dataclasses.field(default_factory=list)  # each [P], the estimate first
    children: dict = dataclasses.field(default_factory=dict)  # action -> node index
    pending_history: list = dataclasses.field(default_factory=list)  # after each selection here
    spread: float = (
        0  # at its last backup: of all earlier returns, and that backup's from this node
    )


def compute_softmax(logits):
    weights = np.exp(logits - np.max(logits))
    return weights / weights.sum()


def compute_halving_schedule(num_considered, num_simulations):
    """Returns, for each simulation, the visit count of the root action that it must select."""
    if num_considered <= 1:
        return list(range(num_simulations))
    num_phases = math.ceil(math.log2(num_considered))
    schedule = []
    width = num_considered
    visit_count = 0
    while len(schedule) < num_simulations:
        for _ in range(max(1, num_simulations // (num_phases * width))):
            schedule += [visit_count] * width
            visit_count += 1
        width = max(2, width // 2)
    return schedule[:num_simulations]


class ReferenceSearch:
    """MCTS on a deterministic `TableGame`, with the game's own values as the evaluator.

    Args:
        game: The `TableGame`.
        rule: "UCT", "TieFreeUCT", "PUCT" or "Gumbel".
        num_simulations: The simulation budget.
        root_state: The state to search from.
        max_depth: The depth at which selection stops, or None.
        num_workers: The maximum number of pending simulations.
        scheme: "TreeP", "hard", "soft", "WU-UCT" or "BU-UCT", as in Liu et al., 2020.
        window: Whether simulations are backed up one at a time instead of in rounds.
    """

    def __init__(
        self,
        game,
        rule,
        num_simulations,
        *,
        root_state=0,
        max_depth=None,
        num_workers=1,
        scheme="TreeP",
        window=False,
    ):
        self.game = game
        self.score_actions = {
            "UCT": self.score_uct,
            "TieFreeUCT": self.score_tie_free_uct,
            "PUCT": self.score_puct,
            "Gumbel": self.score_gumbel,
        }[rule]
        self.num_simulations = num_simulations
        self.max_depth = max_depth or math.inf
        self.num_workers = num_workers
        self.scheme = scheme
        self.window = window
        self.nodes = []
        # Each [P]: the minimum and the maximum return of any edge in the finished backups.
        self.return_extrema = []
        self.pending_leaves = []
        self.num_redirected = 0  # how many selections BU-UCT's threshold changed
        root = self.add_node(root_state, parent=-1, action=-1)
        root.returns.append(self.evaluate_state(root_state))

    def run(self, stage_starts=()):
        """A continued search starts at each of `stage_starts`, with every node's spread current."""
        for simulation_index in range(self.num_simulations):
            if simulation_index in stage_starts:
                for node in self.nodes:
                    node.spread = self.compute_spread(node, [])
            if len(self.pending_leaves) == self.num_workers:
                self.complete_simulations(1 if self.window else self.num_workers)
            self.pending_leaves.append(self.select_leaf(simulation_index))
        self.complete_simulations(len(self.pending_leaves))
        return self

    def complete_simulations(self, count):
        for _ in range(count):
            self.backpropagate(self.pending_leaves.pop(0))

    def evaluate_state(self, state):
        return self.game.value[state].astype(float) * (not self.game.terminal[state])

    def add_node(self, state, parent, action):
        edge_returns = {action: [] for action in range(self.game.num_actions)}
        pending = np.zeros(self.game.num_actions, int)
        self.nodes.append(Node(state, parent, action, edge_returns, pending))
        return self.nodes[-1]

    def select_leaf(self, simulation_index):
        node_index = 0
        depth = 0
        while True:
            node = self.nodes[node_index]
            action = self.select_action(node, simulation_index)
            node.pending[action] += 1
            node.pending_history.append(node.pending.copy())
            if action not in node.children:
                node.children[action] = len(self.nodes)
                next_state = int(self.game.successor[node.state, action, 0])
                return self.add_node(next_state, node_index, action)
            node_index = node.children[action]
            depth += 1
            child = self.nodes[node_index]
            if self.game.terminal[child.state] or depth == self.max_depth or not child.returns:
                return child

    def select_action(self, node, simulation_index):
        legal = self.game.legal[node.state]
        if legal.sum() == 1:
            return int(legal.argmax())
        scores = np.where(legal, self.score_actions(node, simulation_index), -np.inf)
        return int(np.argmax(self.mask_overloaded_actions(node, scores)))

    def mask_overloaded_actions(self, node, scores):
        """BU-UCT: excludes actions whose mean pending count is at the threshold, unless all are."""
        if self.scheme != "BU-UCT" or not node.pending_history:
            return scores
        max_mean_pending = self.num_workers if self.window else (self.num_workers + 1) / 2
        is_overloaded = np.mean(node.pending_history, 0) >= BU_UCT_THRESHOLD * max_mean_pending
        masked_scores = np.where(is_overloaded, -np.inf, scores)
        if masked_scores.max() == -np.inf:
            return scores
        self.num_redirected += masked_scores.argmax() != scores.argmax()
        return masked_scores

    def backpropagate(self, node):
        value = self.evaluate_state(node.state)
        path_returns = []
        while True:
            node.returns.append(value)
            node.spread = self.compute_spread(node, path_returns[-1:])
            if node.parent < 0:
                returns = [*self.return_extrema, *path_returns]
                self.return_extrema = [np.min(returns, axis=0), np.max(returns, axis=0)]
                return
            parent = self.nodes[node.parent]
            edge = (parent.state, node.action, 0)
            value = self.game.reward[edge] + self.game.discount[edge] * value
            parent.edge_returns[node.action].append(value[self.get_player(parent)])
            parent.pending[node.action] -= 1
            path_returns.append(value)
            node = parent

    def get_player(self, node):
        return self.game.current_player[node.state]

    def compute_statistics(self, node):
        """Returns the visits, Q and prior of each action."""
        edge_returns = node.edge_returns.values()
        visits = np.array([len(returns) for returns in edge_returns])
        q = np.array([sum(returns) / len(returns) if returns else 0 for returns in edge_returns])
        logits = np.where(self.game.legal[node.state], self.game.logits[node.state], -np.inf)
        return visits, q, compute_softmax(logits)

    def compute_value(self, node):
        player = self.get_player(node)
        return sum(value[player] for value in node.returns) / len(node.returns)

    def compute_spread(self, node, new_returns):
        player = self.get_player(node)
        returns = [value[player] for value in (*self.return_extrema, *new_returns)]
        return max(returns) - min(returns) if returns else 0

    def apply_scheme(self, node):
        """Returns the visits, Q and prior that the rule sees, and the mask of valid Q."""
        visits, q, prior = self.compute_statistics(node)
        q = np.where(visits > 0, q, self.compute_value(node))
        started = visits + node.pending
        loss = VIRTUAL_LOSS * node.pending
        if self.scheme == "TreeP":
            return visits, q, prior, visits > 0
        if self.scheme == "hard":
            return visits, q - loss, prior, started > 0
        if self.scheme == "soft":
            return started, (visits * q - loss) / np.maximum(started, 1), prior, started > 0
        return started, q, prior, visits > 0

    def score_uct(self, node, simulation_index):
        visits, q, prior, _ = self.apply_scheme(node)
        scale = node.spread or abs(self.compute_value(node))
        bonus = 0.5 * scale * np.sqrt(math.log(visits.sum() or 1) / np.maximum(visits, 1))
        legal_count = self.game.legal[node.state].sum()
        min_visits = min(math.sqrt(visits.sum()), visits.sum() // (2 * legal_count))
        return np.where((visits == 0) | (visits < min_visits), 1e9 * (1 + prior), q + bonus)

    def score_tie_free_uct(self, node, simulation_index):
        _, _, prior = self.compute_statistics(node)
        return self.score_uct(node, simulation_index) + 1e-2 * prior

    def score_puct(self, node, simulation_index):
        visits, q, prior, known = self.apply_scheme(node)
        values = [self.compute_value(node), *q[known]]
        normalized_q = np.where(known, (q - min(values)) / (np.ptp(values) or 1), 0)
        node_visits = visits.sum() + 1
        weight = 1.25 + math.log((node_visits + 19653) / 19652)
        return normalized_q + prior * math.sqrt(node_visits) / (1 + visits) * weight

    def score_gumbel(self, node, simulation_index):
        visits, q, prior, known = self.apply_scheme(node)
        mean_q = np.average(q, weights=prior * known) if known.any() else 0
        estimate = node.returns[0][self.get_player(node)]
        mixed_value = (estimate + visits.sum() * mean_q) / (1 + visits.sum())
        completed_q = np.where(known, q, mixed_value)
        normalized_q = (completed_q - completed_q.min()) / (np.ptp(completed_q) or 1)
        with np.errstate(divide="ignore"):
            logits = np.log(prior) + (50 + visits.max()) * 0.1 * normalized_q
        if node.parent >= 0:
            return compute_softmax(logits) - visits / (1 + visits.sum())
        num_considered = min(16, self.game.legal[node.state].sum())
        schedule = compute_halving_schedule(num_considered, self.num_simulations)
        started = self.compute_statistics(node)[0] + node.pending
        return np.where(started == schedule[simulation_index], logits, -np.inf)


def assert_same_tree(tree, reference):
    """Compares a `Tree` of NumPy arrays with a finished `ReferenceSearch`, node by node."""
    assert tree.size == len(reference.nodes)
    nodes = tree.nodes
    for index, node in enumerate(reference.nodes):
        visits, q, _ = reference.compute_statistics(node)
        links = (nodes.state[index], nodes.parent[index], nodes.action[index])
        assert links == (node.state, node.parent, node.action)
        assert nodes.visits[index].tolist() == visits.tolist()
        assert np.abs(nodes.q[index] - q).max() < 1e-4
        assert np.abs(nodes.value[index] - np.mean(node.returns, axis=0)).max() < 1e-4


def compute_exact_q(game):
    """Returns Q, shape [S, A, P], by backward induction. Each player maximises its own return."""
    num_states = len(game.current_player)
    q = np.zeros((num_states, game.num_actions, game.num_players))
    value = np.zeros(game.value.shape)
    for state in reversed(range(num_states)):
        if not game.terminal[state]:
            next_value = game.discount[state, ..., None] * value[game.successor[state]]
            q[state] = (game.reward[state] + next_value).mean(axis=1)
            player_q = q[state, :, game.current_player[state]]
            value[state] = q[state, np.where(game.legal[state], player_q, -np.inf).argmax()]
    return q


LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def has_line(cells):
    return any(cells.issuperset(line) for line in LINES)


@functools.cache
def solve_tic_tac_toe(player_cells=frozenset(), opponent_cells=frozenset()):
    """Returns each legal cell's minimax value for the current player; {} if the game has ended."""
    if has_line(opponent_cells):
        return {}
    values = {}
    for cell in set(range(9)) - player_cells - opponent_cells:
        next_cells = player_cells | {cell}
        reply_values = solve_tic_tac_toe(opponent_cells, next_cells)
        values[cell] = 1 if has_line(next_cells) else -max(reply_values.values(), default=0)
    return values


@functools.cache
def list_tic_tac_toe_positions():
    """Returns every non-terminal position, as (current player's cells, opponent's cells)."""
    positions = set()
    stack = [(frozenset(), frozenset())]
    while stack:
        position = stack.pop()
        player_cells, opponent_cells = position
        legal_cells = solve_tic_tac_toe(*position)
        if position not in positions and legal_cells:
            positions.add(position)
            stack += [(opponent_cells, player_cells | {cell}) for cell in legal_cells]
    return tuple(sorted(positions, key=lambda position: [sorted(cells) for cells in position]))
