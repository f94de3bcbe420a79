"""How unlike the reference a cell is, by the model alone: no reference cell is needed."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxscvi.compiler.programs import Program
from jaxscvi.core.cells import Cells, only_measured
from jaxscvi.core.outputs import encode, zero_probabilities
from jaxscvi.core.vae import VAE, Variables
from jaxscvi.evaluate.evaluator import Evaluator

UNLIKE = 0.0  # Above this, a cell is more surprising than those that the model itself draws.
_NO_COUNTS = 10.0  # The score of a cell that shows nothing to label it by.
_PRIOR_DRAWS = 2000


def scores(evaluator: Evaluator, key: np.ndarray) -> np.ndarray:
    """Each cell's novelty, as a mean over its neighbours: shape (cells,)."""
    from jaxscvi.data.analysis import smoothed  # Its libraries take a second to import.

    z, of_z, of_genes = evaluator.collect(_surprises, key)
    cells = evaluator.on(np.resize(evaluator.rows, _PRIOR_DRAWS)).covariates
    typical = np.asarray(_surprises_of_prior(evaluator.vae, evaluator.variables, key, cells))
    # Real counts are noisier than the likelihood, so the second surprise weighs half.
    own = (of_z - typical.mean()) / typical.std() + of_genes / 2
    return np.where(evaluator.totals > 0, smoothed(own, z), _NO_COUNTS)


def _surprises(vae: VAE, variables: Variables, key: Array, cells: Cells) -> tuple[Array, ...]:
    """The embedding, of shape (cells, n_latent), and two signs of a new type, each (cells,).

    The first is `-log p(z)`: the cell lies where the reference has none. The second is how far the
    genes that it shows depart from those expected at its `z`, in standard deviations.
    """
    z = encode(vae, variables, cells).z_loc
    log_prior = vae.apply(variables, key, z, cells, method="log_prior")
    zero = jnp.clip(zero_probabilities(vae, variables, cells)["total"], 1e-6, 1 - 1e-6)
    log_odds = only_measured(cells, jnp.log(zero / (1 - zero)))
    excess = ((zero - (cells.counts == 0)) * log_odds).sum(axis=1)
    return z, -log_prior, excess / jnp.sqrt((zero * (1 - zero) * log_odds**2).sum(axis=1) + 1e-12)


@partial(Program, static=("vae",))
def _surprises_of_prior(vae: VAE, variables: Variables, key: Array, cells: Cells) -> Array:
    prior, (draw_key, density_key) = vae.model_at(variables).prior, jax.random.split(key)
    return -prior.log_prob(density_key, prior.sample(draw_key, cells.n_cells, cells), cells)
