"""The options that connect the processes of a multi-host run."""

import dataclasses
import os
import sys
from typing import Annotated

import jax

from jmcts.cli.options import (
    OptionalInt,
    describe_optional,
)
from jmcts.utils.validation import validate_int

_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2


@dataclasses.dataclass(frozen=True)
class DistributedOptions:
    """Several processes, which all run the same command."""

    distributed: bool = False
    """Detect the other processes from Slurm, Open MPI or a TPU pod."""
    coordinator: Annotated[str | None, describe_optional(str)] = None
    """Or connect manually: the HOST:PORT of process 0."""
    num_processes: OptionalInt = None
    """With --coordinator: the number of processes."""
    process_id: OptionalInt = None
    """With --coordinator: the index of this process, from 0."""

    def connect_processes(self) -> None:
        """Initializes `jax.distributed`, if any of the options is set.

        Raises:
            ValueError: If the manual options are incomplete or out of range.
        """
        manual_options = (self.coordinator, self.num_processes, self.process_id)
        if not self.distributed:
            if all(option is None for option in manual_options):
                return
            if None in manual_options:
                raise ValueError(
                    "--coordinator, --num-processes and --process-id must be given together"
                )
            process_count = validate_int("--num-processes", self.num_processes)
            validate_int("--process-id", self.process_id, minimum=0, maximum=process_count - 1)
        # The CPU collectives library logs to standard output, which is reserved for the result.
        sys.stdout = os.fdopen(os.dup(_STDOUT_DESCRIPTOR), "w")
        os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
        # By default JAX intercepts SIGTERM, and the coordinator listens on every interface.
        jax.config.update("jax_enable_preemption_service", False)
        is_loopback = str(self.coordinator).startswith(("localhost:", "127."))
        jax.distributed.initialize(
            *manual_options, coordinator_bind_address=self.coordinator if is_loopback else None
        )
