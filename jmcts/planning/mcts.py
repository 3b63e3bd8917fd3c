"""The search that users build."""

from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
from jax import Array

from jmcts.core.env import CheckedEnv, Env, State, remove_time_limit
from jmcts.core.protocols import Evaluator, Rule, Scheme
from jmcts.core.result import Result
from jmcts.planning.base import Searcher
from jmcts.planning.code_versions import CodeVersion
from jmcts.planning.immediate_wins import apply_immediate_win
from jmcts.planning.learned_model import LearnedModel
from jmcts.planning.user_code import get_search_code_version
from jmcts.search.env_identity import compute_env_fingerprint, discard_foreign_tree, mark_tree
from jmcts.search.execution import execute_search
from jmcts.search.hidden_randomness import find_hidden_randomness
from jmcts.search.model_tracing import trace_model, trace_queries
from jmcts.search.reuse import pad_tree
from jmcts.search.root import WIN_TIE_RNG
from jmcts.search.rule_tracing import trace_rule_for_model
from jmcts.search.spec import SearchInput, SearchSpec
from jmcts.search.workers import WorkerConfig
from jmcts.strategies.evaluators import Rollout
from jmcts.strategies.rules import UCT
from jmcts.utils.pytree_dataclass import part, plugin, static
from jmcts.utils.pytrees import PyTree
from jmcts.utils.random import Stream
from jmcts.utils.validation import (
    MAX_SIMULATIONS,
    require_attributes,
    validate_array,
    validate_field,
    validate_int,
)


