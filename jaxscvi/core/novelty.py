"""How unlike the reference a cell is, by the model alone: none of its counts are needed."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxscvi.core.cells import Cells, only_measured
from jaxscvi.core.posterior import encode, zero_probabilities
from jaxscvi.core.vae import VAE, Variables

UNLIKE = 0.0  # Above this, a cell is more surprising than those that the model itself draws.
NO_COUNTS = 10.0  # The score of a cell that shows nothing to label it by.


def surprises(vae: VAE, variables: Variables, key: Array, cells: Cells) -> tuple[Array, ...]:
    """The embedding, of shape (cells, n_latent), and two signs of a new type, each (cells,).

    The first is `-log p(z)`: the cell lies where the reference has none. The second is how far the
    genes that it shows depart from those expected at its `z`, in standard deviations.
    """
    z = encode(vae, variables, cells).z_loc
    log_prior = vae.apply(variables, key, z, method="log_prior")
    zero = jnp.clip(zero_probabilities(vae, variables, cells)["total"], 1e-6, 1 - 1e-6)
    log_odds = only_measured(cells, jnp.log(zero / (1 - zero)))
    excess = ((zero - (cells.counts == 0)) * log_odds).sum(axis=1)
    return z, -log_prior, excess / jnp.sqrt((zero * (1 - zero) * log_odds**2).sum(axis=1) + 1e-12)


@partial(jax.jit, static_argnames="vae")
def novelty(vae: VAE, variables: Variables, key: Array, of_z: Array, of_genes: Array) -> Array:
    """The two `surprises` as one score of shape (cells,). The prior's cells average 0."""
    draw_key, density_key = jax.random.split(key)
    z = vae.apply(variables, draw_key, 2000, method="sample_prior")
    typical = -vae.apply(variables, density_key, z, method="log_prior")
    # Real counts are noisier than the likelihood, so the second surprise weighs half.
    return (of_z - typical.mean()) / typical.std() + of_genes / 2
