"""The protocols of the replaceable components."""

from typing import NamedTuple, Protocol

from jax import Array

from jmcts.core.env import Env, State
from jmcts.core.tree import Edges

MAX_WORKERS = 2**12


class Rule(Protocol):
    """Scores one node's actions. The search selects the best legal one, breaking ties at random.

    Only `score` is required. A rule that treats the root specially may also have these methods,
    which are called with positional arguments:

    - `begin(key, edges, num_simulations) -> rule_state` computes any pytree, once for each search.
      Without it `rule_state` is None.
    - `score_root(rule_state, edges, simulation) -> scores [A]` replaces `score` at the root.
      `simulation` is the index of the simulation in this search.
    - `decide(key, rule_state, edges) -> (preference [A], policy [A])` runs after the search. The
      legal action with the highest preference is played. By default that is the most visited
      action, and the policy is the normalized visit counts.
    - `estimate_depth(num_actions, num_simulations) -> int` gives a depth that leaves seldom exceed.
      An accelerator then updates fewer levels at once. It changes no result.

    It may also have the attribute `samples_action`, which says whether the action played is a
    sample. An ensemble's vote then keeps its distribution. It defaults to whether `decide` uses its
    key.
    """

    def score(self, edges: Edges) -> Array:
        """Scores the actions of one node.

        Args:
            edges: The node's statistics, from its current player's perspective.

        Returns:
            Scores, shape [A]. The legal action with the highest is selected.
        """


class Scheme(Protocol):
    """Defines how a rule sees the simulations that are pending in a tree.

    Any object with `num_workers` and `view` is a scheme. It may also have these bool attributes,
    which must be known before tracing and default to False:

    - `window`: a new selection follows each backpropagation, so `num_workers - 1` other
      simulations are always pending. Otherwise the search runs in rounds: `num_workers`
      selections, then as many backpropagations.
    - `as_one`: the workers of a round break ties identically, so they select the same leaf if
      `view` ignores pending simulations. It excludes `window`, and requires a stochastic env or
      evaluator.
    - `averages_pending`: the tree maintains `Edges.mean_pending`, which is otherwise 0.
    """

    @property
    def num_workers(self) -> int:
        """The number of concurrent simulations, from 1 to 4,096."""

    def view(self, edges: Edges) -> Edges:
        """Rewrites one node's statistics before the rule scores them.

        Args:
            edges: The node's statistics, with the pending simulations in `edges.pending`.

        Returns:
            Edges with the same shapes and dtypes. An action that they make illegal is deferred,
            unless that leaves no action to select.
        """


class Estimate(NamedTuple):
    """An evaluator's output for one state. It is ignored if the state is terminal.

    Attributes:
        value: The expected return of each player, indexed by player id, shape [P].
        logits: The prior's logits, shape [A]. None means a uniform prior.
        q: An initial value of each action for the current player, shape [A], or None.
        cut: Whether `value` is truncated, so that it omits the end of the episode, shape [].
    """

    value: Array
    logits: Array | None = None
    q: Array | None = None
    cut: Array | bool = False


class Evaluator(Protocol):
    """Estimates the value and the prior of a leaf. Any object with `evaluate` is an evaluator."""

    def evaluate(self, key: Array, env: Env, state: State) -> Estimate:
        """Evaluates one state. The search does the batching.

        Args:
            key: A PRNG key.
            env: The search's env.
            state: The leaf's state, with no batch axis.

        Returns:
            The state's value, and optionally its prior and its action values.
        """
