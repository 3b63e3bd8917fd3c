"""Running means in float32."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Up to this many samples, rounding does not bias `update_mean`.
MAX_PLAIN_COUNT = 2**16
_EXPONENT_MASK = np.int32(0x7F800000)
_GOLDEN_RATIO_STEP = np.int32(-0x61C88647)


def update_mean(mean: Array, sample: Array, count: Array) -> Array:
    """Adds one sample to a mean.

    Args:
        mean: The mean of the earlier samples.
        sample: The new sample, of the same shape.
        count: The number of samples, this one included.

    Returns:
        The new mean.
    """
    return mean + (sample - mean) / jnp.float32(count)


def update_mean_dithered(mean: Array, sample: Array, count: Array) -> Array:
    """Adds one sample to a mean, without bias after `MAX_PLAIN_COUNT` samples too.

    By then a sample moves the mean by a few units in its last place, and rounding to the nearest
    would drift. Up to half a unit of noise makes the rounding unbiased.

    Args:
        mean: The mean of the earlier samples.
        sample: The new sample, of the same shape.
        count: The number of samples, this one included, int32.

    Returns:
        The new mean.
    """
    step = (sample - mean) / jnp.float32(count)
    exponent = lax.bitcast_convert_type(mean, np.int32) & _EXPONENT_MASK
    last_place = lax.bitcast_convert_type(exponent, np.float32) * 2.0**-23
    noise = last_place * ((count * _GOLDEN_RATIO_STEP).astype(np.float32) * 2.0**-32)
    return mean + jnp.where((count > MAX_PLAIN_COUNT) & (step != 0), step + noise, step)
