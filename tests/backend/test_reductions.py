"""Row reductions against NumPy's."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jmcts import Stream
from jmcts.backend.reductions import masked_argmax, reduce_max, reduce_min, reduce_sum
from tests.games import KEY, make_keys

pytestmark = [pytest.mark.jax_versions, pytest.mark.compile_bound]


@pytest.mark.parametrize("size", [1, 7, 9, 32, 33, 82, 362, 4672])
def test_reductions_equal_numpys(size, backend_name):
    rng = np.random.default_rng(size)
    rows = np.float32(rng.normal(size=(20, size)) - rng.integers(5, size=(20, 1)))
    allowed = rng.random((20, size)) < 0.6

    @jax.jit
    @jax.vmap
    def reduce_rows(row, allowed):
        index = masked_argmax(row, allowed, Stream.of(KEY))
        return reduce_max(row), reduce_min(row), reduce_sum(row), index

    maxima, minima, sums, indices = reduce_rows(rows, allowed)
    assert_array_equal(maxima, rows.max(1))
    assert_array_equal(minima, rows.min(1))
    assert_allclose(sums, rows.sum(1), rtol=1e-4, atol=1e-3)
    expected = np.where(allowed.any(1), np.where(allowed, rows, -np.inf).argmax(1), -1)
    assert_array_equal(indices, expected)


@pytest.mark.parametrize("size", [18, 40])
def test_masked_argmax_breaks_ties_uniformly(size, backend_name):
    allowed = np.isin(np.arange(size), [0, 1, 2, 3, 11, size - 1])
    scores = np.float32(np.arange(size) != 3)
    select_indices = jax.jit(jax.vmap(lambda key: masked_argmax(scores, allowed, Stream.of(key))))
    frequencies = np.bincount(select_indices(make_keys(10_000))) / 10_000
    assert_allclose(frequencies, allowed * scores / 5, atol=0.02)
