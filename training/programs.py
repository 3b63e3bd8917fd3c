"""Jitted functions that can be compiled ahead of their first call, in parallel threads."""

import concurrent.futures
import functools
import os
from collections.abc import Callable

import jax

from jmcts.backend.compilation import get_compiler_options, jit_search
from jmcts.backend.config import get_default_platform
from jmcts.utils.pytrees import PyTree

# For a program whose compilation takes longer than all its calls. On pgx's Othello, a search
# compiles in two thirds of the time under these options, and is as fast at small budgets.
_FAST_COMPILATION_OPTIONS = {
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
}


class Program:
    """A function under `jit_search`, whose compilation can run in the background.

    Args:
        function: A function of positional pytrees of arrays.
        is_auxiliary: Whether it takes so little of a run's time that `start_compilation` should
            optimize it less on a CPU, where compilation competes with training for the cores.
        **jit_options: Further arguments of `jax.jit`, except static arguments.
    """

    def __init__(
        self, function: Callable[..., PyTree], *, is_auxiliary: bool = False, **jit_options: PyTree
    ) -> None:
        self._is_auxiliary = is_auxiliary
        self._function = function
        self._jit_options = jit_options
        self._jitted = jit_search(**jit_options)(function)
        self._compilation: concurrent.futures.Future[jax.stages.Compiled] | None = None

    def start_compilation(self, *arguments: PyTree) -> concurrent.futures.Future:
        """Traces the function, and compiles it in another thread. A second call does neither.

        Tracing stays in the calling thread, because JAX's contexts are thread-local.

        Args:
            *arguments: Arrays or `jax.ShapeDtypeStruct`s, with the shapes, dtypes and shardings
                of the arguments of every later call.

        Returns:
            The compilation.
        """
        if self._compilation is None or self._compilation.cancelled():
            options: dict[str, PyTree] = get_compiler_options()
            is_optimizing = not jax.config.values["jax_disable_most_optimizations"]
            if self._is_auxiliary and is_optimizing and get_default_platform() == "cpu":
                options = options | _FAST_COMPILATION_OPTIONS
            jitted = jax.jit(self._function, compiler_options=options, **self._jit_options)
            self._compilation = _get_compiler_pool().submit(jitted.lower(*arguments).compile)
        return self._compilation

    def __call__(self, *arguments: PyTree) -> PyTree:
        """Dispatches the function. It waits for the compilation, but not for the results."""
        compilation = self._compilation
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments))
        if compilation is None or compilation.cancelled() or is_traced:
            return self._jitted(*arguments)
        # On a mesh, a scalar argument is copied from one device to the others.
        with jax.transfer_guard_device_to_device("allow"):
            return compilation.result()(*arguments)


def attach_shardings(shardings: PyTree, shapes: PyTree) -> PyTree:
    """Describes sharded arguments for `Program.start_compilation`.

    Args:
        shardings: A pytree prefix of `shapes`, or None for the default device.
        shapes: A pytree of `jax.ShapeDtypeStruct`s.

    Returns:
        `shapes`, with the sharding of each leaf.
    """
    if shardings is None:
        return shapes

    def attach_to_subtree(sharding: jax.sharding.Sharding, subtree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.update(sharding=sharding), subtree)

    return jax.tree.map(attach_to_subtree, shardings, shapes)


@functools.cache
def _get_compiler_pool() -> concurrent.futures.ThreadPoolExecutor:
    """Has one thread for each core, so that a program submitted later delays no earlier one."""
    return concurrent.futures.ThreadPoolExecutor(os.cpu_count(), "jmcts-compiler")
