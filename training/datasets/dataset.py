"""`Dataset`, and the flat form in which its arrays are stored and read."""

import dataclasses
import json
from collections.abc import Mapping
from typing import TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

import jmcts
from jmcts.training.batch import Batch
from jmcts.training.identity.parameters import describe_parameters
from jmcts.training.presets import get_env_name
from jmcts.utils.pytrees import PyTree

# Arrays of shape [N, ...] by path, such as `value` or `observation/board`.
Columns: TypeAlias = dict[str, np.ndarray]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dataset:
    """N positions and their targets, as a pytree of NumPy arrays.

    The positions of an episode are consecutive, and in the order of play.

    Attributes:
        observation: The result of `env.observe`, a pytree of arrays of shape [N, ...].
        legal: True for the legal actions, shape [N, A].
        value: The value target, with the current player first, shape [N, P].
        policy: The search's policy, shape [N, A].
        q: The search's Q for the current player, shape [N, A]. It is 0 where it is not `visited`.
        visited: True where `q` is based on at least one simulation, shape [N, A].
        action: The action that was played, shape [N].
        player: The id of the current player, shape [N].
        episode: The index of the position's episode, shape [N].
        env_description: The result of `format_env_description`, which `train` compares with its
            env. None skips the comparison.
    """

    observation: PyTree
    legal: np.ndarray
    value: np.ndarray
    policy: np.ndarray
    q: np.ndarray
    visited: np.ndarray
    action: np.ndarray
    player: np.ndarray
    episode: np.ndarray
    env_description: str | None = dataclasses.field(default=None, metadata={"static": True})

    def __len__(self) -> int:
        return len(self.action)

    def select_batch(self, indices: ArrayLike | slice) -> Batch:
        """Selects positions for a `Learner` or a loss function.

        Args:
            indices: A slice, integer indices of shape [B], or a mask of shape [N].

        Returns:
            The positions and their targets.
        """
        batch = Batch(
            **{name: value for name, value in vars(self).items() if name in Batch._fields}
        )
        return jax.tree.map(lambda leaf: leaf[indices], batch)


def flatten_columns(fields: Mapping[str, PyTree] | Dataset) -> dict[str, PyTree]:
    """Names each leaf by its path.

    Args:
        fields: A dataset, or pytrees by field name.

    Returns:
        The leaves in pytree order. The keys of a path are joined by slashes.

    Raises:
        ValueError: If two leaves have the same name.
    """
    columns = {}
    for path, leaf in jax.tree.leaves_with_path(fields):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if name in columns:
            raise ValueError(f"two leaves of the dataset have the path {name!r}")
        columns[name] = leaf
    return columns


def format_env_description(env: jmcts.Env) -> str:
    """Describes the env of a dataset.

    Args:
        env: Any env.

    Returns:
        Its name, sizes and parameters, as a JSON object.
    """
    sizes = {"num_actions": int(env.num_actions), "num_players": int(env.num_players)}
    return json.dumps({"name": get_env_name(env)} | sizes | describe_parameters(env))
