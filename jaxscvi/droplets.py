"""Telling cells from empty droplets, in the barcodes of one sample. See docs/command.md.

Droplets are many, far shallower than the cells, and all draws from one soup of those cells' RNA.
Shallow cells, as in a spatial panel, are no such thing: they differ from one another.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse, stats

_LEAST_CELLS, _LEAST_DROPLETS = 20, 50
_LEAST_GAP = 6  # The median cell has at least this many times the counts of a droplet.
_SAMPLE, _GENES, _AXES = 2000, 1000, 10
# A barcode of up to the first multiple of a droplet's counts is one. Over the second it is a cell.
_SURELY_DROPLET, _SURELY_CELL = 2, 5

Reader = Callable[[np.ndarray], sparse.csr_array]


def find(sample: np.ndarray, totals: np.ndarray, read: Reader) -> np.ndarray:
    """The mask of the empty droplets in `sample`, which marks none unless it is unfiltered.

    Parameters
    ----------
    sample
        The sorted positions of the barcodes that share one soup.
    totals
        Every barcode's total count, of shape (barcodes,).
    read
        From sorted positions to their counts, of shape (positions, genes).
    """
    totals = totals[sample]
    none, knee = np.zeros(len(totals), bool), _knee(totals)
    cells, below = np.flatnonzero(totals >= knee), np.flatnonzero((totals > 0) & (totals < knee))
    if len(cells) < _LEAST_CELLS or len(below) < max(_LEAST_DROPLETS, len(cells) / 5):
        return none
    # Small cells are below the knee too, but droplets far outnumber them.
    pool = below[totals[below] <= np.quantile(totals[below], 0.9)]
    level = _typical_total(totals[pool])
    if np.median(totals[cells]) < _LEAST_GAP * level:
        return none

    rng = np.random.default_rng(0)
    by_counts = rng.exponential(size=len(pool)) / totals[pool]  # The deep ones tell the most.
    in_pool = read(sample[np.sort(pool[np.argsort(by_counts)[:_SAMPLE]])])
    in_cells = read(sample[np.sort(rng.permutation(cells)[:_SAMPLE])])
    distance = _distance_from_soup(in_pool, in_cells)
    spread = np.median(distance(in_pool)[in_pool.sum(axis=1) >= level / 2]) / stats.chi2.median(
        _AXES
    )
    has_stray_barcodes = np.mean(totals <= 5) > 0.25
    if spread > 2 or not (has_stray_barcodes or _is_from(in_pool, in_cells)):
        return none

    empty = totals < min(knee, _SURELY_CELL * level)
    doubtful = np.flatnonzero(empty & (totals > _SURELY_DROPLET * level))
    limit = 2 * max(spread, 1) * stats.chi2.isf(1e-3, _AXES)
    for start in range(0, len(doubtful), 10 * _SAMPLE):
        rows = doubtful[start : start + 10 * _SAMPLE]
        empty[rows] = distance(read(sample[rows])) < limit
    return empty


def _knee(totals: np.ndarray) -> float:
    """A tenth of the 99th percentile of the barcodes that are above it, as Cell Ranger has it."""
    ranked, n_cells = -np.sort(-totals), min(3000, len(totals))
    for _ in range(10):
        knee = max(ranked[min(max(n_cells // 100, 2), len(ranked) - 1)] / 10, 1)
        n_cells = int(np.count_nonzero(totals >= knee))
    return knee


def _typical_total(totals: np.ndarray) -> float:
    """The total of the barcode that holds the median molecule, so that stray ones count little."""
    return float(np.quantile(totals, 0.5, weights=totals, method="inverted_cdf"))


def _shares(counts: sparse.csr_array) -> np.ndarray:
    sums = counts.sum(axis=0, dtype=float) + 0.5
    return sums / sums.sum()


def _is_from(soup: sparse.csr_array, cells: sparse.csr_array) -> bool:
    """Whether the soup has little that the cells lack, as a type of small cell would have."""
    of_soup, of_cells = _shares(soup), _shares(cells)
    enriched = (of_soup > 5 * of_cells) & (soup.sum(axis=0) >= 10)
    return bool(of_soup[enriched].sum() < 0.15)


def _distance_from_soup(
    soup: sparse.csr_array, cells: sparse.csr_array
) -> Callable[[sparse.csr_array], np.ndarray]:
    """A chi-square of each barcode against the soup, along the axes on which the cells differ."""
    either = _shares(soup) + _shares(cells)
    genes = np.argsort(-either)[:_GENES]
    roots = np.sqrt(_shares(soup[:, genes]))
    profiles = cells[:, genes].toarray().astype(float)
    profiles = np.sqrt(profiles / np.maximum(profiles.sum(axis=1, keepdims=True), 1))
    profiles -= np.outer(profiles @ roots, roots)  # What is left is not a matter of depth.
    axes = np.linalg.eigh(profiles.T @ profiles)[1][:, -_AXES:] / roots[:, None]

    def distance(counts: sparse.csr_array) -> np.ndarray:
        counts = counts[:, genes]
        return ((counts @ axes) ** 2).sum(axis=1) / np.maximum(counts.sum(axis=1), 1)

    return distance
