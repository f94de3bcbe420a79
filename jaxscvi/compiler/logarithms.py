"""float32 logarithms in fewer instructions than XLA's. A step takes five for each count.

A number is `2**n * (1 + f)`, with `1 + f` within a factor of root two of 1. Its bits give `n`, and
the [4/4] Padé approximant gives `log(1 + f)` to two parts in a billion.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxscvi.compiler.cpu_forms import CpuForm

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_BITS_OF_ROOT_HALF = 0x3F3504F3


@jax.jit
def _log(t: Array) -> Array:
    return _log_of_sum(0, t) if t.dtype == jnp.float32 else jnp.log(t)


@jax.jit
def _log1p(u: Array) -> Array:
    return _log_of_sum(1, u) if u.dtype == jnp.float32 else jnp.log1p(u)


log, log1p = CpuForm(jnp.log, _log), CpuForm(jnp.log1p, _log1p)


def _log_of_sum(offset: int, u: Array) -> Array:
    t = offset + u
    n = (t.view(jnp.int32) - _BITS_OF_ROOT_HALF) >> _MANTISSA_BITS
    n = jnp.minimum(n, _EXPONENT_BIAS - 1)  # Keeps `scale`, which is 2**-n, a normal float.
    scale = ((_EXPONENT_BIAS - n) << _MANTISSA_BITS).view(t.dtype)
    f = u * scale + (offset * scale - 1 if offset else -1)  # A small `u` keeps all its digits.
    below = 420 + f * (840 + f * (540 + f * (120 + f * 6)))
    above = f * (420 + f * (630 + f * (260 + f * 25))) + n.astype(t.dtype) * math.log(2) * below
    # With the division last, XLA keeps the result; it would repeat anything cheaper for each use.
    # Dividing by zero gives -inf for zero, inf for inf, and NaN for a negative number.
    usual = (t > 0) & (t < jnp.inf)
    return jnp.where(usual, above, jnp.where(t < 0, 0, t - 1)) / jnp.where(usual, below, 0)
