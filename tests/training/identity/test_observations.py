import json
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jmcts.training.identity.observations import describe_observation, rebuild_observation


class Board(NamedTuple):
    stones: jax.Array
    counts: tuple


def test_a_rebuilt_observation_has_the_same_paths_shapes_and_dtypes():
    arrays = [jax.ShapeDtypeStruct((size,), jnp.int8) for size in range(1, 4)]
    turn = jax.ShapeDtypeStruct((), jnp.bfloat16)
    observation = {"board": Board(arrays[0], (arrays[1], arrays[2])), "turn": turn}
    leaves = json.loads(json.dumps(describe_observation(observation)))
    rebuilt = rebuild_observation(leaves, [[1], [2], [3], []])
    assert jax.tree.leaves_with_path(rebuilt) == jax.tree.leaves_with_path(observation)
    assert rebuilt["board"].counts[1] == arrays[2]
