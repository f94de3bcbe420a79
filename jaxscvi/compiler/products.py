"""The wide matrix products of a training step, in bfloat16 on a processor that has it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpy._core._multiarray_umath import __cpu_features__

from jaxscvi.compiler.programs import varying_axes

_LEAST_WEIGHTS = 2**15  # With fewer, the rounding takes as long as it saves.
_product = partial(jnp.einsum, preferred_element_type=jnp.float32)


def quick_dot(x: Array, weights: Array, *dimensions: Any, **options: Any) -> Array:
    """The `dot_general` of a dense layer. An accelerator rounds its factors by default."""
    is_faster = jax.default_backend() == "cpu" and __cpu_features__.get("AVX512BF16")
    is_wide = weights.size >= _LEAST_WEIGHTS and x.ndim == 2
    if not (is_faster and is_wide and x.dtype == jnp.float32):
        return jax.lax.dot_general(x, weights, *dimensions, **options)
    if shards := varying_axes(x) - varying_axes(weights):  # Their gradients must be summed.
        weights = jax.lax.pcast(weights, tuple(shards), to="varying")
    return bfloat16_product(x, weights)


@jax.custom_vjp
def bfloat16_product(x: Array, weights: Array) -> Array:
    """``x @ weights`` and its gradients, with factors rounded to bfloat16 and sums in float32."""
    return _product("ci,io->co", _rounded(x), _rounded(weights))


def _gradients(factors: tuple[Array, Array], by_result: Array) -> tuple[Array, Array]:
    x, weights = factors
    by_x = _product("co,io->ci", _rounded(by_result), _rounded(weights))
    if x.shape[1] <= by_result.shape[1]:
        return by_x, _sum_over_cells(x, by_result)
    return by_x, jax.lax.optimization_barrier(_sum_over_cells(by_result, x)).T


def _sum_over_cells(narrow: Array, wide: Array) -> Array:
    """``narrow.T @ wide``. XLA goes back to float32 unless the transpose is a matrix of its own."""
    transpose = jax.lax.optimization_barrier(narrow.T.ravel()).reshape(narrow.shape[::-1])
    return _product("nc,cw->nw", _rounded(transpose), _rounded(wide))


def _rounded(x: Array) -> Array:
    return x.astype(jnp.bfloat16)


bfloat16_product.defvjp(lambda x, weights: (bfloat16_product(x, weights), (x, weights)), _gradients)
