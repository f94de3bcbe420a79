"""The kinds of inverse dispersion `theta`: what, besides its gene, a count's depends on."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxscvi.core.config import Config
from jaxscvi.core.parts.context import Context
from jaxscvi.core.parts.decoder import GeneOffsets

INITIAL_LOG_THETA = 1.5  # Training starts from mild overdispersion.


class ByGene(nn.Module):
    """`theta`, of shape (1, genes). Each other kind departs from it."""

    config: Config

    def setup(self) -> None:
        """Make the weights, under this module's own name."""
        self.offsets = GeneOffsets(self.config)
        nn.share_scope(self, self.offsets)

    def __call__(self, context: Context) -> Array:
        return jnp.exp(self.log_theta(context))

    def log_theta(self, context: Context) -> Array:
        return self.offsets(jnp.ones((1, 1)), context.learning_speeds, INITIAL_LOG_THETA)


class ByBatch(ByGene):
    """The `theta` of each cell's batch, of shape (cells, genes)."""

    def log_theta(self, context: Context) -> Array:
        batches = context.covariates[:, : context.n_batches]
        log_theta = self.offsets(batches, context.learning_speeds, INITIAL_LOG_THETA)
        return context.adapt("theta", log_theta)


class ByLabel(ByGene):
    """The `theta` of each cell's label, of shape (cells, genes); or the average, if it has none."""

    @nn.compact
    def __call__(self, context: Context) -> Array:
        shape = (self.config.n_dispersion_labels, self.config.n_genes)
        by_label = self.param("by_label", nn.initializers.zeros, shape, jnp.float32)
        label = jnp.full(1, -1) if context.label is None else context.label
        rows = jnp.vstack([by_label, by_label.mean(axis=0)])[label]
        return jnp.exp(self.log_theta(context) + rows)


class ByCell(ByGene):
    """The `theta` that the decoder gives each cell, of shape (cells, genes)."""

    def __call__(self, context: Context, departure: Array | None = None) -> Array:
        if departure is None:
            raise ValueError('With dispersion="gene-cell", the decoder must give a third array.')
        return jnp.exp(self.log_theta(context) + departure)


DISPERSIONS = {"gene": ByGene, "gene-batch": ByBatch, "gene-label": ByLabel, "gene-cell": ByCell}
