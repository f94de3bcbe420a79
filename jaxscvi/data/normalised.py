"""Telling normalised values from counts, which may themselves be fractional."""

import numpy as np
from scipy.sparse import csr_array

_UNDO_LOG = (np.expm1, lambda v: np.exp2(v) - 1, lambda v: 10**v - 1)
# Logarithms of normalised counts stay under this; real matrices of counts do not.
_LARGEST_LOG = 25


def describe_normalisation(sample: csr_array) -> str | None:
    """Say how the non-negative values of a few hundred cells were normalised, if they were.

    Fractions alone prove nothing: kallisto, salmon and ambient-RNA correction all give them.
    Each test here looks for a trace that only a normalisation leaves.
    """
    values = sample.data.astype(np.float64)
    fractions = values != np.rint(values)
    if not fractions.any():
        return None
    mostly_fractions = fractions.mean() > 0.9
    cells = [cell for cell in np.split(values, sample.indptr[1:-1]) if len(cell)]
    units = _units(cells)
    if _equal_totals(cells) or len(set(units)) > max(2, len(units) / 10):
        return "normalised for depth"
    if not units and mostly_fractions and _own_value_of_one(cells):
        return "normalised"
    if values.max() < _LARGEST_LOG and not units:
        for undo in _UNDO_LOG:
            undone = [undo(cell) for cell in cells]
            if _equal_totals(undone) or _units(undone):
                return "log-normalised"
        if mostly_fractions and _deeper_cells_are_lower(cells):
            return "log-normalised"
    if not units and _units([cell**2 for cell in cells]):
        return "like square roots"
    return "scaled" if _equal_gene_spreads(sample) else None


def _equal_totals(cells: list[np.ndarray]) -> bool:
    totals = np.array([cell.sum() for cell in cells])
    return len(cells) > 2 and bool(np.ptp(totals) < 1e-3 * totals.mean())


def _units(cells: list[np.ndarray]) -> list[float]:
    """Each cell's smallest value, if in most cells the rest are whole multiples of it."""
    units, informative = [], 0
    for cell in cells:
        multiples = np.unique(cell) / cell.min()
        multiples = multiples[multiples < 200]  # Rounding blurs larger ones.
        informative += len(multiples) > 2
        if len(multiples) > 2 and np.abs(multiples - np.rint(multiples)).max() < 0.01:
            units.append(cell.min())
    return units if len(units) > informative / 2 else []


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
