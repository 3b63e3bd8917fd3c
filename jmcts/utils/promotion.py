"""JAX's default promotion rules, for libraries that depend on them."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def use_standard_promotion() -> Iterator[None]:
    """Allows implicit rank and dtype promotion in a `with` block or a decorated function."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
