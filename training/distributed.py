"""Coordination between the processes of a run on `jax.distributed`.

Process 0 is the primary: only its clock counts, and only it reads and writes the run directory.
With one process, no method communicates.
"""

import json
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jmcts.training.errors import RunError
from jmcts.utils.pytrees import PyTree

T = TypeVar("T")


class ProcessGroup:
    """The processes that share a mesh. All must call the same methods in the same order.

    Args:
        mesh: The training mesh, or None for this process alone.

    Attributes:
        is_single_process: Whether this process is the only one in the group.
        is_primary: Whether this process is the first in the group.

    Raises:
        ValueError: If `mesh` spans several processes but not all of them.
    """

    def __init__(self, mesh: Mesh | None) -> None:
        process_count = len({device.process_index for device in mesh.devices.flat}) if mesh else 1
        if process_count not in (1, jax.process_count()):
            raise ValueError(
                f"mesh must span one process or all {jax.process_count()}, got {process_count}"
            )
        self.is_single_process = process_count == 1
        self.is_primary = self.is_single_process or jax.process_index() == 0

    def all_gather(self, values: float | Sequence[float]) -> np.ndarray:
        """Collects numbers from every process.

        Args:
            values: This process's numbers, with the same shape in every process.

        Returns:
            A float32 array of shape [processes, ...], with the primary's numbers first.
        """
        local_values = np.asarray(values, np.float32)
        if self.is_single_process:
            return local_values[None]
        return multihost_utils.process_allgather(local_values)

    def broadcast_from_primary(self, arrays: T) -> T:
        """Sends the primary's arrays to every process.

        Args:
            arrays: A pytree of NumPy arrays, with the same shapes and dtypes in every process.

        Returns:
            The primary's `arrays`.
        """
        if self.is_single_process:
            return arrays
        received = multihost_utils.broadcast_one_to_all(arrays)
        return jax.tree.map(lambda leaf, local: np.asarray(leaf, local.dtype), received, arrays)

    def broadcast_json(self, value: PyTree) -> PyTree:
        """Sends a value of any size from the primary to every process.

        Args:
            value: A value that JSON can represent. Only the primary's is used.

        Returns:
            The primary's `value`.
        """
        content = np.frombuffer(json.dumps(value).encode(), np.uint8)
        byte_count = int(self.all_gather(len(content))[0])
        return json.loads(self.broadcast_from_primary(np.resize(content, byte_count)).tobytes())

    def gather_to_host(self, arrays: T) -> T:
        """Copies all shards of device arrays to this process's host memory.

        Args:
            arrays: A pytree of JAX arrays, which may be sharded across processes.

        Returns:
            The same pytree with complete NumPy arrays.
        """
        if self.is_single_process:
            return jax.tree.map(np.array, arrays)
        return multihost_utils.process_allgather(arrays, tiled=True)

    def run_on_primary(self, function: Callable[[], T]) -> T | None:
        """Calls a function in the primary process. If it raises, every process raises.

        Args:
            function: The function, which the other processes do not call.

        Returns:
            The function's result in the primary, and None in the other processes.

        Raises:
            RunError: In the other processes, if `function` raised. The primary raises the
                original exception.
        """
        try:
            result = function() if self.is_primary else None
        except Exception:
            self._share_failure(has_failed=True)
            raise
        if self._share_failure(has_failed=False):
            raise RunError("process 0 has failed; its error message gives the cause")
        return result

    def _share_failure(self, *, has_failed: bool) -> bool:
        """Returns whether any process has failed."""
        return bool(self.all_gather(has_failed).any())
