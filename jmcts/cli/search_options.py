"""The options that configure a search."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import jax
from jax import Array

import jmcts
from jmcts.cli.options import (
    OptionalFloat,
    OptionalInt,
    OptionalPath,
    describe_optional,
)
from jmcts.cli.user_modules import OptionalReference, import_instance
from jmcts.planning.ensemble import Search
from jmcts.strategies.merge import Merge
from jmcts.utils.pytrees import count_bytes
from jmcts.utils.validation import MAX_SIMULATIONS, MAX_VISITS, validate_float, validate_int

_RuleName = Literal["uct", "puct", "gumbel"]
_SchemeName = Literal["wu", "bu", "soft-loss", "hard-loss", "tree", "leaf"]
_Switch = Literal["on", "off"]

_RULES: dict[str, Callable[[], jmcts.Rule]] = {
    "uct": jmcts.UCT,
    "puct": jmcts.PUCT,
    "gumbel": jmcts.Gumbel,
}
_SCHEMES: dict[str, Callable[..., jmcts.Scheme]] = {
    "wu": jmcts.WUUCT,
    "bu": jmcts.BUUCT,
    "soft-loss": jmcts.VirtualLoss,
    "hard-loss": functools.partial(jmcts.VirtualLoss, hard=True),
    "tree": jmcts.TreeParallel,
    "leaf": jmcts.LeafParallel,
}
_DEFAULT_SIMULATIONS = 1000
_DEFAULT_WORKERS = 16

# With --seconds the number of simulations is unknown, so these estimates size the tree.
_MAX_TREE_BYTES = 2**28
_NODES_PER_SECOND = 500_000
_BYTES_PER_NODE = 64
_BYTES_PER_EDGE = 20


@dataclasses.dataclass(frozen=True)
class AlgorithmOptions:
    """The search."""

    simulations: OptionalInt = None
    """The number of simulations for each position (1,000)."""
    rule: Annotated[_RuleName | None, describe_optional(_RuleName)] = None
    """The selection rule: puct with a network, and otherwise uct."""
    max_depth: OptionalInt = None
    """The maximum depth of the tree."""
    rollout_steps: OptionalInt = None
    """Truncate rollouts after this many moves. A network then evaluates the last state."""
    solver: Annotated[_Switch | None, describe_optional(_Switch)] = None
    """Prove wins, losses and draws. It is on in board games."""
    workers: OptionalInt = None
    """The number of pending simulations in one tree (16 with --parallel)."""
    parallel: Annotated[_SchemeName | None, describe_optional(_SchemeName)] = None
    """How selection accounts for pending simulations (wu with --workers)."""
    window: bool = False
    """Start a simulation as each one ends, instead of in rounds."""
    trees: int = 1
    """Search an ensemble of this many trees, each with all the simulations."""
    merge: Merge = "visits"
    """How the ensemble selects its move."""
    seed: int = 0
    """The random seed. The same seed gives the same result."""

    def make_key(self) -> Array:
        """Creates the command's random key.

        Returns:
            The key for `seed`, shape [].

        Raises:
            ValueError: If `seed` is out of range.
        """
        return jax.random.key(validate_int("--seed", self.seed, minimum=0))


@dataclasses.dataclass(frozen=True)
class SearchOptions(AlgorithmOptions):
    """The search."""

    run: OptionalPath = None
    """Use this run's network instead of rollouts. DIRECTORY@ITERATION names a checkpoint."""
    network: OptionalReference = None
    """The module of a run that was trained with your own network, as for train."""

    def build_search(self, env: jmcts.Env, *, capacity: int | None = None) -> Search:
        """Builds the search that the options describe.

        Args:
            env: The env to search.
            capacity: The number of nodes in each tree. Defaults to that of `MCTS`.

        Returns:
            An `MCTS`, or an `Ensemble` if `trees` is above 1.

        Raises:
            ValueError: If an option is out of range, or `run` cannot be loaded for `env`.
        """
        simulations = _DEFAULT_SIMULATIONS if self.simulations is None else self.simulations
        if self.max_depth is not None:
            validate_int("--max-depth", self.max_depth)
        mcts = jmcts.MCTS(
            env,
            rule=_RULES[self.rule or ("puct" if self.run else "uct")](),
            evaluator=self._build_evaluator(env),
            max_depth=self.max_depth,
            num_simulations=validate_int("--simulations", simulations, maximum=MAX_SIMULATIONS),
            capacity=capacity,
            solver=None if self.solver is None else self.solver == "on",
            parallel=self._build_scheme(),
        )
        tree_count = validate_int("--trees", self.trees)
        return mcts if tree_count == 1 else jmcts.Ensemble(mcts, tree_count, merge=self.merge)

    def _build_scheme(self) -> jmcts.Scheme | None:
        if self.workers is None and self.parallel is None and not self.window:
            return None
        workers = _DEFAULT_WORKERS if self.workers is None else self.workers
        scheme_class = _SCHEMES[self.parallel or "wu"]
        return scheme_class(validate_int("--workers", workers), window=self.window)

    def _build_evaluator(self, env: jmcts.Env) -> jmcts.Evaluator:
        if self.network is not None and self.run is None:
            raise ValueError("--network needs --run, which has its weights")
        network = _load_network(env, self.run, self.network) if self.run else None
        if self.rollout_steps is None:
            return network or jmcts.Rollout()
        max_steps = validate_int("--rollout-steps", self.rollout_steps, minimum=0)
        return jmcts.Rollout(max_steps=max_steps, bootstrap=network)


@dataclasses.dataclass(frozen=True)
class TimedSearchOptions(SearchOptions):
    """The search."""

    seconds: OptionalFloat = None
    """A time limit, compilation excluded. --simulations, if given, is a limit too."""

    def build_timed_search(self, env: jmcts.Env) -> Search:
        """Builds the search to call with `seconds`.

        Args:
            env: The env to search.

        Returns:
            A search whose budget and capacity suit the time limit, if there is one.

        Raises:
            ValueError: If an option is out of range, or `run` cannot be loaded for `env`.
        """
        if self.seconds is None:
            return self.build_search(env)
        seconds = validate_float("--seconds", self.seconds, above=0)
        tree_count = validate_int("--trees", self.trees)
        simulations = self.simulations
        if simulations is None:
            simulations = min(MAX_SIMULATIONS, MAX_VISITS // tree_count)
        state_bytes = count_bytes(jax.tree.leaves(jax.eval_shape(env.init, self.make_key())))
        node_bytes = _BYTES_PER_NODE + _BYTES_PER_EDGE * env.num_actions + state_bytes
        max_expansions = min(
            simulations,
            seconds * _NODES_PER_SECOND,
            _MAX_TREE_BYTES // (node_bytes * tree_count),
        )
        options = dataclasses.replace(self, simulations=simulations)
        return options.build_search(env, capacity=int(max_expansions) + 1)


def _load_network(
    env: jmcts.Env, run: Path, reference: str | None
) -> jmcts.Network | jmcts.ValueNetwork:
    # Flax and Orbax take seconds to import, and a search with rollouts needs neither.
    from jmcts import training

    network = None if reference is None else import_instance("--network", reference, env)
    return training.load(run, env=env, network=network)
