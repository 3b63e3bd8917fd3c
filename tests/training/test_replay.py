import jax
import numpy as np
import pytest

from jmcts.training.replay import Example, ReplayBuffer
from tests.games import KEY

pytestmark = pytest.mark.compile_bound

add_batch = jax.jit(ReplayBuffer.add_batch)
sample_batch = jax.jit(ReplayBuffer.sample_batch, static_argnums=2)


def make_batch(action):
    return Example(state=None, value=None, target=None, action=np.full((2, 3), action, np.int32))


def sample_actions(buffer):
    return set(sample_batch(buffer, KEY, 200).action.tolist())


def test_the_buffer_keeps_the_latest_batches_and_never_samples_padding():
    buffer = ReplayBuffer.create_empty(make_batch(0), max_size=20)
    buffer = add_batch(buffer, make_batch(-1), False)
    buffer = add_batch(buffer, make_batch(1), True)
    assert sample_actions(buffer) == {1}
    for action in range(2, 6):
        buffer = add_batch(buffer, make_batch(action), True)
    assert sample_actions(buffer) == {3, 4, 5}
    assert sample_actions(add_batch(buffer, make_batch(-1), False)) == {3, 4, 5}
