"""Telling normalised values from counts, which may themselves be fractional."""

from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

_UNDO_LOG = (np.expm1, lambda v: np.exp2(v) - 1, lambda v: 10**v - 1)
# Logarithms of normalised counts stay under this; real matrices of counts do not.
_LARGEST_LOG = 25
# Ratios this close are taken as equal, which allows for values saved with few digits.
_TIE = 1e-3


def describe_normalisation(sample: csr_array) -> str | None:
    """Say how the non-negative values of a few hundred cells were normalised, if they were.

    Fractions alone prove nothing: kallisto, salmon and ambient-RNA correction all give them.
    Nor do whole numbers, which rounding gives. Each test here looks for a trace that only a
    normalisation leaves.
    """
    values = sample.data.astype(np.float64)
    cells = [cell for cell in np.split(values, sample.indptr[1:-1]) if len(cell)]
    fractions = values != np.rint(values)
    if not fractions.any():
        return "normalised for depth and rounded" if _rounded(sample, cells) else None
    mostly_fractions = fractions.mean() > 0.9
    # Taking ambient RNA out moves a count of 1 down a little, and never up.
    near_one = np.histogram(values, [0.75, 1.001, 1.3])[0]
    ends_at_one = near_one[0] > max(3 * near_one[1], len(values) / 50)
    ones = _values_of_one_count(cells)
    if _equal_totals(cells) or _follow_depth(ones):
        return "normalised for depth"
    if not ones and mostly_fractions and _own_value_of_one(cells):
        return "normalised"
    if values.max() < _LARGEST_LOG and not ones:
        for undo in _UNDO_LOG:
            undone = [undo(cell) for cell in cells]
            linear = csr_array((undo(values), sample.indices, sample.indptr), sample.shape)
            has_factors = not ends_at_one and _cells_have_own_factors(linear)
            if _equal_totals(undone) or _values_of_one_count(undone) or has_factors:
                return "log-normalised"
        if mostly_fractions and _deeper_cells_are_lower(cells):
            return "log-normalised"
    if not ones and fractions.mean() > 0.1 and _values_of_one_count([cell**2 for cell in cells]):
        return "like square roots"
    if _equal_gene_spreads(sample):
        return "scaled"
    if _steps_shrink(values):
        return "like logarithms"
    if ends_at_one:
        return None
    if _cells_have_own_factors(sample) or (
        mostly_fractions and (_low_values_fall(cells) or _gap_above_zero(sample))
    ):
        return "normalised for depth and gene length, as FPKM and TPM are"
    return None


def _rounded(sample: csr_array, cells: list[np.ndarray]) -> bool:
    """Whole numbers that sum to about a million, or whose lowest is not 1 but a cell's own."""
    if len(cells) < 3:
        return False
    totals = np.array([cell.sum() for cell in cells])
    if np.ptp(totals) > 0 and np.abs(totals / 1e6 - 1).max() < 0.02:
        return True
    lowest = np.array([cell.min() for cell in cells])
    if np.median(lowest) <= lowest.min() + (lowest.min() > 1):  # 1, or a floor common to all.
        return False
    return _own_value_of_one(cells) or _low_values_fall(cells) or _gap_above_zero(sample)


def _steps_shrink(values: np.ndarray) -> bool:
    """One function of each count, such as log2(1 + x) or arcsinh, leaves ever smaller steps."""
    levels = np.unique(values)
    steps = np.diff(levels[:8], prepend=0)
    if len(steps) < 6 or steps[0] < 0.05 or len(levels) > len(values) / 3:
        return False
    return bool((np.diff(steps) < 0.02 * steps[0]).all() and 0.15 < steps[-1] / steps[0] < 0.75)


def _gap_above_zero(sample: csr_array) -> bool:
    """Where counts range widely and reach 0, some are 1, 2 or 3, or else their totals vary."""
    if not 1000 < sample.nnz < 0.998 * sample.shape[0] * len(np.unique(sample.indices)):
        return False
    lowest, highest = np.quantile(sample.data, [0.001, 0.99])
    return bool(lowest > 3.5 and highest > 20 * lowest and np.log(sample.sum(axis=1)).std() < 0.35)


