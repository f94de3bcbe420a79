"""The evidence when cells are the replicates. The sides are compared within shared batches."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxscvi.core import Evidence
from jaxscvi.de.design import Pseudobulks, require_shared_batch
from jaxscvi.de.groups import Comparison
from jaxscvi.de.sums import Sums

# How many cells with counts of a gene the spread that it borrows is worth.
_BORROWED_CELLS = 5
_FREEDOM_OF_ONE_CELL = 10


class _Side(NamedTuple):
    """A group's mean has the variance ``mean * (poisson + per_cell * burst)``."""

    mean: np.ndarray
    burst: np.ndarray  # The variance between cells beyond Poisson's, divided by the mean.
    poisson: float
    per_cell: float
    depth: float


def compare(
    comparison: Comparison, pseudobulks: Pseudobulks, sums: Sums, batch_names: list[str]
) -> tuple[Evidence, float]:
    """Each gene's evidence, and the log of the ratio of the sides' depths.

    Each shared batch has one weight on both sides, as with Mantel and Haenszel.
    """
    shared = require_shared_batch(comparison, pseudobulks, batch_names)
    first, second = (
        sums.added_by(_members(side, pseudobulks.batch, shared))
        for side in pseudobulks.sides(comparison)
    )
    weights = first.w * second.w / (first.w + second.w)
    a, b = (_side(sums, weights / weights.sum()) for sums in (first, second))
    typical = _typical_overdispersion(a, b)
    freedom = np.full(len(a.mean), 1 / max(a.per_cell, b.per_cell) - 1 + _FREEDOM_OF_ONE_CELL)
    noises = _noise(a, b, typical), _noise(b, a, typical)
    return Evidence(a.mean, b.mean, *noises, freedom), np.log(a.depth / b.depth)


def _members(side: np.ndarray, batch: np.ndarray, shared: np.ndarray) -> sparse.csr_array:
    columns = np.flatnonzero(side & np.isin(batch, shared))
    entries = (np.ones(len(columns)), (shared.searchsorted(batch[columns]), columns))
    return sparse.csr_array(entries, (len(shared), len(batch)))


def _side(sums: Sums, shares: np.ndarray) -> _Side:
    mean = (shares * sums.mean).sum(axis=0)
    poisson, per_cell = (shares**2 * sums.poisson).sum(), (shares**2 * sums.per_cell).sum()
    variance = (shares**2 * sums.variance_of_mean(otherwise=mean)).sum(axis=0)
    burst = np.maximum(variance / np.where(mean > 0, mean, 1) - poisson, 0) / per_cell
    return _Side(mean, burst, poisson, per_cell, (shares * sums.w_depth / sums.w).sum())


def _typical_overdispersion(*sides: _Side) -> float:
    """The squared coefficient of variation of the abundant genes; 0.5, if no cells can tell."""
    freedom = [max(1 / side.per_cell - 1, 1e-9) for side in sides]
    mean = sum(n * side.mean for n, side in zip(freedom, sides, strict=True))
    burst = sum(n * side.burst for n, side in zip(freedom, sides, strict=True))
    abundant = (mean > 0) & (mean >= np.quantile(mean, 0.9))
    shown = np.median(burst[abundant] / mean[abundant]) if abundant.any() else 0  # type: ignore[index]
    return (sum(freedom) * shown + 2 * 0.5) / (sum(freedom) + 2)


def _noise(own: _Side, other: _Side, typical: float) -> np.ndarray:
    """The variance of the mean, divided by the mean.

    A few cells may miss a gene's rare bursts, so theirs are pulled up towards those of the other
    side, or of a typical gene. The more of them show the gene, the less that counts.
    """
    n_showing = own.mean / (own.poisson + own.per_cell * own.burst)
    n_showing = np.minimum(n_showing, max(1 / own.per_cell - 1, 0))
    lacking = np.maximum(np.maximum(other.burst, typical * own.mean) - own.burst, 0)
    burst = own.burst + lacking * _BORROWED_CELLS / (_BORROWED_CELLS + n_showing)
    return own.poisson + own.per_cell * burst
