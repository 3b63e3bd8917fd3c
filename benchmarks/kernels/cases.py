"""The cases of the `kernels` section. Unless named otherwise, the env is Connect Four."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jmcts
from benchmarks import hashed, networks, programs
from benchmarks.programs import MctxLibrary, Program, SearchOutputs
from jmcts import envs, mctx_compat
from jmcts.core.env import State

NUM_TREES = 1024
_SHORT_BUDGET = 32
_LONG_BUDGET = 400
_WORKER_COUNT = 16
_ENSEMBLE_SIZE = 8
_TRAINING_MOVE_COUNT = 8


class Case(NamedTuple):
    """One program whose kernels are counted."""

    name: str  # "feature/side"
    num_simulations: int  # of one tree in one call, which divides the counts
    build: Callable[[int], Program]  # takes `num_simulations`


@jmcts.part
class OptimisticRule:
    """A rule as a user would write it, with only a `score`."""

    bonus: float = 1.0

    def score(self, edges: jmcts.Edges) -> Array:
        return edges.q + self.bonus / (1 + edges.visits)


def create_network(env: jmcts.Env) -> jmcts.Network:
    """Returns a one-layer network for `env`."""
    observation = jax.eval_shape(lambda key: env.observe(env.init(key)), jax.random.key(0))
    params = networks.init_linear(observation.shape, env.num_actions)
    return jmcts.Network(networks.apply_linear, params)


def create_search(
    num_simulations: int,
    env: jmcts.Env | None = None,
    rule: jmcts.Rule | None = None,
    parallel: jmcts.Scheme | None = None,
) -> jmcts.MCTS:
    """Returns a search with a one-layer network. The defaults are Connect Four and PUCT."""
    env = env or envs.ConnectFour()
    return jmcts.MCTS(
        env,
        rule=rule or jmcts.PUCT(),
        evaluator=create_network(env),
        num_simulations=num_simulations,
        parallel=parallel,
    )


def build_search(search: jmcts.MCTS) -> Program:
    """Builds a batched search. Its weights and float options are arguments, not constants."""
    return Program(programs.run_jmcts, (search, jax.random.key(0), _get_state_shapes(search.env)))


def _get_state_shapes(env: jmcts.Env, batch_size: int = NUM_TREES) -> State:
    return jax.eval_shape(lambda: programs.init_states(env.init, batch_size))


def _build_rollout_search(num_simulations: int, parallel: jmcts.Scheme | None = None) -> Program:
    env = envs.ConnectFour()
    return build_search(jmcts.MCTS(env, num_simulations=num_simulations, parallel=parallel))


def _build_three_player_search(num_simulations: int) -> Program:
    game = hashed.MultiplayerHashedGame(7, num_players=3)
    evaluator = jmcts.Network(game.predict)
    return build_search(
        jmcts.MCTS(game, rule=jmcts.PUCT(), evaluator=evaluator, num_simulations=num_simulations)
    )


def _build_policy(library: MctxLibrary, policy_name: str, num_simulations: int) -> Program:
    mctx = programs.import_mctx(library)
    env = envs.ConnectFour()

    def evaluate(params: networks.Params, states: State) -> tuple[Array, Array]:
        logits, values = networks.apply_linear(params, jax.vmap(env.observe)(states))
        logits = jnp.where(jax.vmap(env.legal_actions)(states), logits, jnp.finfo(logits.dtype).min)
        return logits, jnp.where(jax.vmap(env.is_terminal)(states), 0, values)

    def recurrent_fn(
        params: networks.Params, key: Array, actions: Array, states: State
    ) -> tuple[mctx_compat.RecurrentFnOutput, State]:
        step = jax.vmap(env.step, in_axes=(None, 0, 0))(key, states, actions)
        logits, values = evaluate(params, step.state)
        is_first_player = jax.vmap(env.player)(states) == 0
        output = mctx.RecurrentFnOutput(
            reward=jnp.where(is_first_player, step.reward[:, 0], step.reward[:, 1]),
            discount=-step.discount,
            prior_logits=logits,
            value=values,
        )
        return output, step.state

    def search(params: networks.Params, key: Array, states: State) -> SearchOutputs:
        logits, values = evaluate(params, states)
        root = mctx.RootFnOutput(prior_logits=logits, value=values, embedding=states)
        invalid_actions = ~jax.vmap(env.legal_actions)(states)
        policy = getattr(mctx, policy_name)
        output = policy(params, key, root, recurrent_fn, num_simulations, invalid_actions)
        return programs.read_policy_output(output)

    return Program(search, (create_network(env).params, jax.random.key(0), _get_state_shapes(env)))


def _build_stochastic_policy(library: MctxLibrary, num_simulations: int) -> Program:
    mctx = programs.import_mctx(library)
    search = functools.partial(hashed.run_stochastic_policy, mctx, num_simulations)
    root_hashes = jax.ShapeDtypeStruct((NUM_TREES,), jnp.uint32)
    return Program(search, (hashed.HashedGame(7), jax.random.key(0), root_hashes))


def _build_reuse(num_simulations: int) -> Program:
    def play_move(
        mcts: jmcts.MCTS, key: Array, states: State, trees: jmcts.Tree
    ) -> tuple[State, jmcts.Tree]:
        result = mcts.search_batch(key, states, tree=trees)
        step = jax.vmap(mcts.env.step, in_axes=(None, 0, 0))(key, states, result.action)
        return step.state, jmcts.advance(result.tree, result.action, step.state)

    mcts = create_search(num_simulations)
    states = _get_state_shapes(mcts.env)
    trees = jax.eval_shape(jax.vmap(mcts.empty_tree), states)
    return Program(play_move, (mcts, jax.random.key(0), states, trees))


def _build_ensemble(num_simulations: int) -> Program:
    mcts = create_search(num_simulations)
    states = _get_state_shapes(mcts.env, NUM_TREES // _ENSEMBLE_SIZE)
    ensemble = jmcts.Ensemble(mcts, _ENSEMBLE_SIZE)
    return Program(programs.run_jmcts, (ensemble, jax.random.key(0), states))


def _build_episodes(num_simulations: int) -> Program:
    def play_episodes(mcts: jmcts.MCTS, key: Array) -> jmcts.Episodes:
        return jmcts.run_episodes(key, mcts.env, mcts, num_episodes=NUM_TREES, max_steps=42)

    mcts = create_search(num_simulations, rule=jmcts.Gumbel())
    return Program(play_episodes, (mcts, jax.random.key(0)))


def _build_training_step(num_simulations: int) -> Program:
    from jmcts import training  # It takes seconds to import, and no other case needs it.

    env = envs.ConnectFour()
    config = training.preset(
        env,
        num_moves=_TRAINING_MOVE_COUNT,
        num_simulations=num_simulations // _TRAINING_MOVE_COUNT,
        # Fixed, so that the counts do not depend on the host's preset.
        network="mlp",
        width=160,
        num_blocks=2,
        optimizer="muon",
    )
    trainer = training.Trainer(env, config)
    return Program(trainer.step, (jax.eval_shape(trainer.init, jax.random.key(0)),))


def _create_network_case(
    feature: str,
    num_simulations: int = _LONG_BUDGET,
    env: jmcts.Env | None = None,
    rule: jmcts.Rule | None = None,
    parallel: jmcts.Scheme | None = None,
) -> Case:
    def build(num_simulations: int) -> Program:
        return build_search(create_search(num_simulations, env, rule, parallel))

    return Case(f"{feature}/MCTS", num_simulations, build)


def _create_policy_cases(feature: str, policy_name: str, num_simulations: int) -> list[Case]:
    return [
        Case(
            f"{feature}/{library}",
            num_simulations,
            functools.partial(_build_policy, library, policy_name),
        )
        for library in ("mctx_compat", "mctx")
    ]


def create_cases() -> list[Case]:
    """Returns all cases. The first three features are the main searches at their defaults."""
    leaf_parallel = jmcts.LeafParallel(_WORKER_COUNT)
    return [
        _create_network_case("gumbel", _SHORT_BUDGET, rule=jmcts.Gumbel()),
        *_create_policy_cases("gumbel", "gumbel_muzero_policy", _SHORT_BUDGET),
        _create_network_case("puct"),
        *_create_policy_cases("puct", "muzero_policy", _LONG_BUDGET),
        Case("rollouts/MCTS", _LONG_BUDGET, _build_rollout_search),
        _create_network_case("custom_rule", rule=OptimisticRule()),
        Case("three_players/MCTS", _LONG_BUDGET, _build_three_player_search),
        _create_network_case("chance_pig", env=envs.Pig()),
        _create_network_case("chance_grid_world", env=envs.GridWorld(slip=0.1)),
        *(
            Case(
                f"stochastic_muzero/{library}",
                _LONG_BUDGET,
                functools.partial(_build_stochastic_policy, library),
            )
            for library in ("mctx_compat", "mctx")
        ),
        _create_network_case("tree_parallel", parallel=jmcts.TreeParallel(_WORKER_COUNT)),
        _create_network_case("virtual_loss", parallel=jmcts.VirtualLoss(_WORKER_COUNT)),
        _create_network_case("wu_uct", parallel=jmcts.WUUCT(_WORKER_COUNT)),
        _create_network_case("bu_uct", parallel=jmcts.BUUCT(_WORKER_COUNT)),
        _create_network_case("wu_uct_window", parallel=jmcts.WUUCT(_WORKER_COUNT, window=True)),
        # Workers that share a leaf need a random evaluator.
        Case(
            "leaf_parallel/MCTS",
            _LONG_BUDGET,
            functools.partial(_build_rollout_search, parallel=leaf_parallel),
        ),
        Case("reuse/MCTS", _LONG_BUDGET, _build_reuse),
        Case("ensemble/MCTS", _LONG_BUDGET, _build_ensemble),
        # The loop over moves depends on data, so one move is counted.
        Case("run_episodes/MCTS", _SHORT_BUDGET, _build_episodes),
        Case("training_step/Trainer", _TRAINING_MOVE_COUNT * 24, _build_training_step),
    ]