def _cells_have_own_factors(sample: csr_array) -> bool:
    """Whether values are a count times a factor of the gene and another of the cell.

    Wherever two cells have equal counts of a gene, their values then have one and the same ratio.
    For counts it is 1, or a simple fraction.
    """
    n_pairs = n_scaled = 0
    rows = [slice(*ends) for ends in pairwise(sample.indptr)]
    for a, b in list(pairwise(rows))[:: 1 + len(rows) // 100]:
        _, in_a, in_b = np.intersect1d(sample.indices[a], sample.indices[b], True, True)
        if len(in_a) < 10:
            continue
        ratios = np.sort(np.log(sample.data[a][in_a] / sample.data[b][in_b], dtype=float))
        tied = np.searchsorted(ratios, ratios + _TIE) - np.arange(len(ratios))
        by_chance = np.searchsorted(ratios, ratios + 100 * _TIE) - np.arange(len(ratios)) - tied
        best = tied.argmax()
        multiples = np.exp(abs(ratios[best])) * np.arange(1, 7)
        is_simple = np.abs(multiples / np.rint(multiples) - 1).min() < 2 * _TIE
        n_pairs += 1
        n_scaled += tied[best] >= 4 + by_chance[best] / 10 and not is_simple
    return n_scaled > max(1, n_pairs / 2)


def _low_values_fall(cells: list[np.ndarray]) -> bool:
    """A count of 1 is 1 in any cell. Divided by depth, it is less in cells with more genes."""
    cells = [cell for cell in cells if len(cell) >= 10]
    if len(cells) < 30:
        return False
    detected = np.log([len(cell) for cell in cells])
    low, mean = np.log([(np.quantile(cell, 0.2), cell.mean()) for cell in cells]).T
    if low.std() < 0.1 or np.ptp(detected) == 0:
        return False
    # Taking ambient RNA out lowers the low values of deep cells too, but not their mean.
    with_low, with_mean = np.corrcoef([detected, low, mean])[0, 1:]
    return bool(with_low < -0.4 and with_mean < 0)


def _equal_totals(cells: list[np.ndarray]) -> bool:
    totals = np.array([cell.sum() for cell in cells])
    return len(cells) > 2 and bool(np.ptp(totals) < 1e-3 * totals.mean())


def _values_of_one_count(cells: list[np.ndarray]) -> list[float]:
    """Each cell's smallest value, if in most cells the rest are whole multiples of it."""
    ones, informative = [], 0
    for cell in cells:
        multiples = np.unique(cell) / cell.min()
        multiples = multiples[multiples < 200]  # Rounding blurs larger ones.
        informative += len(multiples) > 2
        if len(multiples) > 2 and np.abs(multiples - np.rint(multiples)).max() < 0.01:
            ones.append(cell.min())
    return ones if len(ones) > informative / 2 else []


def _follow_depth(ones: list[float]) -> bool:
    """Whether cells have their own value for one count, by more than a slight correction gives."""
    if len(set(ones)) <= max(2, len(ones) / 10):
        return False
    low, high = np.percentile(ones, [10, 90])
    return bool(high > 1.02 * low)


def _own_value_of_one(cells: list[np.ndarray]) -> bool:
    """A cell's many counts of 1 stay tied as its smallest value, which differs between cells."""
    tied = [cell.min() for cell in cells if (cell == cell.min()).sum() > 2 + len(cell) / 10]
    return len(tied) > len(cells) / 2 and len(set(tied)) > max(5, len(tied) / 10)


def _deeper_cells_are_lower(cells: list[np.ndarray]) -> bool:
    """Counts rise with the number of genes detected; values divided by depth fall."""
    detected, typical = [len(cell) for cell in cells], [np.median(cell) for cell in cells]
    if len(cells) < 30 or np.ptp(detected) == 0 or np.ptp(typical) == 0:
        return False
    return bool(np.corrcoef(detected, typical)[0, 1] < -0.5)


def _equal_gene_spreads(sample: csr_array) -> bool:
    """Scaling without centring leaves every gene a standard deviation of 1, whatever its mean."""
    variance = sample.power(2).mean(0) - sample.mean(0) ** 2
    means, variance = sample.mean(0)[variance > 0], variance[variance > 0]
    if len(means) <= 20 or np.percentile(means, 90) < 2 * np.percentile(means, 10):
        return False
    return bool(np.all(np.abs(np.log(np.percentile(variance, [30, 70]))) < 0.25))
