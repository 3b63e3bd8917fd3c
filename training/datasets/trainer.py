"""Fitting a network to a dataset, as a source of iterations for the training loop."""

import math
from concurrent.futures import Future
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

import jmcts
from jmcts.backend.sharding import make_auto_mesh
from jmcts.training.adapters.network import Module, NetworkEvaluator, Weights
from jmcts.training.batch import Batch
from jmcts.training.config import Config
from jmcts.training.datasets.dataset import Columns
from jmcts.training.datasets.inspection import inspect_dataset
from jmcts.training.datasets.sampling import ShuffledRows, split_dataset
from jmcts.training.datasets.source import DatasetLike, DatasetSource
from jmcts.training.faults import FAULT_MESSAGES
from jmcts.training.learner import Learner, LearnerState, convert_progress
from jmcts.training.losses import Loss
from jmcts.training.programs import Program, attach_shardings
from jmcts.training.trainable import Phase
from jmcts.utils.validation import validate_float, validate_key

DEFAULT_HELD_OUT_FRACTION = 0.05

# The held-out loss is computed in every iteration, so these bound the sample that it is taken on.
_MIN_HELD_OUT_SAMPLE_SIZE = 2**12
_MAX_HELD_OUT_SAMPLE_BYTES = 2**27


class FitState(NamedTuple):
    """The complete state of fitting. Checkpoints store the field names."""

    weights: Weights
    optimizer_state: optax.OptState
    key: Array  # [] constant; each update folds in its indices
    iteration: Array  # [] the number of completed iterations, which determines the next rows


