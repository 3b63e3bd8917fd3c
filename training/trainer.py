"""The core of training by self-play: a pure `init` and `step`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

import jmcts
from jmcts.backend import sharding
from jmcts.backend.config import get_default_platform
from jmcts.planning.ensemble import Search
from jmcts.training import self_play
from jmcts.training.adapters.network import Module, NetworkEvaluator, Weights
from jmcts.training.batch import Batch
from jmcts.training.config import Config
from jmcts.training.examples import ExampleBuilder, TargetFunction
from jmcts.training.faults import FAULT_MESSAGES
from jmcts.training.learner import Learner, LearnerState, convert_progress
from jmcts.training.losses import Loss
from jmcts.training.programs import Program, attach_shardings
from jmcts.training.replay import ReplayBuffer
from jmcts.training.return_scale import ReturnScale
from jmcts.training.self_play import SelfPlayState, Trajectory
from jmcts.training.trainable import Phase
from jmcts.utils.pytrees import PyTree, remove_weak_types, select_pytree
from jmcts.utils.validation import require_attributes, validate_key

_REPLICATED: PyTree = PartitionSpec()


class TrainState(NamedTuple):
    """The complete state of training. Checkpoints store the field names."""

    weights: Weights
    optimizer_state: optax.OptState
    games: SelfPlayState  # [B, ...]
    waiting: Trajectory  # [B, T, ...] recent steps whose targets may depend on future moves
    replay: ReplayBuffer
    key: Array  # [] constant; each iteration folds in its index
    iteration: Array  # [] the number of completed iterations
    max_reward: Array | None = None  # [] the largest absolute reward so far; None if bounded


class Trainer:
    """Self-play and learning for any env, as pure functions of a `TrainState`.

    Args:
        env: The env, which must have `observe`.
        config: The settings, which also specify the default of each component.
        network: A Flax Linen, Flax NNX or Equinox module; see `Learner`.
        optimizer: Any Optax transformation; see `Learner`.
        loss: Maps `Outputs` and a `Batch` to a scalar and a dict of scalar metrics.
        targets: Maps the `Trajectory` of one game, shape [T, ...], to a pytree of the user's own
            targets, shape [T, ...], which the loss receives as `batch.extras`. A step's targets
            are read once its episode has ended. The function may have these attributes:
            `lookahead`, a number of later steps that suffices instead; and
            `symmetric(key, targets)`, which transforms one step's targets as `env.symmetric`
            does its observation. Without the latter, no symmetry is applied.
        search: Maps the current evaluator to the search that plays every move. It is traced once.
        initial_weights: The weights to start from; see `Learner`.
        mesh: The devices to train on, which may span processes. Each device has a share of the
            games and of each batch, rounded up. The network and the loss see the whole batch.

    Attributes:
        learner: The network, the loss and the optimizer.
        model: The network, as an `apply` function for an evaluator.
        num_games: `config.num_games`, rounded up to a multiple of the number of devices.

    Raises:
        TypeError: If an argument, or the result of a component, has the wrong type.
        ValueError: If a leaf of `initial_weights` or of a component's result has the wrong shape.
    """

    def __init__(
        self,
        env: jmcts.Env,
        config: Config,
        *,
        network: Module | None = None,
        optimizer: optax.GradientTransformation | None = None,
        loss: Loss | None = None,
        targets: TargetFunction | None = None,
        search: Callable[[NetworkEvaluator], Search] | None = None,
        initial_weights: object = None,
        mesh: Mesh | None = None,
    ) -> None:
        if search is not None and not callable(search):
            raise TypeError(
                "search must be a function from an evaluator to a search, got a "
                f"{type(search).__name__}"
            )
        self.learner = Learner(
            env,
            config,
            network=network,
            optimizer=optimizer,
            loss=loss,
            initial_weights=initial_weights,
        )
        self.env = env
        self.config = config
        self.mesh = sharding.make_auto_mesh(mesh) if mesh else None
        self.model = self.learner.model
        self._build_search = search
        self._is_warm_start = initial_weights is not None
        self._has_custom_loss = loss is not None
        self._examples = ExampleBuilder(env, config, self.learner.has_q_head, targets)
        self._num_devices = self.mesh.size if self.mesh else 1
        self.num_games = math.ceil(config.num_games / self._num_devices) * self._num_devices

        shardings = _get_state_shardings(self.mesh) if self.mesh else None
        self._shardings = shardings
        self._init_program = Program(
            self._use_own_mesh(self._create_state), is_auxiliary=True, out_shardings=shardings
        )
        self._self_play_program = Program(
            self._use_own_mesh(self._run_self_play),
            donate_argnums=1,
            out_shardings=(shardings, None),
        )
        self._learning_program = Program(
            self._use_own_mesh(self._run_learning),
            out_shardings=shardings.weights if shardings else None,  # all are replicated
        )
        # `init` needs its shapes too, and JAX's trace cache then spares a second trace.
        self._play_on_all_devices = jax.jit(
            self._map_over_devices(self._play_moves, (_REPLICATED, _REPLICATED, self._game_spec))
        )
        self._compiled_shard = jax.jit(lambda state: state, out_shardings=shardings)
        if any(part is not None for part in (network, optimizer, loss, targets, search)):
            self._check_components()

    def init(self, key: Array) -> TrainState:
        """Creates the initial state: new weights, new games and an empty replay buffer.

        Args:
            key: A PRNG key, which determines all random numbers in training.

        Returns:
            The state, sharded over the mesh if there is one.

        Raises:
            TypeError: If `key` is not a PRNG key.
        """
        return self._init_program(validate_key("key", key))

    def step(
        self, state: TrainState, progress: ArrayLike = 0.0
    ) -> tuple[TrainState, dict[str, Array]]:
        """Runs one iteration: `num_moves` moves in every game, then `num_updates` updates.

        Args:
            state: The current state. Its `waiting` and `replay` are donated, so continue only from
                the returned state. Its weights stay valid.
            progress: The completed fraction of the run, from 0 to 1. The updates of the default
                optimizer are multiplied by `1 - progress`.

        Returns:
            The next state, and scalar metrics. `updates` is the number applied, which is 0 until
            the first examples have targets. `loss` and the loss function's metrics, by default
            `policy_loss` and `value_loss`, are means over those updates, or 0. `episodes` is the
            number that ended or were truncated. `broken_observations`, `broken_searches`,
            `broken_rewards` and `broken_losses` (for a custom loss) are not 0 if one of those had
            NaN or infinity.
        """
        state, self_play_metrics = self._dispatch_self_play(state, progress)
        state, learning_metrics = self._dispatch_learning(state, progress)
        return state, self_play_metrics | learning_metrics

    @property
    def phases(self) -> dict[str, Phase]:
        """The two halves of `step`, each of which has its own compiled program."""
        return {"self_play": self._dispatch_self_play, "learning": self._dispatch_learning}

    def start_compilation(self) -> list[Future]:
        """Traces `init` and `step`, and compiles their three programs in parallel threads.

        Without this call, each is compiled at its first use. After it, they take only states with
        the shardings of `init` and `shard_state`.

        Returns:
            The compilations, for which `init` and `step` wait.
        """
        key = jax.random.key(self.config.seed)
        state = attach_shardings(self._shardings, jax.eval_shape(self.init, key))
        return [
            self._self_play_program.start_compilation(*_get_self_play_inputs(state)),
            self._init_program.start_compilation(key),
            self._learning_program.start_compilation(state, np.int32(0), convert_progress(0.0)),
        ]

    def evaluator(self, state: TrainState) -> NetworkEvaluator:
        """Creates an evaluator for `jmcts.MCTS` from the current weights.

        Args:
            state: The current state.

        Returns:
            A `jmcts.ValueNetwork` if `config.head` is "value", and otherwise a `jmcts.Network`. It
            has its own copy of the weights, on the default device.
        """
        weights = jax.tree.map(lambda leaf: leaf.addressable_data(0), state.weights)
        # An array from the host is not committed to a device, so it also works with any mesh.
        host_weights = jax.tree.map(np.array, jax.device_get(weights))
        return self.model.create_evaluator(jax.device_put(host_weights))

    def shard_state(self, state: TrainState) -> TrainState:
        """Transfers a state to the trainer's devices.

        Args:
            state: A complete state, for example of NumPy arrays.

        Returns:
            The state, sharded over the mesh if there is one.
        """
        return self._compiled_shard(state)

    def _check_components(self) -> None:
        """Traces each component, so that its errors precede compilation and any file."""
        key = jax.random.key(0)
        state = jax.eval_shape(self.init, key)
        metric_names = self.learner.check_batch(
            jax.eval_shape(self._use_own_mesh(self._sample_batch), key, state.replay)
        )
        if reserved_names := sorted(set(metric_names) & {"updates", "episodes", *FAULT_MESSAGES}):
            raise ValueError(f"loss returned the metrics {reserved_names}, which the trainer uses")

    def _dispatch_self_play(
        self, state: TrainState, progress: ArrayLike
    ) -> tuple[TrainState, dict[str, Array]]:
        played, metrics = self._self_play_program(*_get_self_play_inputs(state))
        return played._replace(optimizer_state=state.optimizer_state), metrics

    def _dispatch_learning(
        self, state: TrainState, progress: ArrayLike
    ) -> tuple[TrainState, dict[str, Array]]:
        progress = convert_progress(progress)
        call_metrics = []
        for first_index in range(0, self.config.num_updates, self._updates_per_call):
            learned, metrics = self._learning_program(
                state, jax.device_put(np.int32(first_index)), progress
            )
            state = learned._replace(games=state.games, waiting=state.waiting, replay=state.replay)
            call_metrics.append(metrics)
        return state, metrics if len(call_metrics) == 1 else _average_metrics(call_metrics)

    @functools.cached_property
    def _updates_per_call(self) -> int:
        """The updates of one call of the learning program: all of an iteration's, or one.

        On a CPU, XLA gives the gradient of a convolution its fast implementation only outside
        loops and conditionals. Inside them it is eight times slower.
        """
        platform = self.mesh.local_devices[0].platform if self.mesh else get_default_platform()
        is_single = platform == "cpu" and self.learner.has_convolutions()
        return 1 if is_single else self.config.num_updates

    def _create_state(self, key: Array) -> TrainState:
        config = self.config
        weights_key, games_key, training_key = jax.random.split(key, 3)
        states = self_play.sample_start_states(
            self.env, games_key, self.num_games, config.max_opening_moves
        )
        games = SelfPlayState(remove_weak_types(states), jnp.zeros(self.num_games, jnp.int32))
        weights, optimizer_state = self.learner.init(weights_key)
        max_reward = None if config.bounded else jnp.float32(0)
        _, trajectory_shapes, _ = jax.eval_shape(
            self._play_on_all_devices, training_key, weights, max_reward, games
        )

        def create_padding(num_steps: int) -> Trajectory:
            return jax.tree.map(
                lambda leaf: jnp.zeros((self.num_games, num_steps, *leaf.shape[2:]), leaf.dtype),
                trajectory_shapes,
            )

        example_shapes = jax.eval_shape(
            self._examples.create_examples, create_padding(config.num_moves), 0
        )
        replay_size = config.replay_size // config.num_games * self.num_games
        return TrainState(
            weights=weights,
            optimizer_state=optimizer_state,
            games=games,
            waiting=create_padding(self._examples.max_delay),
            replay=ReplayBuffer.create_empty(example_shapes, replay_size),
            key=training_key,
            iteration=jnp.int32(0),
            max_reward=max_reward,
        )

    def _run_self_play(
        self, state: TrainState, buffers: tuple[Trajectory, ReplayBuffer]
    ) -> tuple[TrainState, dict[str, Array]]:
        """Plays and stores the moves of one iteration. `state` has no optimizer state."""
        waiting, replay = buffers
        state = state._replace(waiting=waiting, replay=replay)
        self_play_key, _ = _split_iteration_key(state)
        games, trajectory, is_non_finite = self._play_on_all_devices(
            self_play_key, state.weights, state.max_reward, state.games
        )
        observations = jax.vmap(jax.vmap(self.env.observe))(trajectory.state)
        counts = {
            "episodes": (trajectory.ended | trajectory.cut).sum(),
            "broken_searches": is_non_finite.sum(),
            "broken_rewards": _has_non_finite((trajectory.reward, trajectory.discount)),
            "broken_observations": _has_non_finite(observations),
        }
        state = self._store_trajectory(state, trajectory)._replace(games=games)
        return state, _convert_counts(counts)

    def _run_learning(
        self, state: TrainState, first_index: Array, progress: Array
    ) -> tuple[TrainState, dict[str, Array]]:
        """Applies `_updates_per_call` updates, if there are examples, and averages their metrics.

        The result omits the self-play data, which XLA would have to copy.
        """
        _, update_key = _split_iteration_key(state)

        def apply_update(
            learner_state: LearnerState, update_index: Array
        ) -> tuple[LearnerState, dict[str, Array]]:
            batch_key = jax.random.fold_in(update_key, update_index)
            batch = self._sample_batch(batch_key, state.replay)
            return self.learner.update(
                jax.random.fold_in(batch_key, 2), learner_state, batch, progress
            )

        def run_updates(learner_state: LearnerState) -> tuple[LearnerState, dict[str, Array]]:
            update_indices = first_index + jnp.arange(self._updates_per_call, dtype=jnp.int32)
            learner_state, metrics = lax.scan(apply_update, learner_state, update_indices)
            return learner_state, jax.tree.map(jnp.mean, metrics)

        def skip_updates(learner_state: LearnerState) -> tuple[LearnerState, dict[str, Array]]:
            _, shapes = jax.eval_shape(run_updates, learner_state)
            return learner_state, jax.tree.map(jnp.zeros_like, shapes)

        has_examples = state.replay.added != 0
        previous = LearnerState(state.weights, state.optimizer_state)
        if self._updates_per_call == 1:
            updated, metrics = apply_update(previous, first_index)
            learner_state, loss_metrics = select_pytree(
                has_examples, (updated, metrics), (previous, jax.tree.map(jnp.zeros_like, metrics))
            )
        else:
            learner_state, loss_metrics = lax.cond(
                has_examples, run_updates, skip_updates, previous
            )
        counts = {
            "updates": jnp.where(has_examples, self.config.num_updates, 0),
            "broken_losses": _has_non_finite((loss_metrics["loss"], learner_state.weights))
            & self._has_custom_loss,
        }
        omitted: dict[str, PyTree] = {"games": None, "waiting": None, "replay": None}
        is_last_call = first_index + self._updates_per_call == self.config.num_updates
        iteration = state.iteration + is_last_call.astype(jnp.int32)
        state = state._replace(**learner_state._asdict(), **omitted, iteration=iteration)
        return state, loss_metrics | _convert_counts(counts)

    def _play_moves(
        self, key: Array, weights: Weights, max_reward: Array | None, games: SelfPlayState
    ) -> tuple[SelfPlayState, Trajectory, Array]:
        """Runs self-play on one device's games. The flag for NaN or infinity has shape [1]."""
        min_q_range: ArrayLike = 0.0
        if max_reward is not None:
            return_scale = ReturnScale(weights.scale, max_reward, self._is_warm_start)
            weights = weights._replace(scale=return_scale.self_play_scale)
            has_policy_head = not (self.learner.has_q_head or self.model.is_value_only)
            min_q_range = return_scale.compute_min_q_range(has_policy_head=has_policy_head)
        evaluator = self.model.create_evaluator(weights)
        if self._build_search is None:
            search = self_play.build_self_play_search(self.env, self.config, evaluator, min_q_range)
        else:
            search = self._build_search(evaluator)
            require_attributes("the result of search", search, ["search_batch"])
        games, trajectory, is_non_finite = self_play.generate_trajectory(
            key,
            search,
            self.config,
            games,
            env=self.env,
            record_next_state=self._examples.needs_next_state,
        )
        return games, trajectory, is_non_finite[None]

    def _store_trajectory(self, state: TrainState, trajectory: Trajectory) -> TrainState:
        """Appends to `waiting`, and moves its oldest unused steps to `replay` if they are ready."""
        num_moves = self.config.num_moves
        history = jax.tree.map(
            lambda older, newer: jnp.concatenate([older, newer], axis=1), state.waiting, trajectory
        )
        delay = state.iteration * num_moves - state.replay.added
        start_index = jnp.clip(self._examples.max_delay - delay, 0, self._examples.max_delay)
        examples = self._examples.create_examples(history, start_index)
        is_ready = self._examples.are_targets_ready(history, start_index)
        if state.max_reward is not None:
            previous = ReturnScale(state.weights.scale, state.max_reward, self._is_warm_start)
            updated = previous.add_batch(
                examples.value, history.reward, state.replay.added // num_moves
            )
            scale, max_reward = select_pytree(is_ready, updated[:2], previous[:2])
            state = state._replace(
                weights=state.weights._replace(scale=scale), max_reward=max_reward
            )
        return state._replace(
            waiting=jax.tree.map(lambda leaf: leaf[:, num_moves:], history),
            replay=state.replay.add_batch(examples, is_ready),
        )

    def _sample_batch(self, key: Array, replay: ReplayBuffer) -> Batch:
        """Returns one batch, to which each device contributes examples from its own games."""
        local_batch_size = math.ceil(self.config.batch_size / self._num_devices)

        def sample_local_batch(key: Array, replay: ReplayBuffer) -> Batch:
            sample_key, symmetry_key = jax.random.split(key)
            examples = replay.sample_batch(sample_key, local_batch_size)
            return self._examples.create_batch(symmetry_key, examples)

        replay_specs = ReplayBuffer(examples=self._game_spec, added=_REPLICATED)
        return self._map_over_devices(sample_local_batch, (replay_specs,))(key, replay)

    @property
    def _game_spec(self) -> PyTree:
        return PartitionSpec(self.mesh.axis_names) if self.mesh else None

    def _use_own_mesh(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Traces `function` under the trainer's mesh, as that of `jax.set_mesh` may be explicit."""
        if not self.mesh:
            return function
        abstract_mesh = self.mesh.abstract_mesh

        @functools.wraps(function)
        def run_under_mesh(*arguments: PyTree) -> PyTree:
            with jax.sharding.use_abstract_mesh(abstract_mesh):
                return function(*arguments)

        return run_under_mesh

    def _map_over_devices(
        self, function: Callable[..., PyTree], in_specs: tuple[PyTree, ...]
    ) -> Callable[..., PyTree]:
        """Runs `function(key, *shards)` with another key on each device, and joins the results.

        All other work is on whole arrays, which XLA partitions, so that a reduction in the user's
        network or loss covers all devices.
        """
        if not self.mesh:
            return function
        axis_names = self.mesh.axis_names

        def run_on_device(key: Array, *shards: PyTree) -> PyTree:
            return function(jax.random.fold_in(key, lax.axis_index(axis_names)), *shards)

        return jax.shard_map(
            run_on_device,
            mesh=self.mesh,
            in_specs=(_REPLICATED, *in_specs),
            out_specs=self._game_spec,
            check_vma=False,
        )


def _get_state_shardings(mesh: Mesh) -> TrainState:
    """Returns a pytree prefix of `TrainState` whose leaves are shardings."""
    replicated: PyTree = NamedSharding(mesh, _REPLICATED)
    sharded_by_game: PyTree = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return TrainState(
        weights=replicated,
        optimizer_state=replicated,
        games=sharded_by_game,
        waiting=sharded_by_game,
        replay=ReplayBuffer(examples=sharded_by_game, added=replicated),
        key=replicated,
        iteration=replicated,
        max_reward=replicated,
    )


def _get_self_play_inputs(state: TrainState) -> tuple[TrainState, tuple[Trajectory, ReplayBuffer]]:
    """Separates the buffers that self-play donates from the other fields that it reads."""
    omitted: dict[str, PyTree] = {"optimizer_state": None, "waiting": None, "replay": None}
    return state._replace(**omitted), (state.waiting, state.replay)


def _split_iteration_key(state: TrainState) -> Array:
    """Returns the keys of the current iteration's self-play and updates."""
    return jax.random.split(jax.random.fold_in(state.key, state.iteration))


def _convert_counts(counts: dict[str, Array]) -> dict[str, Array]:
    return {name: count.astype(jnp.float32) for name, count in counts.items()}


@jax.jit
def _average_metrics(call_metrics: list[dict[str, Array]]) -> dict[str, Array]:
    return jax.tree.map(lambda *values: jnp.stack(values).mean(), *call_metrics)


def _has_non_finite(tree: PyTree) -> Array:
    flags = [~jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]
    return jnp.stack(flags).any()
