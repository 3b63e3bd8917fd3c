"""Counter-based random numbers for inner loops, where threefry would dominate the run time."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

# 2^32 divided by the golden ratio. It is odd, so its multiples cover all of uint32.
_COUNTER_INCREMENT = np.uint32(0x9E3779B9)
# Two Gamma proposals in three are accepted, so this bound only ends the loop for a NaN alpha.
_MAX_GAMMA_PROPOSALS = 64


def mix(word: Array) -> Array:
    """Hashes words with lowbias32, a bijection in which each input bit flips half the output bits.

    Args:
        word: A uint32 array of any shape.

    Returns:
        The hash of each element, with the same shape and dtype.
    """
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        word = lax.mul(_xor_shift(word, shift), np.uint32(factor))
    return _xor_shift(word, 16)


def _xor_shift(word: Array, shift: int) -> Array:
    return lax.bitwise_xor(word, lax.shift_right_logical(word, np.uint32(shift)))


def _cast_to_word(value: ArrayLike) -> Array:
    return lax.convert_element_type(value, np.uint32)


class _RejectionState(NamedTuple):
    samples: Array
    pending_mask: Array  # True where no proposal has been accepted yet
    draw: Array  # [] the number of proposals so far


class Stream(NamedTuple):
    """A random number generator with a 64-bit seed: statistically sound, but not cryptographic.

    Like a JAX key it is pure: the same call returns the same numbers.

    >>> Stream.of(jax.random.key(0)).uniform((3,)).shape
    (3,)

    Attributes:
        low: The low uint32 word of the seed, shape [], or [B] for a batch of streams.
        high: The high word, with the same shape.
    """

    low: Array
    high: Array

    @classmethod
    def of(cls, key: Array) -> Stream:
        """Creates a stream from a JAX key.

        Args:
            key: A key, or an array of keys.

        Returns:
            A stream for each key.
        """
        words = jax.random.key_data(key)
        stream = cls(words[..., 0], words[..., 0])
        for index in range(1, words.shape[-1]):
            stream = stream.fold(words[..., index])
        return stream

    def fold(self, number: ArrayLike) -> Stream:
        """Derives a new stream, as `jax.random.fold_in` derives a key.

        Args:
            number: An integer, or an array of integers that broadcasts against the seed.

        Returns:
            An independent stream for each value of `number`.
        """
        low = mix(self.low + _COUNTER_INCREMENT * (_cast_to_word(number) + np.uint32(1)))
        high = mix(self.high ^ low)
        return Stream(low + mix(high), high)

    def key(self) -> Array:
        """Converts the stream to a JAX key, for code that uses `jax.random`.

        Returns:
            A threefry key, with the shape of the seed.
        """
        return jax.random.wrap_key_data(jnp.stack(self, axis=-1), impl="threefry2x32")

    def bits(self, shape: tuple[int, ...] = (), draw: ArrayLike = 0) -> Array:
        """Samples uniform uint32 words.

        Args:
            shape: The shape of the result.
            draw: An integer counter. Each value gives an independent array of this shape.

        Returns:
            A uint32 array of shape `shape`.
        """
        size = math.prod(shape)
        start = self.low + _cast_to_word(draw) * np.uint32(size * int(_COUNTER_INCREMENT) % 2**32)
        offsets = lax.iota(np.uint32, size) * _COUNTER_INCREMENT
        return mix((start + offsets.reshape(shape)) ^ self.high)

    def uniform(self, shape: tuple[int, ...] = (), draw: ArrayLike = 0) -> Array:
        """Samples uniformly from the open interval (0, 1).

        Args:
            shape: The shape of the result.
            draw: An integer counter. Each value gives an independent array of this shape.

        Returns:
            A float32 array of shape `shape`.
        """
        mantissa = (self.bits(shape, draw) >> 9).astype(jnp.int32)
        return (mantissa.astype(jnp.float32) + 0.5) * 2.0**-23

    def gumbel(self, shape: tuple[int, ...] = (), draw: ArrayLike = 0) -> Array:
        """Samples standard Gumbel noise: the argmax of logits plus it samples their softmax.

        Args:
            shape: The shape of the result.
            draw: An integer counter. Each value gives an independent array of this shape.

        Returns:
            A float32 array of shape `shape`.
        """
        return -jnp.log(-jnp.log(self.uniform(shape, draw)))

    def log_gamma(self, alpha: ArrayLike, mask: Array) -> Array:
        """Samples Gamma(alpha) in log space, where the samples of a small alpha do not underflow.

        Cheng's rejection sampler GB (1977) draws Gamma(alpha + 1), which U^(1/alpha) scales down.

        Args:
            alpha: The positive shape parameter, shape [].
            mask: A bool array that is True where a sample is needed.

        Returns:
            A float32 array shaped like `mask`: the log of a sample where it is True, else -inf.
        """
        boosted_alpha = jnp.float32(alpha) + 1
        inverse_scale = jnp.sqrt(2 * boosted_alpha - 1)

        def propose_samples(state: _RejectionState) -> _RejectionState:
            proposal_u, acceptance_u, boost_u = self.uniform((3, *mask.shape), state.draw)
            logistic = jnp.log(proposal_u / (1 - proposal_u)) / inverse_scale
            log_ratio = inverse_scale * logistic - boosted_alpha * (jnp.expm1(logistic) - logistic)
            is_accepted = log_ratio >= jnp.log(4 * proposal_u * proposal_u * acceptance_u)
            proposals = logistic + jnp.log(boosted_alpha) + jnp.log(boost_u) / jnp.float32(alpha)
            return _RejectionState(
                samples=jnp.where(state.pending_mask & is_accepted, proposals, state.samples),
                pending_mask=state.pending_mask & ~is_accepted,
                draw=state.draw + 1,
            )

        def should_continue(state: _RejectionState) -> Array:
            return state.pending_mask.any() & (state.draw < _MAX_GAMMA_PROPOSALS)

        initial = _RejectionState(jnp.full(mask.shape, -jnp.inf, jnp.float32), mask, jnp.int32(0))
        return lax.while_loop(should_continue, propose_samples, initial).samples
