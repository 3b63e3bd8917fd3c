"""The cases of the `gpu` section, as picklable records."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Final, Literal

import jax
import numpy as np

import jmcts
from benchmarks import hashed, networks, programs
from benchmarks.programs import MctxLibrary, Program
from jmcts import envs

RuleName = Literal["puct", "gumbel"]
TreeSide = Literal["MCTS"] | MctxLibrary
GameName = Literal["connect_four", "go_9x9"]

MCTX_SIDE: Final = "mctx"
MODEL_SIDE = "model_alone"
_TREE_SIDES: tuple[TreeSide, ...] = ("MCTS", "mctx_compat", MCTX_SIDE)
_NOISELESS_POLICIES = {
    "puct": ("muzero_policy", {"dirichlet_fraction": 0.0, "temperature": 0.0}),
    "gumbel": ("gumbel_muzero_policy", {"gumbel_scale": 0.0}),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """One program to compile and time. The cases of one group and size are compared.

    Attributes:
        group: `"puct"` or `"gumbel"` on the hashed model, `"rollouts"`, or a game's name.
        sizes: The numbers of trees and of simulations, and on the hashed model of actions.
        side: What searches. `MCTX_SIDE` and `MODEL_SIDE` are the baselines of the others.
        build: Returns the program. It runs in a worker process, so it must be picklable.
        compile_cost: Roughly the seconds of compilation. The highest is compiled first.
        on_cpu: Whether to use the CPU device and its backend, and not the default device and
            the lockstep backend.
        command_buffers: Whether XLA may put loops into command buffers (CUDA graphs).
    """

    group: str
    sizes: tuple[int, ...]
    side: str
    build: Callable[[], Program]
    compile_cost: float = 10
    on_cpu: bool = False
    command_buffers: bool = False

    @property
    def name(self) -> str:
        """The name that `--cases` matches, such as `puct/1024x200x7/mctx`."""
        return f"{self.group}/{'x'.join(map(str, self.sizes))}/{self.side}"

    @property
    def simulation_count(self) -> int:
        """The simulations of one call, over all trees."""
        return self.sizes[0] * self.sizes[1]


def build_tree_program(
    rule_name: RuleName,
    side: TreeSide,
    num_trees: int,
    num_simulations: int,
    num_actions: int,
) -> Program:
    """Builds a search of the hashed model with no noise, so every side builds the same trees."""
    if side == "MCTS":
        rule = jmcts.PUCT(noise=0) if rule_name == "puct" else jmcts.Gumbel(noise=0)
        function = functools.partial(hashed.run_mcts, rule, num_simulations)
    else:
        policy_name, options = _NOISELESS_POLICIES[rule_name]
        mctx = programs.import_mctx(side)
        function = functools.partial(
            hashed.run_mctx_policy, mctx, policy_name, num_simulations, options=options
        )
    game = hashed.HashedGame(num_actions, sharpness=4.0)
    return Program(function, (game, jax.random.key(0), np.arange(num_trees, dtype=np.uint32)))


def build_game_program(
    game_name: GameName, side: str, num_trees: int, num_simulations: int, **network_options: int
) -> Program:
    """Builds a Gumbel search with a network: an MLP for Connect Four, and a ResNet for Go."""
    pgx_env = envs.from_pgx(game_name)
    game = pgx_env.game
    if game_name == "connect_four":
        apply = networks.apply_mlp
        params = networks.init_mlp((6, 7, 2), pgx_env.num_actions, **network_options)
    else:
        apply = networks.apply_resnet
        params = networks.init_resnet((9, 9, 17), pgx_env.num_actions, **network_options)

    if side == MCTX_SIDE:
        mctx = programs.import_mctx("mctx")
        function = programs.build_pgx_gumbel_search(mctx, game, apply, num_simulations)
        init = game.init
    elif side == MODEL_SIDE:
        function = programs.build_pgx_model_loop(game, apply, num_simulations)
        init = game.init
    else:
        env: jmcts.Env = pgx_env if side == "from_pgx" else envs.ConnectFour()
        function = programs.build_gumbel_search(env, apply, num_simulations)
        init = env.init
    return Program(function, (params, jax.random.key(0), programs.init_states(init, num_trees)))


def build_rollout_program(num_trees: int, num_simulations: int) -> Program:
    """Builds the default search of Connect Four: UCT with rollouts and the solver."""
    env = envs.ConnectFour()
    mcts = jmcts.MCTS(env, num_simulations=num_simulations)
    states = programs.init_states(env.init, num_trees)
    return Program(functools.partial(programs.run_jmcts, mcts), (jax.random.key(0), states))


def create_tree_cases(rule_name: RuleName, *sizes: int) -> list[Case]:
    """Returns each side's case for the given numbers of trees, simulations and actions."""
    return [
        Case(rule_name, sizes, side, functools.partial(build_tree_program, rule_name, side, *sizes))
        for side in _TREE_SIDES
    ]


def create_game_cases(game_name: GameName, *sizes: int, **network_options: int) -> list[Case]:
    """Returns each side's case for the given numbers of trees and simulations."""
    native_sides = ["ConnectFour"] if game_name == "connect_four" else []
    compile_cost = 20 if game_name == "connect_four" else 40
    cases = []
    for side in (MCTX_SIDE, "from_pgx", *native_sides, MODEL_SIDE):
        build = functools.partial(build_game_program, game_name, side, *sizes, **network_options)
        cases.append(Case(game_name, sizes, side, build, compile_cost))
    return cases


def create_rollout_case(*sizes: int, on_cpu: bool = False) -> Case:
    """Returns the case for the given numbers of trees and simulations."""
    build = functools.partial(build_rollout_program, *sizes)
    if on_cpu:
        return Case("rollouts", sizes, "MCTS_on_cpu", build, compile_cost=5, on_cpu=True)
    return Case("rollouts", sizes, "MCTS", build, compile_cost=30)


# Cases are timed in this order. Those that need the most device memory are last.
GPU_CASES = [
    *create_tree_cases("puct", 1, 200, 7),
    *create_tree_cases("puct", 1024, 32, 7),
    *create_tree_cases("puct", 1024, 200, 7),
    *create_tree_cases("puct", 1024, 200, 82),
    *create_tree_cases("gumbel", 1024, 32, 82),
    *create_tree_cases("gumbel", 16_384, 32, 7),
    *create_tree_cases("gumbel", 256, 64, 362),
    *create_tree_cases("gumbel", 1024, 200, 7),
    *create_game_cases("connect_four", 1024, 32),
    *create_game_cases("go_9x9", 1024, 32),
    create_rollout_case(1, 200, on_cpu=True),
    *(create_rollout_case(num_trees, 200) for num_trees in (1, 64, 256, 4096, 65_536, 262_144)),
]

CPU_CASES = [
    *create_tree_cases("puct", 16, 32, 7),
    *create_tree_cases("gumbel", 16, 32, 7),
    *create_game_cases("connect_four", 16, 8),
    *create_game_cases("go_9x9", 4, 8, width=16, num_blocks=1),
    create_rollout_case(1, 32, on_cpu=True),
    create_rollout_case(16, 32),
]
