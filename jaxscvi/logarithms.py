"""float32 logarithms in half the instructions of XLA's, which were a fifth of a step's arithmetic.

A number is `2**n * (1 + f)`, with `1 + f` within a factor of root two of 1. Its bits give `n`, and
the [4/4] Padé approximant gives `log(1 + f)` to two parts in a billion.
"""

import math

import jax.numpy as jnp
from jax import Array

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_BITS_OF_ROOT_HALF = 0x3F3504F3


def log(t: Array) -> Array:
    """`jnp.log` for finite `t`."""
    if t.dtype != jnp.float32:
        return jnp.log(t)
    n, scale = _exponent(t)
    return _assemble(n, t * scale - 1) + jnp.where(t > 0, 0, jnp.where(t == 0, -jnp.inf, jnp.nan))


def log1p(u: Array) -> Array:
    """`jnp.log1p` for finite `u > -1`."""
    if u.dtype != jnp.float32:
        return jnp.log1p(u)
    n, scale = _exponent(1 + u)
    return _assemble(n, u * scale + (scale - 1))  # A small `u` keeps all its digits.


def _exponent(t: Array) -> tuple[Array, Array]:
    """`n` and `2**-n`."""
    n = (t.view(jnp.int32) - _BITS_OF_ROOT_HALF) >> _MANTISSA_BITS
    n = jnp.minimum(n, _EXPONENT_BIAS - 1)
    return n.astype(t.dtype), ((_EXPONENT_BIAS - n) << _MANTISSA_BITS).view(t.dtype)


def _assemble(n: Array, f: Array) -> Array:
    above = f * (420 + f * (630 + f * (260 + f * 25)))
    below = 420 + f * (840 + f * (540 + f * (120 + f * 6)))
    # With the division last, XLA keeps the result. It would repeat anything cheaper for each use.
    return (n * math.log(2) * below + above) / below