@part
class MCTS(Searcher):
    """Monte Carlo tree search. By default: UCT, random rollouts, and no noise in the move played.

    It is an immutable pytree. Its methods are compiled, and work under `jit`, `vmap` and `scan`.
    New weights or float options cause no recompilation. Building it traces the user's code, so it
    is compiled again exactly if that code has come to compute something else.

    >>> from jmcts import envs
    >>> env = envs.Bandit([0.1, 0.9, 0.4])
    >>> key = jax.random.key(0)
    >>> int(MCTS(env, num_simulations=200).search(key, env.init(key)).action)
    1

    Attributes:
        env: The problem to search.
        rule: Which action to try, which to play, and the policy target.
        evaluator: The value and the prior of a leaf.
        num_simulations: The simulation budget of each search, summed over its workers.
        parallel: A scheme for several pending simulations in one tree.
        max_depth: A node at this depth is evaluated again at each visit, and its values averaged.
        capacity: The number of nodes that a tree holds. By default, enough for two searches.
        solver: Whether to prove exact values. By default, if the env has no chance and declares
            `max_return`.
        code_version: Identifies what the user's components computed when this search was built.

    Raises:
        TypeError: If a component lacks a required member, or an option has the wrong type.
        ValueError: If an option is out of bounds.
    """

    env: Env = plugin("step")
    _: KW_ONLY
    rule: Rule = plugin("score", default=UCT())
    evaluator: Evaluator = plugin("evaluate", default=Rollout())
    num_simulations: int = static(default=800)
    parallel: Scheme | None = plugin("view", default=None)
    max_depth: int | None = static(default=None)
    capacity: int | None = static(default=None)
    solver: bool | None = static(default=None)
    code_version: CodeVersion | None = static(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        CheckedEnv(self.env)
        require_attributes("rule", self.rule, ["score"])
        require_attributes("evaluator", self.evaluator, ["evaluate"])
        WorkerConfig.from_scheme(self.parallel)
        validate_field(self, validate_int, "num_simulations", maximum=MAX_SIMULATIONS)
        for name in ("max_depth", "capacity"):
            if getattr(self, name) is not None:
                validate_field(self, validate_int, name)
        if self.solver not in (None, True, False):
            raise TypeError(f"solver must be True, False or None, got {self.solver!r}")
        object.__setattr__(self, "code_version", self._get_code_version())

    def check_code_version(self) -> None:
        """Keeps later searches from this one's programs, if the code changed after it was built."""
        if self.code_version is not None and self.code_version is not self._get_code_version():
            self.code_version.retire()

    def _get_code_version(self) -> CodeVersion | None:
        return get_search_code_version(
            self.env, self.evaluator, self.rule, self.parallel, self.num_simulations
        )

    def run_search(self, root: SearchInput, batch_size: int | None) -> Result:
        """Traces the search and the check for a win in one move.

        Args:
            root: The inputs of one search, or of a batch.
            batch_size: B, or None if `root` has no batch axis.

        Returns:
            The result, with the batch axis of `root`.
        """
        result = self.build_tree(root, batch_size)
        apply_win = self.apply_win if batch_size is None else jax.vmap(self.apply_win)
        return apply_win(root.rng, root.state, result)

    def apply_win(self, rng: Stream, state: State, result: Result) -> Result:
        """Traces `apply_immediate_win` with this search's settings.

        Args:
            rng: The stream of the search that gave `result`.
            state: The root state, with no batch axis.
            result: The result of `build_tree`, or a merge of such results.

        Returns:
            The final result.
        """
        evaluator = self.evaluator
        return apply_immediate_win(
            rng.fold(WIN_TIE_RNG),
            state,
            result,
            env=CheckedEnv(remove_time_limit(self.env)),
            num_simulations=self.num_simulations,
            estimates_values=not isinstance(evaluator, Rollout) or evaluator.bootstrap is not None,
        )

    def build_tree(self, root: SearchInput, batch_size: int | None) -> Result:
        """Traces the components, and the search loop that uses them.

        Args:
            root: The inputs of one search, or of a batch.
            batch_size: B, or None if `root` has no batch axis.

        Returns:
            The result that follows from the tree alone.

        Raises:
            ValueError: If the solver or the parallel scheme does not suit the env, or if the env
                is random without using the key of `step`.
        """
        env = CheckedEnv(remove_time_limit(self.env))
        batch_shape = () if batch_size is None else (batch_size,)
        example_state = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[len(batch_shape) :], x.dtype), root.state
        )
        model = trace_model(env, self.evaluator, example_state)
        queries = trace_queries(env, example_state)
        hidden_randomness = find_hidden_randomness(env, example_state, model.expand, queries)
        max_return = self._get_max_return("chance" if model.has_chance else hidden_randomness)
        functions = [model.expand, queries]
        parameters: PyTree = [function.captured for function in functions]
        if isinstance(self.env, LearnedModel):  # Its weights are estimates of the same env.
            parameters = jnp.asarray(self.env.discount, jnp.float32)
        env_fingerprint = compute_env_fingerprint(functions, (parameters, max_return))
        workers = WorkerConfig.from_scheme(self.parallel)
        if workers.shares_leaf and not model.is_noisy:
            raise ValueError(
                f"{type(self.parallel).__name__} evaluates one leaf {workers.count} times, but "
                "this env and evaluator are deterministic; use WUUCT to select different leaves"
            )

        final_capacity = self.capacity or 2 * self.num_simulations + 1
        capacity = min(final_capacity, self.num_simulations + 1)
        if root.tree is not None:
            validate_array("tree.size", root.tree.size, batch_shape, jnp.int32)
            capacity = max(final_capacity, root.tree.capacity)
            tree = discard_foreign_tree(root.tree, env_fingerprint)
            root = root._replace(tree=pad_tree(tree, capacity))
        spec = SearchSpec(
            model=model,
            rule=trace_rule_for_model(self.rule, self.parallel, model, self.num_simulations),
            num_simulations=self.num_simulations,
            capacity=capacity,
            final_capacity=final_capacity,
            max_depth=self.max_depth,
            resumes=root.tree is not None,
            max_return=max_return,
            workers=workers,
        )
        result, _ = execute_search(spec, root, batch_size=batch_size)
        return result._replace(tree=mark_tree(result.tree, env_fingerprint))

    def _get_max_return(self, randomness: str | None) -> Array | None:
        """Returns the return that proves a node at once, or None if the solver is off."""
        max_return = getattr(self.env, "max_return", None)
        if self.solver and randomness is not None:
            raise ValueError(
                f"solver=True needs a deterministic env, but this one has {randomness}: "
                "samples of `step` can prove nothing"
            )
        is_on_by_default = max_return is not None and randomness is None
        if not (is_on_by_default if self.solver is None else self.solver):
            return None
        max_return = jnp.inf if max_return is None else max_return
        return validate_array("env.max_return", max_return, (), jnp.float32)
