"""Monte Carlo tree search in JAX. Start with `MCTS`.

Docstrings and field comments give array shapes in brackets, with `[]` for a scalar:

| Symbol | Axis |
|---|---|
| A | Actions |
| P | Players |
| N | Node rows of a tree |
| B | Searches or episodes in a batch |
| K | Members of an ensemble |
| T | Time steps |
"""

from jmcts import backend as backend
from jmcts.core.env import Env, Step
from jmcts.core.protocols import Estimate, Evaluator, Rule, Scheme
from jmcts.core.result import Proof, Result, Status
from jmcts.core.tree import Edges, Tree
from jmcts.planning.agents import Reusing
from jmcts.planning.ensemble import Ensemble
from jmcts.planning.episodes import Episodes, run_episodes
from jmcts.planning.learned_model import LearnedModel
from jmcts.planning.mcts import MCTS
from jmcts.search.reuse import advance
from jmcts.strategies.evaluators import Network, Rollout, ValueNetwork
from jmcts.strategies.parallel import BUUCT, WUUCT, LeafParallel, TreeParallel, VirtualLoss
from jmcts.strategies.rules import PUCT, UCT, Gumbel
from jmcts.strategies.rules.gumbel import CompletedQ
from jmcts.utils.pytree_dataclass import part, plugin, static
from jmcts.utils.random import Stream

__version__ = "0.1.0"

__all__ = [
    "BUUCT",
    "MCTS",
    "PUCT",
    "UCT",
    "WUUCT",
    "CompletedQ",
    "Edges",
    "Ensemble",
    "Env",
    "Episodes",
    "Estimate",
    "Evaluator",
    "Gumbel",
    "LeafParallel",
    "LearnedModel",
    "Network",
    "Proof",
    "Result",
    "Reusing",
    "Rollout",
    "Rule",
    "Scheme",
    "Status",
    "Step",
    "Stream",
    "Tree",
    "TreeParallel",
    "ValueNetwork",
    "VirtualLoss",
    "advance",
    "part",
    "plugin",
    "run_episodes",
    "static",
]
