"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each parameter's gradient covariances.

Each axis of a matrix or of a convolution kernel has its own basis. Vectors, and axes too long for
a QR decomposition to be cheap, keep the standard basis, in which SOAP is Adam.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jmcts.utils.pytrees import PyTree

_MEAN_DECAY = 0.9
_VARIANCE_DECAY = 0.99
_COVARIANCE_DECAY = 0.97
_EPSILON = 1e-10
_MAX_AXIS_SIZE = 512
_REFRESH_INTERVAL = 20
_INITIAL_REFRESH_COUNT = 5  # The bases start far from the eigenvectors.
# Keeps the basis vectors that no gradient has reached, as a share of the largest eigenvalue.
_RELATIVE_DAMPING = 1e-6


class _Moments(NamedTuple):
    """The statistics of one parameter. Checkpoints store the field names."""

    mean: Array  # of the rotated gradient
    variance: Array  # of the rotated gradient
    covariances: tuple[Array | None, ...]  # [n, n] for each axis, or None if it is not rotated
    bases: tuple[Array | None, ...]  # [n, n] for each axis, with a vector in each column


class SoapState(NamedTuple):
    """The state of `scale_by_soap`. Checkpoints store the field names."""

    # Optax and `DefaultOptimizer` look for this name, although it hides `tuple.count`.
    count: Array  # type: ignore[assignment]  # [] the number of updates so far
    moments: PyTree  # a `_Moments` for each parameter


def scale_by_soap() -> optax.GradientTransformation:
    """Creates the transformation from gradients to update directions, like `optax.scale_by_adam`.

    Returns:
        The transformation. Its state is float32, whatever the dtype of the parameters.
    """

    def init_state(params: PyTree) -> SoapState:
        return SoapState(jnp.int32(0), jax.tree.map(_create_moments, params))

    def transform_gradients(
        gradients: PyTree, state: SoapState, params: PyTree = None
    ) -> tuple[PyTree, SoapState]:
        count = state.count + 1
        exponent = count.astype(jnp.float32)
        bias_correction = jnp.sqrt(1 - _VARIANCE_DECAY**exponent) / (1 - _MEAN_DECAY**exponent)

        def compute_direction(gradient: Array, moments: _Moments) -> Array:
            direction = bias_correction * moments.mean / (jnp.sqrt(moments.variance) + _EPSILON)
            return _rotate(direction, moments.bases, inverse=True).astype(gradient.dtype)

        def refresh_all(moments: PyTree) -> PyTree:
            return jax.tree.map(lambda _, leaf: _refresh_bases(leaf), gradients, moments)

        moments = jax.tree.map(_add_gradient, gradients, state.moments)
        directions = jax.tree.map(compute_direction, gradients, moments)
        is_due = (count % _REFRESH_INTERVAL == 0) | (count <= _INITIAL_REFRESH_COUNT)
        moments = lax.cond(is_due, refresh_all, lambda moments: moments, moments)
        return directions, SoapState(count, moments)

    return optax.GradientTransformation(init_state, transform_gradients)  # type: ignore[arg-type]


def _create_moments(parameter: Array) -> _Moments:
    bases = tuple(
        jnp.eye(size, dtype=jnp.float32)
        if parameter.ndim > 1 and 1 < size <= _MAX_AXIS_SIZE
        else None
        for size in parameter.shape
    )
    zeros = jnp.zeros(parameter.shape, jnp.float32)
    return _Moments(zeros, zeros, jax.tree.map(jnp.zeros_like, bases), bases)


def _add_gradient(gradient: Array, moments: _Moments) -> _Moments:
    gradient = gradient.astype(jnp.float32)
    rotated = _rotate(gradient, moments.bases)
    covariances = list(moments.covariances)
    for axis, covariance in enumerate(moments.covariances):
        if covariance is not None:
            other_axes = [other for other in range(gradient.ndim) if other != axis]
            product = jnp.tensordot(gradient, gradient, (other_axes, other_axes))
            covariances[axis] = _COVARIANCE_DECAY * covariance + product
    return moments._replace(
        mean=_MEAN_DECAY * moments.mean + (1 - _MEAN_DECAY) * rotated,
        variance=_VARIANCE_DECAY * moments.variance + (1 - _VARIANCE_DECAY) * rotated**2,
        covariances=tuple(covariances),
    )


def _refresh_bases(moments: _Moments) -> _Moments:
    """Applies one step of orthogonal iteration to each basis, and moves the moments with it."""
    bases = list(moments.bases)
    variance = moments.variance
    for axis, (covariance, basis) in enumerate(zip(moments.covariances, bases, strict=True)):
        if covariance is None or basis is None:
            continue
        images = covariance @ basis
        eigenvalues = (basis * images).sum(0)
        largest = eigenvalues.max()
        images = images / jnp.where(largest > 0, largest, 1) + _RELATIVE_DAMPING * basis
        # The iteration converges to descending eigenvalues, so sorting first keeps each new vector
        # close to the one whose variance it inherits.
        order = jnp.argsort(-eigenvalues)
        bases[axis], _ = jnp.linalg.qr(images[:, order])
        variance = jnp.take(variance, order, axis, mode="clip")
    mean = _rotate(_rotate(moments.mean, moments.bases, inverse=True), tuple(bases))
    return _Moments(mean, variance, moments.covariances, tuple(bases))


def _rotate(array: Array, bases: tuple[Array | None, ...], *, inverse: bool = False) -> Array:
    """Expresses each axis of `array` in its basis, or with `inverse` in the standard basis."""
    for axis, basis in enumerate(bases):
        if basis is None:
            continue
        matrix = basis.T if inverse else basis
        # Either order of the operands keeps the axes of a matrix in place, with no transposition.
        if axis == 0:
            array = jnp.tensordot(matrix, array, (0, 0))
        else:
            array = jnp.moveaxis(jnp.tensordot(array, matrix, (axis, 0)), -1, axis)
    return array
