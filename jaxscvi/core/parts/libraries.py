"""The kinds of library `l`: the factor that turns a cell's expression `rho` into counts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxscvi.core.cells import Cells, measured_counts, only_measured

Statistics = dict[str, Any]


class Library:
    """The simplest kind, and the base of the others: one library for all cells, and any `rho`."""

    is_latent = False

    def depth(self, cells: Cells, statistics: Statistics) -> Array:
        """What is known of each cell's library before encoding, in counts: shape (cells,)."""
        return jnp.full(cells.n_cells, statistics["depth_unit"])

    def posterior(self, mean: Array, log_variance: Array, depth: Array) -> tuple[Array, Array]:
        """The mean and scale of `q(log l | x)`, from the encoder's last column."""
        return jnp.log(depth), jnp.zeros_like(depth)

    def is_drawn(self, cells: Cells) -> bool:
        """Whether the generative process draws it from its prior, for want of a known value."""
        return self.is_latent

    def expression(self, logits: Array) -> tuple[Array, Array]:
        """`rho` as a numerator of shape (cells, genes) and a denominator of shape (cells,)."""
        return jnp.exp(logits), jnp.ones(logits.shape[0])

    def of_all_genes(self, library: Array, rho: Array, cells: Cells, least: float = 1e-6) -> Array:
        """The library of all the genes, from that of the measured ones: shape (cells,)."""
        return library


class SizeFactors(Library):
    """The user's size factors, rescaled to the mean total count."""

    def depth(self, cells: Cells, statistics: Statistics) -> Array:
        return jnp.maximum(cells.size_factor * statistics["depth_unit"], 1)


class ObservedLibrary(Library):
    """Each cell's total count. `rho` is a softmax."""

    def depth(self, cells: Cells, statistics: Statistics) -> Array:
        return jnp.maximum(measured_counts(cells).sum(axis=1), 1)

    def is_drawn(self, cells: Cells) -> bool:
        return self.is_latent or cells.counts is None

    def expression(self, logits: Array) -> tuple[Array, Array]:
        numerator = jnp.exp(logits - jax.lax.stop_gradient(logits).max(axis=1, keepdims=True))
        return numerator, numerator.sum(axis=1)

    def of_all_genes(self, library: Array, rho: Array, cells: Cells, least: float = 1e-6) -> Array:
        if cells.measured is None:
            return library
        return library / jnp.maximum(only_measured(cells, rho).sum(axis=1), least)


class LatentLibrary(ObservedLibrary):
    """The paper's library. The total count all but fixes it, so the encoder only corrects that."""

    is_latent = True

    def posterior(self, mean: Array, log_variance: Array, depth: Array) -> tuple[Array, Array]:
        return jnp.log(depth) + 0.1 * mean, jnp.sqrt(1 / depth + 1e-3) * jnp.exp(0.1 * log_variance)


class ScviToolsLibrary(LatentLibrary):
    """The latent library of scvi-tools, which its encoder gives outright."""

    def posterior(self, mean: Array, log_variance: Array, depth: Array) -> tuple[Array, Array]:
        return mean, jnp.exp(log_variance / 2)


class ScviToolsSizeFactors(Library):
    """The size factors of scvi-tools, which it takes as they are, with a softplus for `rho`."""

    def depth(self, cells: Cells, statistics: Statistics) -> Array:
        return jnp.asarray(cells.size_factor, float)

    def expression(self, logits: Array) -> tuple[Array, Array]:
        return jax.nn.softplus(logits), jnp.ones(logits.shape[0])


LIBRARIES = {
    "latent": LatentLibrary(),
    "observed": ObservedLibrary(),
    "size_factor": SizeFactors(),
    "none": Library(),
}
SCVI_TOOLS_LIBRARIES = LIBRARIES | {
    "latent": ScviToolsLibrary(),
    "size_factor": ScviToolsSizeFactors(),
}


def library_prior(cells: Cells, statistics: Statistics) -> dist.LogNormal:
    """`p(l | batch)`, from the log total counts of each cell's batch."""
    batch = 0 if cells.batch is None else cells.batch
    mean, variance = statistics["library_mean"][batch], statistics["library_variance"][batch]
    return dist.LogNormal(mean, jnp.sqrt(variance), validate_args=False)
