"""The posterior of each gene's fold change, from the evidence of two groups' counts.

docs/differential-expression.md gives the method in equations.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxscvi.compiler.cpu_forms import log1p
from jaxscvi.compiler.programs import Program

_LARGEST_LFC = 10.0
_STEP = 0.02
_GRID = np.linspace(-_LARGEST_LFC, _LARGEST_LFC, round(2 * _LARGEST_LFC / _STEP) + 1)
_PRIOR_WIDTHS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
# Imaginary unchanged genes in the fit of the prior, so that noise alone does not open the slabs.
_NULL_GENES = 10.0
_QUANTILES = (0.001, 0.025, 0.5, 0.975, 0.999)


class Evidence(NamedTuple):
    """Each group's mean expression, and how well it is known. Every array has shape (genes,).

    Attributes
    ----------
    mean_a, mean_b
        The estimated means.
    noise_a, noise_b
        Each estimate's variance divided by its mean, which stays positive at a mean of zero.
    degrees_of_freedom
        Of the noise estimates.
    """

    mean_a: Any
    mean_b: Any
    noise_a: Any
    noise_b: Any
    degrees_of_freedom: Any


class FoldChanges(NamedTuple):
    """Summaries of the posterior of `log2(mean_a / mean_b)`. Every array has shape (genes,).

    `proba_de` is the larger of `P(lfc > delta)` and `P(lfc < -delta)`. `lfc_lower` and `lfc_upper`
    bound the central 95%, `lfc_min` and `lfc_max` the central 99.8%.
    """

    proba_de: Array
    proba_not_de: Array
    lfc_mean: Array
    lfc_std: Array
    lfc_min: Array
    lfc_lower: Array
    lfc_median: Array
    lfc_upper: Array
    lfc_max: Array


def _prior_components() -> np.ndarray:
    """A spike at zero and centred normals, as masses on the grid: shape (components, grid)."""
    slabs = [np.exp(-0.5 * (_GRID / width) ** 2) for width in _PRIOR_WIDTHS]
    shapes = np.stack([np.abs(_GRID) < _STEP / 2, *slabs])
    return shapes / shapes.sum(axis=1, keepdims=True)


def _likelihood(gene: Evidence) -> Array:
    """One gene's likelihood on the grid: quasi-Poisson, baseline profiled out, Student's tails."""
    # No mean is trusted beyond 1%, which also keeps the likelihood wider than the grid's step.
    noise_a, noise_b = gene.noise_a + 1e-4 * gene.mean_a, gene.noise_b + 1e-4 * gene.mean_b
    a, b = gene.mean_a / noise_a, gene.mean_b / noise_b
    odds = noise_b / noise_a * 2.0**_GRID
    log_likelihood = -a * log1p(noise_a / noise_b * 2.0**-_GRID) - b * log1p(odds)
    deviance, freedom = 2 * (log_likelihood.max() - log_likelihood), gene.degrees_of_freedom
    return jnp.exp(-(freedom + 1) / 2 * log1p(deviance / freedom))


def _fit_prior_weights(marginals: Array, seen: Array) -> Array:
    """Expectation-maximisation, from each gene's likelihood under each component."""
    # A trace on every slab lets one clear change stand out among thousands of unchanged genes.
    imaginary = jnp.array([_NULL_GENES] + [0.02] * len(_PRIOR_WIDTHS))

    def update(_: int, weights: Array) -> Array:
        genes = weights * ((seen / (marginals @ weights)) @ marginals) + imaginary
        return genes / genes.sum()

    return jax.lax.fori_loop(0, 300, update, jnp.array([0.7] + [0.05] * len(_PRIOR_WIDTHS)))


@Program
def fold_changes(evidence: Evidence, delta: float = 0.25, either_way: bool = False) -> FoldChanges:
    """Shrink every gene's log2 fold change under a prior that is fitted to all of them.

    The integrals are sums over a grid, so there is no Monte-Carlo error.

    Parameters
    ----------
    evidence
        Arrays of shape (genes,).
    delta
        The smallest log2 fold change that counts as a change.
    either_way
        Whether `proba_de` is the sum of the chances of a rise and of a fall, and not the larger.

    Returns
    -------
    Arrays of shape (genes,). A gene seen in neither group has `proba_de` 0.
    """
    components, seen = _prior_components(), evidence.mean_a + evidence.mean_b > 0
    above = jnp.clip((_GRID - delta) / _STEP + 0.5, 0, 1) * (_GRID > _STEP / 2)
    below = above[::-1]
    likelihoods = jax.vmap(_likelihood)(evidence)
    with jax.default_matmul_precision("highest"):
        mass = likelihoods * (_fit_prior_weights(likelihoods @ components.T, seen) @ components)
        sums = mass @ jnp.stack([above, below, 1 - above - below, _GRID], axis=1)
        total = sums[:, :3].sum(axis=1, keepdims=True)
        up, down, neither, mean = (sums / total).T
    variance = (mass * (_GRID - mean[:, None]) ** 2).sum(axis=1) / total[:, 0]
    steps = jax.vmap(jnp.searchsorted)(mass.cumsum(axis=1), total * jnp.array(_QUANTILES))
    lesser = jnp.minimum(up, down)
    return FoldChanges(
        jnp.where(seen, jnp.maximum(up, down) + jnp.where(either_way, lesser, 0), 0),
        jnp.where(seen, jnp.minimum(neither + jnp.where(either_way, 0, lesser), 1), 1),
        jnp.where(seen, mean, 0),
        jnp.sqrt(variance),
        *((steps.T - len(_GRID) // 2) * _STEP),
    )
