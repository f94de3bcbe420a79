"""Matrix products in place of other operations, and the reverse."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxscvi.compiler.cpu_forms import CpuForm

# On accelerators the default precision would round a product to three digits.
exact_product = partial(jnp.matmul, precision="highest")


@jax.custom_jvp
def _look_up(one_hot: Array, table: Array) -> Array:
    """XLA need not write the rows of a lookup to memory. A row of NaN stays NaN."""
    rows = table.at[one_hot.argmax(axis=1)].get(mode="promise_in_bounds")
    return rows * one_hot.sum(axis=1, keepdims=True)


# The rows come from integer codes, so have no tangent. A lookup's own gradient is a slow scatter.
_look_up.defjvps(None, lambda tangent, _, one_hot, table: exact_product(one_hot, tangent))

one_hot_product = CpuForm(exact_product, _look_up)


def row_sums(values: Array) -> Array:
    """``values.sum(axis=1)``. A product is faster on a CPU with jax 0.10, and slower with 0.12."""
    if jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11):
        return exact_product(values, jnp.ones(values.shape[1]))
    return values.sum(axis=1)