class DatasetTrainer:
    """A `Trainable` whose iterations are `config.num_updates` updates on a dataset.

    The constructor reads the whole dataset once, to check it.

    Args:
        env: The env, which must have `observe`.
        config: The settings. Those of self-play and of the replay buffer have no effect.
        dataset: As for `train`. Every process of a mesh must be able to read all of it.
        held_out_fraction: The share of positions that are never trained on.
        network: See `Learner`.
        optimizer: See `Learner`.
        loss: See `Learner`.
        initial_weights: See `Learner`.
        mesh: The devices to train on. Each has a share of each batch, rounded up.

    Attributes:
        learner: The network, the loss and the optimizer.
        model: The network, as an `apply` function for an evaluator.
        dataset_description: What identifies the dataset and its split, as JSON values.

    Raises:
        TypeError: If an argument or an array has the wrong type.
        ValueError: If the dataset is damaged, or does not suit the env, the network or the loss.
        OSError: If a file is missing or cannot be read.
    """

    def __init__(
        self,
        env: jmcts.Env,
        config: Config,
        dataset: DatasetLike,
        *,
        held_out_fraction: float = DEFAULT_HELD_OUT_FRACTION,
        network: Module | None = None,
        optimizer: optax.GradientTransformation | None = None,
        loss: Loss | None = None,
        initial_weights: object = None,
        mesh: Mesh | None = None,
    ) -> None:
        held_out_fraction = validate_float("held_out_fraction", held_out_fraction, minimum=0)
        if held_out_fraction >= 1:
            raise ValueError(f"held_out_fraction must be below 1, got {held_out_fraction}")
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
        self.mesh = make_auto_mesh(mesh) if mesh else None
        self.model = self.learner.model
        self._num_devices = self.mesh.size if self.mesh else 1
        self._batch_size = math.ceil(config.batch_size / self._num_devices) * self._num_devices

        self._source = DatasetSource(dataset, env)
        if loss is None:
            self._require_targets()
        self._check_loss()
        summary = inspect_dataset(self._source, num_actions=env.num_actions, bounded=config.bounded)
        self._return_magnitude = 0.0  # keeps the scale of a warm start
        if initial_weights is None:
            target_name = "q" if self.learner.has_q_head else "value"
            self._return_magnitude = summary.return_magnitudes.get(target_name, 0.0)
        self._training_rows, held_out_rows = split_dataset(
            self._source, held_out_fraction, config.seed
        )
        self._held_out_batches = self._read_held_out_batches(held_out_rows)
        self.dataset_description: dict[str, object] = {
            "positions": self._source.row_count,
            "held_out_positions": held_out_rows.row_count,
            "checksum": summary.checksum,
        }

        replicated = NamedSharding(self.mesh, PartitionSpec()) if self.mesh else None
        self._sharding = replicated
        self._init_program = Program(self._create_state, out_shardings=replicated)
        self._update_program = Program(self._apply_update, out_shardings=replicated)
        self._held_out_program = Program(self._compute_held_out_metrics)
        self._compiled_shard = jax.jit(lambda state: state, out_shardings=replicated)

    def init(self, key: Array) -> FitState:
        """See `Trainable.init`."""
        return self._init_program(validate_key("key", key))

    def step(self, state: FitState, progress: ArrayLike = 0.0) -> tuple[FitState, dict[str, Array]]:
        """Runs one iteration.

        Args:
            state: The current state, which stays valid.
            progress: The completed fraction of the run, from 0 to 1.

        Returns:
            The next state, and scalar metrics: `updates`, the means of the loss's metrics over
            those updates, and each of them as `held_out_NAME` for the new weights.

        Raises:
            ValueError: If a file of the dataset has changed.
        """
        num_updates = self.config.num_updates
        first_update = int(state.iteration) * num_updates
        progress = convert_progress(progress)
        update_metrics = []
        for update_index in range(num_updates):
            position = (first_update + update_index) * self._batch_size
            batch = self._shard_batch(self._training_rows.read_rows(position, self._batch_size))
            state, metrics = self._update_program(state, batch, np.int32(update_index), progress)
            update_metrics.append(metrics)
        held_out_results = [
            self._held_out_program(state, batch) for batch in self._held_out_batches
        ]

        metrics = {"updates": jax.device_put(num_updates)} | _average_metrics(update_metrics)
        held_out_metrics = _average_metrics(held_out_results)
        metrics |= {f"held_out_{name}": mean for name, mean in held_out_metrics.items()}
        return state, metrics

    @property
    def phases(self) -> dict[str, Phase]:
        """See `Trainable.phases`."""
        return {"learning": self.step}

    def start_compilation(self) -> list[Future]:
        """See `Trainable.start_compilation`."""
        key = jax.random.key(self.config.seed)
        state = attach_shardings(self._sharding, jax.eval_shape(self.init, key))
        batch = self._shard_batch(self._training_rows.read_rows(0, self._batch_size))
        compilations = [
            self._update_program.start_compilation(state, batch, np.int32(0), convert_progress(0)),
            self._init_program.start_compilation(key),
        ]
        if self._held_out_batches:
            batch = self._held_out_batches[0]
            compilations.append(self._held_out_program.start_compilation(state, batch))
        return compilations

    def evaluator(self, state: FitState) -> NetworkEvaluator:
        """See `Trainable.evaluator`."""
        # An array from the host is not committed to a device, so it also works with any mesh.
        return self.model.create_evaluator(jax.device_put(jax.device_get(state.weights)))

    def shard_state(self, state: FitState) -> FitState:
        """See `Trainable.shard_state`."""
        return self._compiled_shard(state)

    def _require_targets(self) -> None:
        """Checks that the dataset has what the default loss reads."""
        head = "q" if self.learner.has_q_head else self.config.head
        target_names = {"policy": ("value", "policy"), "q": ("q",), "value": ("value",)}
        available_names = self._source.row_types.keys()
        missing_names = [name for name in target_names[head] if name not in available_names]
        if not missing_names:
            return
        name = missing_names[0]
        size = self.env.num_players if name == "value" else self.env.num_actions
        message = f"the dataset lacks {name}, of shape (N, {size}), which head={head!r} learns"
        for other_head, names in target_names.items():
            if available_names >= set(names):
                raise ValueError(f"{message}; its targets suit head={other_head!r}")
        raise ValueError(message)

    def _check_loss(self) -> None:
        shapes = {
            name: jax.ShapeDtypeStruct((self._batch_size, *row_type.shape), row_type.dtype)
            for name, row_type in self._source.row_types.items()
        }
        metric_names = self.learner.check_batch(self._source.build_batch(shapes))
        if reserved_names := sorted(set(metric_names) & {"updates", "episodes", *FAULT_MESSAGES}):
            raise ValueError(f"loss returned the metrics {reserved_names}, which the trainer uses")

    def _read_held_out_batches(self, rows: ShuffledRows) -> list[Batch]:
        """Returns a fixed random sample, in batches of one size so that one program suffices."""
        sample_size = min(
            rows.row_count,
            max(self._batch_size * self.config.num_updates // 2, _MIN_HELD_OUT_SAMPLE_SIZE),
            math.ceil(_MAX_HELD_OUT_SAMPLE_BYTES / self._source.row_bytes),
        )
        batch_count = math.ceil(sample_size / self._batch_size)
        batch_size = sample_size // max(batch_count, 1)
        if batch_size > self._num_devices:
            batch_size -= batch_size % self._num_devices
        return [
            self._shard_batch(rows.read_rows(index * batch_size, batch_size))
            for index in range(batch_count)
        ]

    def _shard_batch(self, columns: Columns) -> Batch:
        def shard_leaf(leaf: np.ndarray) -> Array:
            if self.mesh is None:
                return jax.device_put(leaf)
            is_divisible = len(leaf) % self._num_devices == 0
            spec = PartitionSpec(self.mesh.axis_names if is_divisible else None)
            # Every process has read the same rows, and transfers those of its own devices.
            return jax.make_array_from_callback(
                leaf.shape, NamedSharding(self.mesh, spec), leaf.__getitem__
            )

        return jax.tree.map(shard_leaf, self._source.build_batch(columns))

    def _create_state(self, key: Array) -> FitState:
        weights_key, training_key = jax.random.split(key)
        learner_state = self.learner.fit_scale(
            self.learner.init(weights_key), self._return_magnitude
        )
        return FitState(*learner_state, key=training_key, iteration=jnp.int32(0))

    def _compute_held_out_metrics(self, state: FitState, batch: Batch) -> dict[str, Array]:
        learner_state = LearnerState(state.weights, state.optimizer_state)
        return self.learner.compute_metrics(learner_state, batch)

    def _apply_update(
        self, state: FitState, batch: Batch, update_index: Array, progress: Array
    ) -> tuple[FitState, dict[str, Array]]:
        key = jax.random.fold_in(jax.random.fold_in(state.key, state.iteration), update_index)
        symmetry_key, update_key = jax.random.split(key)
        # A target such as a board's ownership would no longer match its observation.
        if batch.extras is None:
            batch = batch.apply_symmetry(symmetry_key, self.env)
        learner_state, metrics = self.learner.update(
            update_key, LearnerState(state.weights, state.optimizer_state), batch, progress
        )
        is_last_update = update_index == self.config.num_updates - 1
        iteration = jnp.where(is_last_update, state.iteration + 1, state.iteration)
        return FitState(*learner_state, key=state.key, iteration=iteration), metrics


def _average_metrics(batch_metrics: list[dict[str, Array]]) -> dict[str, Array]:
    if not batch_metrics:
        return {}
    return jax.tree.map(lambda *values: np.mean(values), *jax.device_get(batch_metrics))
