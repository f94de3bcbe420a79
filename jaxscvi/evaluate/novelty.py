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

UNLIKE = 0.0  # Above this, a cell is unlike the reference.
_NO_COUNTS = 10.0  # The score of a cell that shows nothing to label it by.
_USUAL_SHARE = 0.985  # Of a reference's own cells, those that are under its limit.
_MARGIN = 0.2  # Without such a limit, it is this many standard deviations above the prior's draws.
_SAMPLE = 2000


def scores(evaluator: Evaluator, key: np.ndarray, limit: float | None) -> np.ndarray:
    """Each cell's novelty, of shape (cells,). `limit` is from `limit_of`, if the model has one."""
    surprise, unit, limit_by_prior = _smoothed_surprises(evaluator, key)
    excess = surprise - (limit_by_prior if limit is None else limit)
    return np.where(evaluator.totals > 0, excess / unit, _NO_COUNTS)


def limit_of(reference: Evaluator, key: np.ndarray) -> float:
    """The surprise, in nats, that few of a model's training cells exceed."""
    rows = np.random.default_rng(0).permutation(reference.rows[reference.totals > 0])[:_SAMPLE]
    surprise, *_ = _smoothed_surprises(reference.on(np.sort(rows)), key)
    return float(np.quantile(surprise, _USUAL_SHARE))


def _smoothed_surprises(evaluator: Evaluator, key: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Nats, as a mean over each cell's neighbours; their spread and their limit under the prior."""
    from jaxscvi.data.analysis import smoothed  # Its libraries take a second to import.

    z, of_mean, of_draw, of_genes = evaluator.collect(_surprises, key)
    cells = evaluator.on(np.resize(evaluator.rows, _SAMPLE)).covariates
    typical = np.asarray(_surprises_of_prior(evaluator.vae, evaluator.variables, key, cells))
    # A posterior's mean lies nearer the prior's peaks than its draws, more so in many dimensions.
    limit = typical.mean() - np.median(of_draw - of_mean) + _MARGIN * typical.std()
    # Real counts are noisier than the likelihood, so the genes' surprise weighs little.
    return smoothed(of_mean + typical.std() * of_genes / 8, z), typical.std(), limit


def _surprises(vae: VAE, variables: Variables, key: Array, cells: Cells) -> tuple[Array, ...]:
    """The embedding, of shape (cells, n_latent), and three signs of a new type, each (cells,).

    Two are `-log p(z)`, at the posterior's mean and at a draw: the cell lies where the reference
    has none. The last is how far its genes depart from those expected, in standard deviations.
    """
    q, (draw_key, density_key) = encode(vae, variables, cells), jax.random.split(key)
    log_prior = partial(vae.apply, variables, density_key, cells=cells, method="log_prior")
    zero = jnp.clip(zero_probabilities(vae, variables, cells)["total"], 1e-6, 1 - 1e-6)
    log_odds = only_measured(cells, jnp.log(zero / (1 - zero)))
    excess = ((zero - (cells.counts == 0)) * log_odds).sum(axis=1)
    of_genes = excess / jnp.sqrt((zero * (1 - zero) * log_odds**2).sum(axis=1) + 1e-12)
    return q.z_loc, -log_prior(q.z_loc), -log_prior(q.sample(draw_key)[0]), of_genes


@partial(Program, static=("vae",))
def _surprises_of_prior(vae: VAE, variables: Variables, key: Array, cells: Cells) -> Array:
    prior, (draw_key, density_key) = vae.model_at(variables).prior, jax.random.split(key)
    return -prior.log_prob(density_key, prior.sample(draw_key, cells.n_cells, cells), cells)
