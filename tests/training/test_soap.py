import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jmcts.training.soap import scale_by_soap

pytestmark = pytest.mark.compile_bound


def transform_gradients(transformation, gradients):
    """Returns the direction for each gradient along the first axis, and the final state."""

    def apply_update(state, gradient):
        return transformation.update(gradient, state)[::-1]

    state = transformation.init(jax.tree.map(lambda leaf: leaf[0], gradients))
    return jax.lax.scan(apply_update, state, gradients)[::-1]


def test_unrotated_parameters_get_adams_update():
    rng = np.random.default_rng(0)
    gradients = [rng.standard_normal((25, *shape), np.float32) for shape in [(), (3,), (600, 1)]]
    actual, _ = transform_gradients(scale_by_soap(), gradients)
    expected, _ = transform_gradients(optax.scale_by_adam(b2=0.99), gradients)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-3), actual, expected)


def test_each_axis_gets_the_eigenvectors_of_its_covariance():
    rng = np.random.default_rng(0)
    shape = (2, 3, 4)
    rotations = [np.linalg.qr(rng.standard_normal((size, size)))[0] for size in shape]
    factors = [rotation * 0.2 ** np.arange(len(rotation)) for rotation in rotations]
    gradients = np.einsum("ia,jb,kc,tabc->tijk", *factors, rng.standard_normal((100, *shape)))
    _, state = transform_gradients(scale_by_soap(), gradients.astype(np.float32))
    for basis, rotation in zip(state.moments.bases, rotations, strict=True):
        assert_allclose(np.abs(rotation.T @ basis), np.eye(len(basis)), atol=0.15)


def test_zero_gradients_give_no_update_and_keep_the_dtype():
    directions, state = transform_gradients(scale_by_soap(), jnp.zeros((3, 2, 2), jnp.bfloat16))
    assert directions.dtype == jnp.bfloat16
    assert not directions.any()
    assert_allclose(np.abs(state.moments.bases[0]), np.eye(2))


def test_a_regression_on_correlated_inputs_converges_faster_than_with_adam():
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.standard_normal((8, 8)))[0] * np.geomspace(1, 0.01, 8)
    batches = rng.standard_normal((1000, 4, 8)) @ mixing.T
    optimum = rng.standard_normal((8, 8))

    def compute_loss(params, inputs):
        return ((inputs @ (params - optimum)) ** 2).mean()

    def measure_error(transformation):
        def apply_update(carry, step):
            params, state = carry
            inputs, learning_rate = step
            direction, state = transformation.update(jax.grad(compute_loss)(params, inputs), state)
            return (params - learning_rate * direction, state), None

        params = jnp.zeros((8, 8))
        carry = (params, transformation.init(params))
        (params, _), _ = jax.lax.scan(apply_update, carry, (batches, jnp.linspace(0.03, 0, 1000)))
        return ((params - optimum) ** 2).mean()

    assert measure_error(scale_by_soap()) < 0.1 * measure_error(optax.scale_by_adam(b2=0.99))
