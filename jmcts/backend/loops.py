"""Data-dependent loops, in the form that suits the backend in use."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jmcts.backend.base import Carry
from jmcts.backend.config import get_backend_name
from jmcts.backend.scalarization import is_scalar_code, join_arrays, scalarize, split_arrays
from jmcts.backend.tracing import trace_function
from jmcts.utils.pytrees import select_pytree

# Unrolled steps can share a kernel, but the time to compile them grows with their operations.
_MAX_UNROLLED_OPERATIONS = 2000
_MAX_UNROLLED_STEPS = 8
_MAX_SPLIT_ELEMENTS = 16


def run_while(
    is_running: Callable[[Carry], Array],
    step: Callable[[Carry], Carry],
    carry: Carry,
    *,
    expected_steps: int,
) -> Carry:
    """Computes `jax.lax.while_loop(is_running, step, carry)`, for use under `jax.vmap`.

    An accelerator reports a loop's condition to the host at each iteration. In lockstep, an
    iteration therefore takes many steps, and those past the end have no effect.

    Args:
        is_running: The loop's condition.
        step: The loop's body. In lockstep it is also called where the condition is false.
        carry: The initial carry.
        expected_steps: About how many steps to take between two tests of the condition.

    Returns:
        The final carry.
    """
    if get_backend_name() != "lockstep":
        return lax.while_loop(is_running, step, carry)

    def masked_step(carry: Carry) -> Carry:
        return select_pytree(is_running(carry), step(carry), carry)

    traced_step = trace_function(masked_step, carry).prune()

    def is_any_running(carry: Carry) -> Array:
        return is_true_in_any_tree(is_running(join_arrays(carry)))

    if not is_scalar_code(traced_step, _MAX_SPLIT_ELEMENTS):
        # A step is many kernels, so the test adds little, and a wasted step would cost more.
        return lax.while_loop(is_any_running, masked_step, carry)

    affordable_steps = _MAX_UNROLLED_OPERATIONS // len(list(traced_step.iterate_equations()))
    block_size = max(min(affordable_steps, _MAX_UNROLLED_STEPS, expected_steps), 1)
    block_count = max(-(-expected_steps // block_size), 1)
    scalar_step = scalarize(traced_step, _MAX_SPLIT_ELEMENTS)

    def run_block(_: Array, carry: Carry) -> Carry:
        return lax.fori_loop(0, block_size, lambda _, carry: scalar_step(carry), carry, unroll=True)

    def run_blocks(carry: Carry) -> Carry:
        return lax.fori_loop(0, block_count, run_block, carry)

    carry = split_arrays(carry, _MAX_SPLIT_ELEMENTS)
    if block_count == 1:  # Little code, which saves one test of the condition.
        carry = run_block(jnp.int32(0), carry)
    return join_arrays(lax.while_loop(is_any_running, run_blocks, carry))


@jax.custom_batching.custom_vmap
def is_true_in_any_tree(flag: Array) -> Array:
    """Makes a loop condition that all trees share, so that `jax.vmap` adds no select of the carry.

    Args:
        flag: Shape [].

    Returns:
        `flag`, or under `jax.vmap` whether it is True anywhere in the batch.
    """
    return flag


@is_true_in_any_tree.def_vmap
def _reduce_over_batch(size: int, is_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return is_true_in_any_tree(jnp.any(flags)), False
