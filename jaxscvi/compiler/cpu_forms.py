"""Forms of plain operations that XLA runs faster on a CPU. Other platforms get the plain ones."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

_MANTISSA_BITS, _EXPONENT_BIAS, _BITS_OF_ROOT_HALF = 23, 127, 0x3F3504F3


class CpuForm(NamedTuple):
    """Two ways to the same numbers."""

    plain: Callable[..., Any]
    tuned: Callable[..., Any]

    def __call__(self, *arrays: Any) -> Any:
        return (self.tuned if jax.default_backend() == "cpu" else self.plain)(*arrays)


@partial(jax.jit, static_argnums=0)
def _log_of_sum(offset: int, u: Array) -> Array:
    """``log(offset + u)``, for an offset of 0 or 1, in fewer instructions than XLA's.

    A number is `2**n * (1 + f)`, with `1 + f` within a factor of root two of 1. Its bits give `n`,
    and the [4/4] Padé approximant gives `log(1 + f)` to two parts in a billion.
    """
    if u.dtype != jnp.float32:
        return jnp.log1p(u) if offset else jnp.log(u)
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


@jax.custom_jvp
def _look_up(one_hot: Array, table: Array) -> Array:
    """XLA need not write the rows of a lookup to memory. A row of NaN stays NaN."""
    rows = table.at[one_hot.argmax(axis=1)].get(mode="promise_in_bounds")
    return rows * one_hot.sum(axis=1, keepdims=True)


# On accelerators the default precision would round a product to three digits.
exact_product = partial(jnp.matmul, precision="highest")
# The rows come from integer codes, so have no tangent. A lookup's own gradient is a slow scatter.
_look_up.defjvps(None, lambda tangent, _, one_hot, table: exact_product(one_hot, tangent))

log = CpuForm(jnp.log, partial(_log_of_sum, 0))
log1p = CpuForm(jnp.log1p, partial(_log_of_sum, 1))
one_hot_product = CpuForm(exact_product, _look_up)
row_sums = CpuForm(partial(jnp.sum, axis=1), lambda x: exact_product(x, jnp.ones(x.shape[1])))
if jax.__version_info__ >= (0, 11):  # The product is faster with jax 0.10, and slower with 0.12.
    row_sums = row_sums._replace(tuned=row_sums.plain)
