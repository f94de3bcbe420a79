"""What the model asks of each assay."""

import flax.linen as nn
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxscvi.compiler.products import row_sums
from jaxscvi.core.cells import Cells
from jaxscvi.core.parts.context import Context
from jaxscvi.core.posterior import Posterior

Draws = dict[str, Array]
Distributions = dict[str, dist.Distribution]


class Modality(nn.Module):
    """One assay. A subclass needs `features` and `distribution`; see docs/adding-a-model.md.

    Parameters
    ----------
    assay
        The key of its values in `Cells.extra`, and the name of its NumPyro site.
    """

    assay: str

    def observed(self, cells: Cells) -> Array | None:
        """Its values, with a row per cell, or None if `cells` come without them."""
        return (cells.extra or {}).get(self.assay)

    def measured(self, cells: Cells) -> Array | bool:
        """The mask of the `observed` values that are known. By default all are."""
        return True

    def features(self, cells: Cells, context: Context) -> Array:
        """What the encoder sees of it: shape (cells, any width)."""
        raise NotImplementedError(f"{type(self).__name__} needs the method features.")

    def distribution(self, draws: Draws, cells: Cells, context: Context) -> dist.Distribution:
        """The distribution of the `observed` values, given `draws` of "z" and of its latents."""
        raise NotImplementedError(f"{type(self).__name__} needs the method distribution.")

    def priors(self, z: Array, cells: Cells, context: Context) -> Distributions:
        """The prior of each latent of its own, such as a background, with batch shape (cells,)."""
        return {}

    def posteriors(self, q: Posterior, z: Array, cells: Cells, context: Context) -> Distributions:
        """The posterior of each of those latents, under the same name."""
        return {}

    def log_likelihood(self, draws: Draws, cells: Cells, context: Context) -> Array:
        """The log-probability of each cell's measured values: shape (cells,)."""
        distribution, measured = self.distribution(draws, cells, context), self.measured(cells)
        values = jnp.where(measured, jnp.asarray(self.observed(cells)), 0)
        scores = distribution.log_prob(values)
        if scores.shape != values.shape[: max(scores.ndim, 1)]:
            raise ValueError(f"{self.assay!r} has shape {values.shape}, its scores {scores.shape}.")
        return row_sums(jnp.where(measured, scores, 0).reshape(values.shape[0], -1))
