"""The statistical quality of `Stream`."""

import jax
import numpy as np
import pytest

from jmcts import Stream
from tests.games import KEY

pytestmark = [pytest.mark.jax_versions, pytest.mark.compile_bound]

SEQUENCES = {
    "counter": lambda index: Stream.of(KEY).bits((), index),
    "folds": lambda index: Stream.of(KEY).fold(index).bits(),
    "nested folds": lambda index: Stream.of(KEY).fold(index // 512).fold(index % 512).bits(),
    "seeds": lambda index: Stream.of(jax.random.key(index)).bits(),
}


def compute_chi_squared_per_bin(samples, num_bins):
    counts = np.bincount(samples, minlength=num_bins)
    return ((counts - counts.mean()) ** 2 / counts.mean()).mean()


@pytest.mark.parametrize("name", SEQUENCES)
def test_words_are_uniform_and_pairwise_independent(name):
    words = np.array(jax.jit(jax.vmap(SEQUENCES[name]))(np.arange(2**18)), np.int64)
    for shift in 0, 13, 26:
        digits = (words >> shift) & 63
        for lag in 1, 2, 7, 512:
            pairs = digits[lag:] * 64 + digits[:-lag]
            assert compute_chi_squared_per_bin(pairs, 4096) == pytest.approx(1, abs=0.1)
