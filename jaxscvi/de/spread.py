"""How much a gene varies between samples, given its own residuals and those of like genes."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

SPREADS = np.geomspace(3e-4, 10, 31)  # The squared coefficients of variation that are considered.
_GENES_PER_PRIOR, _MOST_PRIORS = 300, 8
# A prior also counts this many imaginary genes, whose spreads differ widely.
_IMAGINARY_GENES = 3
# The share of genes that may be all but on or off in a sample, as those of the Y chromosome are.
_ERRATIC_SHARE = 0.02
_SMOOTH = 4.0
_FREEDOMS = np.geomspace(2, 200, 41)


class Residuals(NamedTuple):
    """What a fit leaves of each gene: arrays of shape (genes,)."""

    deviance: np.ndarray
    freedom: np.ndarray
    weight: np.ndarray  # That of a typical row.
    spread: np.ndarray  # The one that the weights assumed.

    @property
    def factors(self) -> np.ndarray:
        """What each of `SPREADS` would multiply the variance by: shape (genes, spreads)."""
        return np.maximum(1 + (SPREADS - self.spread[:, None]) * self.weight[:, None], 1e-6)


def posterior(residuals: Residuals, counts: np.ndarray) -> np.ndarray:
    """Each gene's chance of each of `SPREADS`. Genes with like `counts` share a fitted prior."""
    factors, freedom = residuals.factors, residuals.freedom[:, None]
    found = softmax(-freedom / 2 * np.log(factors) - residuals.deviance[:, None] / factors / 2, 1)
    broad = softmax(-0.5 * (np.log(SPREADS / 0.05) / 2) ** 2)
    erratic = softmax(-0.5 * (np.log(SPREADS / 1) / 1.5) ** 2)
    places = np.arange(len(SPREADS))
    smoothing = softmax(-_SMOOTH * np.subtract.outer(places, places) ** 2, axis=1)
    n_priors = np.clip(len(counts) // _GENES_PER_PRIOR, 1, _MOST_PRIORS)
    for genes in np.array_split(counts.argsort(), n_priors):
        likelihood, prior = found[genes], broad
        for _ in range(60):  # Expectation-maximisation, smoothed.
            prior = prior * (1 / (likelihood @ prior) @ likelihood) @ smoothing
            prior = (prior + _IMAGINARY_GENES * broad) / (len(genes) + _IMAGINARY_GENES)
        prior = (1 - _ERRATIC_SHARE) * prior + _ERRATIC_SHARE * erratic
        found[genes] = likelihood * prior / (likelihood @ prior)[:, None]
    return found


def as_student(
    chances: np.ndarray, factors: np.ndarray, deviance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The factor and the degrees of freedom of a t, for a mixture of normals of variance `factors`.

    It has the mixture's curvature at the peak, and its height at the gene's own `deviance` from no
    change. Matching moments instead would cut the tail that false discoveries come from.
    """
    heights = chances / np.sqrt(factors)
    heights /= heights.sum(axis=1, keepdims=True)
    curvature = (heights / factors).sum(axis=1)
    deviance = np.maximum(deviance, 9 / curvature)
    log_height = logsumexp(-deviance[:, None] / factors / 2, axis=1, b=heights)
    of_t = -(_FREEDOMS + 1) / 2 * np.log1p((deviance * curvature)[:, None] / (_FREEDOMS + 1))
    freedom = _FREEDOMS[np.abs(of_t - log_height[:, None]).argmin(axis=1)]
    return (freedom + 1) / freedom / curvature, freedom
