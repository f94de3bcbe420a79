"""Telling cells from empty droplets, in the barcodes of one sample. See docs/command.md.

Droplets are many, far shallower than the cells, and all draws from one soup of those cells' RNA.
Shallow cells, as in a spatial panel, are no such thing: they differ from one another.
"""

from collections.abc import Callable

import numpy as np
from scipy import ndimage, signal, sparse, stats

_LEAST_CELLS, _LEAST_DROPLETS = 20, 50
_LEAST_GAP = 5  # The median cell has at least this many times the counts of a droplet.
_SAMPLE, _GENES, _AXES = 2000, 1000, 10
_BINS_PER_DOUBLING = 4

Reader = Callable[[np.ndarray], sparse.csr_array]


def find(sample: np.ndarray, totals: np.ndarray, read: Reader) -> np.ndarray:
    """The mask of the empty droplets in `sample`, which marks none unless it is unfiltered.

    `sample` has the sorted positions of the barcodes that share one soup, and `totals` the total
    count of every barcode. `read` gives the counts at sorted positions.
    """
    totals, rng = totals[sample], np.random.default_rng(0)

    def some_of(mask: np.ndarray) -> sparse.csr_array:
        return read(sample[np.sort(rng.permutation(np.flatnonzero(mask))[:_SAMPLE])])

    # Errors in reading barcodes leave a raw matrix with many that have next to no counts.
    is_raw, valleys = np.mean(totals <= 2) > 0.25, _valleys(totals)
    for cut in sorted([*valleys, _knee(totals)] if is_raw else valleys, reverse=True):
        above = totals >= cut
        below = ~above & (totals > max([0, *valleys[valleys < cut]]))
        least = _LEAST_DROPLETS + above.sum() * (0.1 if cut in valleys else 1)
        if above.sum() < _LEAST_CELLS or below.sum() < least:
            continue
        level = _typical_total(totals[below])
        if np.median(totals[above]) < _LEAST_GAP * max(level, 4):
            continue
        soup, cells = some_of(below & (totals >= level / 2) & (totals <= 2 * level)), some_of(above)
        distance = _distance_from_soup(soup, cells)
        spread = np.minimum(distance(soup), 5 * _AXES).mean() / _AXES  # It is 1 for a pure soup.
        sources = [cells, some_of((totals > 0) & (totals <= 2))] if is_raw else [cells]
        # A soup may hold RNA of cells that burst. No type of small cell is quite so plentiful.
        most_foreign = 0.6 if below.sum() >= 4 * above.sum() else 0.15
        foreign = min(_foreign_share(soup, source) for source in sources)
        if spread > (2 if is_raw else 1.25) or foreign > most_foreign:
            continue

        # A small cell under the cut is still one if it is plainly not soup.
        empty, doubtful = ~above, np.flatnonzero(~above & (totals > max(2 * level, 20)))
        limit = 2 * max(spread, 1) * stats.chi2.isf(1e-3, _AXES)
        for rows in np.array_split(doubtful, 1 + len(doubtful) // 20_000) if len(doubtful) else ():
            empty[rows] = distance(read(sample[rows])) < limit
        return empty
    return np.zeros(len(totals), bool)


def _valleys(totals: np.ndarray) -> np.ndarray:
    """The totals at which few barcodes lie, with at least twice as many on either side."""
    # Noise spreads the smallest whole numbers over the bins between them.
    spread = totals[totals > 0] + np.random.default_rng(0).random(np.count_nonzero(totals > 0))
    bins = (_BINS_PER_DOUBLING * np.log2(np.maximum(spread, 1))).astype(int)
    density = ndimage.gaussian_filter1d(np.bincount(bins, minlength=1).astype(float), 1)
    # The 5 keeps chance from making valleys where there are few barcodes.
    found, _ = signal.find_peaks(-np.log2(density + 5), prominence=1)
    return 2 ** ((found + 0.5) / _BINS_PER_DOUBLING)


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


def _foreign_share(soup: sparse.csr_array, cells: sparse.csr_array) -> float:
    """The soup's share of genes that the cells all but lack. It is large for a type of cell."""
    of_soup, of_cells = _shares(soup), _shares(cells)
    enriched = (of_soup > 5 * of_cells) & (soup.sum(axis=0) >= 10)
    return float(of_soup[enriched].sum())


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
