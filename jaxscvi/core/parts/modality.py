"""What the model asks of each assay."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxscvi.compiler.cpu_forms import row_sums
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

    def measured(self, cells: Cells) -> Array | bool:
        """A mask of the values, or of the cells, that are known. By default all but NaN."""
        return self.assay not in (cells.extra or {}) or ~jnp.isnan(cells.extra[self.assay])

    def observed(self, cells: Cells) -> Array | None:
        """Its values, with 0 for those not `measured`; or None if `cells` come without them."""
        if (values := (cells.extra or {}).get(self.assay)) is None:
            return None
        return jnp.where(self.mask(cells, values.ndim), values, 0)

    def mask(self, cells: Cells, n_axes: int) -> Array:
        """`measured`, with `n_axes` axes. A joint event is known only if all of it is."""
        mask = jnp.asarray(self.measured(cells), bool)
        mask = mask.all(axis=range(n_axes, mask.ndim))
        return jnp.expand_dims(mask, range(mask.ndim, n_axes))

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
        values = jnp.asarray(self.observed(cells))
        scores = self.distribution(draws, cells, context).log_prob(values)
        if scores.shape != values.shape[: max(scores.ndim, 1)]:
            raise ValueError(f"{self.assay!r} has shape {values.shape}, its scores {scores.shape}.")
        scores = jnp.where(self.mask(cells, scores.ndim), scores, 0)
        return row_sums(scores.reshape(values.shape[0], -1))


def assays_of(modalities: Sequence[Modality]) -> list[str]:
    """The name of each one's assay."""
    if not (isinstance(modalities, Sequence) and all(isinstance(m, Modality) for m in modalities)):
        raise TypeError('modalities must be a list of instances, such as [Protein("protein")].')
    return [modality.assay for modality in modalities]
