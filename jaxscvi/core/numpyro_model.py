"""scVI as a NumPyro model and guide, on the same modules and parameters as `train_step`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from jaxscvi.core.cells import Cells
from jaxscvi.core.parts.priors import HierarchicalPrior
from jaxscvi.core.vae import VAE, Variables
from jaxscvi.core.variational_model import Model

PARAMS_SITE = "scvi_params"


def cell_plate(n_cells: int, subsample_size: int | None = None) -> numpyro.plate:
    """The plate over cells. Make it once and pass it to `model` to put sites of your own in it."""
    return numpyro.plate("cells", n_cells, subsample_size=subsample_size)


def model(
    vae: VAE, variables: Variables, cells: Cells, plate: numpyro.plate | int | None = None
) -> Array:
    """The generative process, with sample sites "z", "library" (if it is latent) and "x".

    A further modality adds a site for its assay, and one for each latent of its own. scANVI
    adds "u" and the discrete "y", whose guide needs `TraceGraph_ELBO` to train.

    The weights are one parameter site, "scvi_params", which starts at ``variables["params"]``.
    Batch norm uses its stored statistics, and nothing is dropped out.

    Parameters
    ----------
    vae, variables
        The model, trained or fresh.
    cells
        All the cells. Where `counts` is None, "x" is drawn rather than observed.
    plate
        A subsample size, or a `cell_plate`. None takes every cell.

    Returns
    -------
    `z`, of shape (cells in the subsample, n_latent).

    Examples
    --------
    >>> from functools import partial
    >>> from numpyro.infer import SVI, TraceMeanField_ELBO
    >>> model, guide = (partial(f, vae, variables) for f in (core.model, core.guide))
    >>> svi = SVI(model, guide, optax.adam(1e-3), TraceMeanField_ELBO())
    >>> svi.run(key, 100, cells, plate=64, progress_bar=False).losses.shape
    (100,)
    """
    parts, in_plate = _parts_and_plate(vae, variables, cells, plate)
    with in_plate as rows:
        cells = jax.tree.map(jnp.asarray, cells).take(rows)
        context = parts.context(cells, len(rows), False)
        if isinstance(parts.prior, HierarchicalPrior):
            draws = {"z": numpyro.sample("z", parts.prior.sample_parents(numpyro.sample, cells))}
        else:
            draws = {"z": numpyro.sample("z", parts.prior.distribution(cells))}
        for modality in parts.modalities:
            for name, prior in modality.priors(draws["z"], cells, context).items():
                draws[name] = numpyro.sample(name, prior)
            values = modality.distribution(draws, cells, context)
            values = values.mask(modality.mask(cells, n_axes := len(values.batch_shape)))
            of_cell = dist.Independent(values, n_axes - 1, validate_args=False)
            numpyro.sample(modality.assay, of_cell, obs=modality.observed(cells))
    return draws["z"]


def guide(
    vae: VAE, variables: Variables, cells: Cells, plate: numpyro.plate | int | None = None
) -> Array:
    """The encoder's posterior over the latent sites. It takes and returns what `model` does."""
    parts, in_plate = _parts_and_plate(vae, variables, cells, plate)
    with in_plate as rows:
        cells = jax.tree.map(jnp.asarray, cells).take(rows)
        q, context = parts.encode(cells), parts.context(cells, len(rows), False)
        z = numpyro.sample("z", q.z)
        if isinstance(parts.prior, HierarchicalPrior):
            parts.prior.infer_parents(numpyro.sample, z, cells)
        for name, posterior, _ in parts.latents(q, z, cells, context):
            numpyro.sample(name, posterior)
    return z


def _parts_and_plate(
    vae: VAE, variables: Variables, cells: Cells, plate: Any
) -> tuple[Model, numpyro.plate]:
    parts = vae.model_at({**variables, "params": numpyro.param(PARAMS_SITE, variables["params"])})
    return parts, plate if isinstance(plate, numpyro.plate) else cell_plate(cells.n_cells, plate)
