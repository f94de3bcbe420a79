"""What the latent space predicts of each gene's fold change, without the counts' own difference.

The decoder was fitted to that difference, so as a prior it would count its noise twice. Here a
gene's slope along the axis between the groups comes from within them, and from the other cells.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxscvi.de import centring, regression

MOST_CELLS, MOST_ENTRIES = 10_000, 10_000_000
_RIDGE = 0.5  # As a share of the mean variance of a dimension.
_IMAGINARY_COUNTS = 2
# Hotelling's statistic over the dimensions is about 1 by chance. Under this, nothing is predicted.
_LEAST_SEPARATION = 4


class Background(NamedTuple):
    """A sample of all the cells, compared or not."""

    z: np.ndarray
    batch: np.ndarray
    group: np.ndarray
    shares: sparse.csr_array  # Their counts over their depth, times their weight.
    one_count: float  # On that scale.


def predicted(
    background: Background, sides: tuple[np.ndarray, ...], z: list[np.ndarray]
) -> np.ndarray:
    """Log2 fold changes up to a factor, of shape (genes,).

    `sides` has the two groups' masks of the background, and `z` the embeddings of all their cells.
    """
    stratum = 3 * background.batch + sides[0] + 2 * sides[1]
    spread = regression.within(
        background.z.astype(float), np.unique(stratum, return_inverse=True)[1]
    )
    covariance, n_latent = spread.T @ spread / len(spread), spread.shape[1]
    ridge = (np.trace(covariance) / n_latent + 1e-12) * np.eye(n_latent)
    step, chance = z[0].mean(axis=0) - z[1].mean(axis=0), 1 / len(z[0]) + 1 / len(z[1])
    separation = step @ np.linalg.solve(covariance + 1e-3 * ridge, step) / chance / n_latent
    if separation < _LEAST_SEPARATION:
        return np.zeros(background.shares.shape[1])
    along = spread @ np.linalg.solve(covariance + _RIDGE * ridge, step) * (1 + _RIDGE)
    n_counts = background.shares.sum(axis=0) / background.one_count + _IMAGINARY_COUNTS
    slopes = along @ background.shares / (n_counts * background.one_count)
    return (slopes - centring.typical(slopes, 1 / n_counts)) / np.log(2)
