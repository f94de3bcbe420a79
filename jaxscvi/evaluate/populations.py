"""Sets of cells as distributions: their draws, their densities and their genes' correlation."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxscvi import core
from jaxscvi.compiler.programs import Program
from jaxscvi.evaluate.evaluator import Evaluator
from jaxscvi.support import device, progress
from jaxscvi.support.messages import require_choice, require_whole

IMPORTANCE_SAMPLES = 50
_DENSITY_ENTRIES = 2**22


def candidates(weights: str | None, n_importance_samples: int) -> int:
    """The `n_candidates` of `draws` for the user's `weights`."""
    require_choice("weights", weights, ("uniform", "importance", None))
    require_whole("n_importance_samples", n_importance_samples)
    return n_importance_samples if weights == "importance" else 0


def draws(cells: Evaluator, n_draws: int, key: np.ndarray, n_candidates: int = 0) -> Evaluator:
    """Draws from the posteriors of `cells`, spread evenly over them, each as a cell of its own.

    With `n_candidates`, a cell's draws are resampled from at least that many by their importance.
    """
    if n_candidates:
        cells.data.require_counts('weights="importance"')
    cells = cells.on(np.random.default_rng(key).permutation(cells.rows)[:n_draws])
    n_each = math.ceil(n_draws / len(cells.rows))
    options = {"n_samples": n_each, "n_candidates": n_candidates and max(n_candidates, 2 * n_each)}
    z, library = cells.collect(core.posterior_draws, key, **options)
    draw, cell = np.divmod(np.arange(n_draws), len(cells.rows))
    posterior = jax.device_get(core.Posterior.at(z[cell, draw], library[cell, draw]))
    return cells.on(cells.rows[cell]).encoded(posterior)


def components(mean: Any, variance: Any, dof: float | None) -> dist.Distribution:
    """Each cell's posterior, with Student's tails if `dof` is given. Batch shape (cells,)."""
    family = dist.Normal if dof is None else partial(dist.StudentT, dof)
    return family(mean, variance**0.5, validate_args=False).to_event(1)


def log_densities(
    z: np.ndarray, mean: np.ndarray, variance: np.ndarray, sample: np.ndarray, dof: float | None
) -> np.ndarray:
    """At each `z`, that of the even mixture of each sample's `components`: shape (z, samples)."""
    sizes, step = np.bincount(sample), max(1, _DENSITY_ENTRIES // mean.size)
    known, found = jax.device_put((mean, variance, sample)), np.empty((len(z), len(sizes)), "f4")
    places = (slice(start, min(start + step, len(z))) for start in range(0, len(z), step))
    for place, _ in progress.shown("Densities", len(z), ((place, None) for place in places)):
        padded = np.resize(z[place], (step, z.shape[1]))
        found[place] = np.asarray(_log_sums(padded, *known, len(sizes), dof))[: len(z[place])]
    return found - np.log(sizes, dtype="f4")


@partial(Program, static=("n_samples", "dof"))
def _log_sums(
    z: Array, mean: Array, variance: Array, sample: Array, n_samples: int, dof: float | None
) -> Array:
    scores = components(mean, variance, dof).log_prob(z[:, None]).T
    largest = jax.ops.segment_max(scores, sample, n_samples)
    sums = jax.ops.segment_sum(jnp.exp(scores - largest[sample]), sample, n_samples)
    return (jnp.log(sums) + largest).T


def gene_correlations(cells: Evaluator, key: np.ndarray, n_samples: int, by_rank: bool) -> Any:
    """Between draws of each cell's expression before it is counted: genes, then proteins."""
    genes, advice = np.arange(cells.vae.config.n_genes), "Use fewer indices or n_samples."
    device.require_memory((len(cells.rows) * n_samples + len(genes), len(genes)), 12, advice)
    rho = cells.draws(core.expression, key, genes, n_samples, return_mean=False)
    theta, rng = (
        cells.collect(core.likelihood_parameters)["dispersions"],
        np.random.default_rng(key),
    )
    if np.isfinite(theta).all():  # A negative binomial is a Poisson with a gamma's rate.
        rho *= rng.standard_gamma(theta[:, None], rho.shape, rho.dtype) / theta[:, None]
    if cells.vae.config.n_proteins:
        options = {"n_samples": n_samples, "return_mean": False, "sample_protein_mixing": True}
        proteins = cells.collect(core.protein_expression, key, **options)["denoised"]
        rho = np.dstack([rho, proteins.swapaxes(1, 2)])
    by_gene = np.ascontiguousarray(rho.reshape(-1, rho.shape[2]).T)
    for values in by_gene if by_rank else ():
        values += 1e-30 * rng.random(len(values), values.dtype)  # Draws that underflowed would tie.
        values[values.argsort()] = np.arange(len(values))
    return np.corrcoef(by_gene, dtype=by_gene.dtype)
