"""What batches and other covariates add to each gene, outside the decoder."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxscvi.compiler.hashed_noise import fan_in_uniform
from jaxscvi.core.config import Config


class GeneOffsets(nn.Module):
    """A number per cell and gene: its batch's `baseline`, plus learned effects of the covariates.

    `gains`, of shape (covariates,), slow the learning of effects that rest on few cells.
    """

    config: Config

    @nn.compact
    def __call__(self, covariates: Array, gains: Array, baseline: Array | float) -> Array:
        config, width, zeros = self.config, covariates.shape[1], nn.initializers.zeros
        n_batches, n_genes, rank = config.reference_levels[0], config.n_genes, config.covariate_rank
        bias = self.param("bias", zeros, (n_genes,), jnp.float32)
        if rank is not None and width > rank:
            loadings = self.param("loadings", fan_in_uniform(width**0.5), (width, rank))
            patterns = self.param("kernel", zeros, (rank, n_genes), jnp.float32)
            learned = (covariates * gains[:width]) @ loadings @ patterns / rank**0.5
            return learned + bias + self._rows(baseline, covariates[:, :n_batches])
        kernel = self.param("kernel", zeros, (width, n_genes), jnp.float32) * gains[:width, None]
        table = jnp.concatenate([kernel[:n_batches] + bias + baseline, kernel[n_batches:]])
        one_hot = width == n_batches and not config.earlier_levels  # A query's rows are blends.
        return (_look_up if one_hot and width > 1 else _product)(covariates, table)

    def _rows(self, baseline: Array | float, batches: Array) -> Array | float:
        if isinstance(baseline, float):
            return baseline
        # A lookup, as a product with thousands of columns is slow. A query takes the mean row.
        own = batches.max(axis=1, keepdims=True) == 1
        return jnp.where(own, baseline[batches.argmax(axis=1)], baseline.mean(axis=0))


def _product(covariates: Array, table: Array) -> Array:
    # On accelerators the default precision would round these logarithms to three digits.
    return jnp.matmul(covariates, table, precision="highest")


@jax.custom_jvp
def _look_up(one_hot: Array, table: Array) -> Array:
    """`_product`, as a lookup that XLA need not write to memory. A row of NaN stays NaN."""
    rows = table.at[one_hot.argmax(axis=1)].get(mode="promise_in_bounds")
    return rows * one_hot.sum(axis=1, keepdims=True)


# The rows come from integer codes, so have no tangent. A lookup's own gradient is a slow scatter.
_look_up.defjvps(None, lambda tangent, _, one_hot, table: _product(one_hot, tangent))
