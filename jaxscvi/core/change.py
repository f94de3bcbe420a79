"""The posterior of each gene's fold change, from the evidence of two groups' counts.

docs/differential-expression.md gives the method in equations.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

LARGEST_LFC = 10.0
_STEP = 0.02
_GRID = np.linspace(-LARGEST_LFC, LARGEST_LFC, round(2 * LARGEST_LFC / _STEP) + 1)
_PRIOR_WIDTHS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)
# Imaginary unchanged genes in the fit of the prior, so that noise alone does not open the slabs.
_NULL_GENES = 10.0
_QUANTILES = (0.001, 0.025, 0.5, 0.975, 0.999)
_GENES_AT_ONCE = 512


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
    shapes = np.stack(
        [np.abs(_GRID) < _STEP / 2, *(np.exp(-0.5 * (_GRID / w) ** 2) for w in _PRIOR_WIDTHS)]
    )
    return shapes / shapes.sum(axis=1, keepdims=True)


def _likelihood(gene: Evidence) -> Array:
    """One gene's likelihood on the grid: quasi-Poisson, baseline profiled out, Student's tails."""
    # No mean is trusted beyond 1%, which also keeps the likelihood wider than the grid's step.
    noise_a, noise_b = gene.noise_a + 1e-4 * gene.mean_a, gene.noise_b + 1e-4 * gene.mean_b
    a, b = gene.mean_a / noise_a, gene.mean_b / noise_b
    odds = noise_b / noise_a * 2.0**_GRID
    log_likelihood = -a * jnp.log1p(1 / odds) - b * jnp.log1p(odds)
    deviance = 2 * (log_likelihood.max() - log_likelihood)
    return jnp.exp(
        -(gene.degrees_of_freedom + 1) / 2 * jnp.log1p(deviance / gene.degrees_of_freedom)
    )


def _fit_prior_weights(marginals: Array, seen: Array) -> Array:
    """Expectation-maximisation, from each gene's likelihood under each component."""
    # A trace on every slab lets one clear change stand out among thousands of unchanged genes.
    imaginary = jnp.array([_NULL_GENES] + [0.02] * len(_PRIOR_WIDTHS))

    def update(_: int, weights: Array) -> Array:
        genes = weights * ((seen / (marginals @ weights)) @ marginals) + imaginary
        return genes / genes.sum()

    return jax.lax.fori_loop(0, 300, update, jnp.array([0.7] + [0.05] * len(_PRIOR_WIDTHS)))


@jax.jit
def fold_changes(evidence: Evidence, delta: float = 0.25) -> FoldChanges:
    """Shrink every gene's log2 fold change under a prior that is fitted to all of them.

    The integrals are sums over a grid, so there is no Monte-Carlo error.

    Parameters
    ----------
    evidence
        Arrays of shape (genes,).
    delta
        The smallest log2 fold change that counts as a change.

    Returns
    -------
    Arrays of shape (genes,). A gene seen in neither group has `proba_de` 0.
    """
    components, seen = _prior_components(), evidence.mean_a + evidence.mean_b > 0
    above = jnp.clip((_GRID - delta) / _STEP + 0.5, 0, 1) * (_GRID > _STEP / 2)

    def summarise(gene: Evidence) -> FoldChanges:
        mass = prior * _likelihood(gene)
        mass /= mass.sum()
        up, down, neither = mass @ above, mass @ above[::-1], mass @ (1 - above - above[::-1])
        mean = mass @ _GRID
        steps = (jnp.cumsum(mass) < jnp.array(_QUANTILES)[:, None]).sum(axis=1)
        quantiles = (steps - len(_GRID) // 2) * _STEP
        spread = jnp.sqrt(mass @ (_GRID - mean) ** 2)
        return FoldChanges(
            jnp.maximum(up, down), neither + jnp.minimum(up, down), mean, spread, *quantiles
        )

    # Whole chunks only: a remainder would compile everything a second time.
    padded = jax.tree.map(lambda x: jnp.pad(x, (0, -len(x) % _GENES_AT_ONCE), "edge"), evidence)
    with jax.default_matmul_precision("highest"):
        marginals = jax.lax.map(
            lambda gene: components @ _likelihood(gene), padded, batch_size=_GENES_AT_ONCE
        )
        prior = _fit_prior_weights(marginals[: len(seen)], seen) @ components
        changes = jax.tree.map(
            lambda x: x[: len(seen)], jax.lax.map(summarise, padded, batch_size=_GENES_AT_ONCE)
        )
    return changes._replace(
        proba_de=jnp.where(seen, jnp.minimum(changes.proba_de, 1), 0),
        proba_not_de=jnp.where(seen, jnp.minimum(changes.proba_not_de, 1), 1),
        lfc_mean=jnp.where(seen, changes.lfc_mean, 0),
    )
