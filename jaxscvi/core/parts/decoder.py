"""From `z` and the covariates to a number for each gene."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxscvi.compiler.cpu_forms import exact_product, one_hot_product
from jaxscvi.compiler.hashed_noise import fan_in_uniform
from jaxscvi.core.config import Config
from jaxscvi.core.parts.likelihoods import LIKELIHOODS
from jaxscvi.core.parts.networks import HiddenLayers, wide_layer

# The gate learns slowly, so that differences between cells go into rho, where they are reported.
GATE_SPEED = 0.15


class Decoder(nn.Module):
    """From `z` (cells, n_latent) to two arrays of shape (cells, genes).

    They are the logits of `rho` and of the gate, as departures from each batch's baseline. With a
    dispersion for each cell, a third is the departure of `log theta`.
    """

    config: Config

    @nn.compact
    def __call__(self, z: Array, covariates: Array, train: bool) -> tuple[Array | float, ...]:
        config, (h, for_gate) = self.config, self.states(z, covariates, train)
        head = partial(wide_layer(config, train), config.n_genes, use_bias=False)
        logits = head(kernel_init=fan_in_uniform(0.1), name="rho")(h)
        likelihood, slow = LIKELIHOODS[config.gene_likelihood], GATE_SPEED * for_gate
        head = partial(head, kernel_init=nn.initializers.zeros)
        gate = head(name="gate")(slow[:, : config.gate_units]) if likelihood.has_gate else 0.0
        if config.dispersion == "gene-cell" and likelihood.has_dispersion:
            return logits, gate, head(name="theta")(slow)
        return logits, gate

    def states(self, z: Array, covariates: Array, train: bool) -> tuple[Array, Array]:
        """What the head of `rho` sees, and what the other heads do: shape (cells, any width)."""
        h = HiddenLayers(self.config, "decoder", name="hidden")(z, covariates, train)
        return h, h


class LinearDecoder(Decoder):
    """No hidden layer (Svensson et al. 2020). The loadings are `SPEED` times `rho`'s kernel."""

    SPEED = 3.0  # A few factors must span what a hundred hidden units would.

    def states(self, z: Array, covariates: Array, train: bool) -> tuple[Array, Array]:
        return self.SPEED * z, z


class GeneOffsets(nn.Module):
    """A number per cell and gene: its batch's `baseline`, plus learned effects of the covariates.

    `speeds`, of shape (covariates,), are the `Context.learning_speeds`.
    """

    config: Config

    @nn.compact
    def __call__(self, covariates: Array, speeds: Array, baseline: Array | float) -> Array:
        config, width, zeros = self.config, covariates.shape[1], nn.initializers.zeros
        n_batches, n_genes, rank = config.reference_levels[0], config.n_genes, config.covariate_rank
        bias = self.param("bias", zeros, (n_genes,), jnp.float32)
        if rank is not None and width > rank:
            loadings = self.param("loadings", fan_in_uniform(width**0.5), (width, rank))
            patterns = self.param("kernel", zeros, (rank, n_genes), jnp.float32)
            learned = (covariates * speeds[:width]) @ loadings @ patterns / rank**0.5
            return learned + bias + self._rows(baseline, covariates[:, :n_batches])
        kernel = self.param("kernel", zeros, (width, n_genes), jnp.float32) * speeds[:width, None]
        table = jnp.concatenate([kernel[:n_batches] + bias + baseline, kernel[n_batches:]])
        one_hot = width == n_batches and not config.earlier_levels  # A query's rows are blends.
        return (one_hot_product if one_hot and width > 1 else exact_product)(covariates, table)

    def _rows(self, baseline: Array | float, batches: Array) -> Array | float:
        if isinstance(baseline, float):
            return baseline
        # A lookup, as a product with thousands of columns is slow. A query takes the mean row.
        own = batches.max(axis=1, keepdims=True) == 1
        return jnp.where(own, baseline[batches.argmax(axis=1)], baseline.mean(axis=0))
