"""scVI as a NumPyro model and guide, on the same modules and parameters as `train_step`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from jaxscvi.core.cells import Cells
from jaxscvi.core.posterior import distribution_of_counts, encode
from jaxscvi.core.vae import VAE, Variables

PARAMS_SITE = "scvi_params"


def cell_plate(n_cells: int, subsample_size: int | None = None) -> numpyro.plate:
    """The plate over cells. Make it once and pass it to `model` to put sites of your own in it."""
    return numpyro.plate("cells", n_cells, subsample_size=subsample_size)


def model(
    vae: VAE, variables: Variables, cells: Cells, plate: numpyro.plate | int | None = None
) -> Array:
    """The generative process, with sample sites "z", "library" (if it is latent) and "x".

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
    """
    variables = _with_param_site(variables)
    with _as_plate(plate, cells) as rows:
        cells = jax.tree.map(jnp.asarray, cells).take(rows)
        z = numpyro.sample("z", vae.apply(variables, method="z_prior"))
        if vae.config.library == "latent" or (
            vae.config.library == "observed" and cells.counts is None
        ):
            library = numpyro.sample("library", vae.apply(variables, cells, method="library_prior"))
        else:
            library = vae.apply(variables, cells, method="depth")
        counts = distribution_of_counts(vae, variables, z, library, cells)
        if cells.measured is not None:
            counts = counts.mask(cells.measured)
        numpyro.sample("x", dist.Independent(counts, 1, validate_args=False), obs=cells.counts)
    return z


def guide(
    vae: VAE, variables: Variables, cells: Cells, plate: numpyro.plate | int | None = None
) -> Array:
    """The encoder's posterior over "z" and "library". It takes and returns what `model` does."""
    variables = _with_param_site(variables)
    with _as_plate(plate, cells) as rows:
        posterior = encode(vae, variables, jax.tree.map(jnp.asarray, cells).take(rows))
        z = numpyro.sample("z", posterior.z)
        if vae.config.library == "latent":
            numpyro.sample("library", posterior.library)
    return z


def _with_param_site(variables: Variables) -> Variables:
    return {**variables, "params": numpyro.param(PARAMS_SITE, variables["params"])}


def _as_plate(plate: Any, cells: Cells) -> numpyro.plate:
    return (
        plate
        if isinstance(plate, numpyro.plate)
        else cell_plate(len(jax.tree.leaves(cells)[0]), plate)
    )
