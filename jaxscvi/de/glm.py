"""The evidence when samples are the replicates: a log-linear model of their means, gene by gene."""

from typing import NamedTuple

import jax
import numpy as np
from scipy.special import stdtrit, xlogy

from jaxscvi.core import Evidence
from jaxscvi.de import centring, regression, spread
from jaxscvi.de.samples import Replicates
from jaxscvi.de.sums import Sums

_FIRST_SPREAD = 0.03  # The squared coefficient of variation between samples that a fit starts from.
_ADDED_COUNTS = 0.5  # To each side, so that one with no counts has a finite logarithm.
_LEAST_GENES_TO_RESCALE, _LEAST_GENES_TO_INFLATE = 30, 200
_ROOM_FOR_CHANGES, _MOST_INFLATION = 1.1, 2.0
_STEPS, _ENTRIES = 5, 2**21


class _Fit(NamedTuple):
    """Each has shape (genes,), but for the `log_errors`, of shape (genes, rows)."""

    log_ratio: np.ndarray
    variance: np.ndarray
    mean_b: np.ndarray
    share_of_a: np.ndarray  # In the variance.
    log_errors: np.ndarray
    residuals: spread.Residuals


def compare(replicates: Replicates, rescale: bool) -> tuple[Evidence, float]:
    """Each gene's evidence, and the log of the ratio of the sides' depths.

    With `rescale`, each sample is put on the scale at which its typical gene is as expected.
    """
    sums, is_first = replicates.sums, replicates.is_first
    seen = np.flatnonzero(sums.wy.any(axis=0))
    rows = replicates._replace(sums=sums.on_genes(seen))
    counts, scales = (rows.sums.mean / sums.poisson).sum(axis=0), np.ones((len(is_first), 1))
    fit = _fit(rows, np.full(len(seen), _FIRST_SPREAD), scales)
    abundant = counts >= max(5 * len(is_first), np.median(counts))
    if rescale and abundant.sum() >= _LEAST_GENES_TO_RESCALE:
        scales = np.exp(np.median(fit.log_errors[abundant], axis=0))[:, None]
        fit = _fit(rows, fit.residuals.spread, scales)
    log_spread = spread.posterior(fit.residuals, counts) @ np.log(spread.SPREADS)
    fit = _fit(rows, np.exp(log_spread), scales)

    chances = spread.posterior(fit.residuals, counts)
    change = fit.log_ratio - centring.typical(fit.log_ratio, fit.variance)
    factor, freedom = spread.as_student(chances, fit.residuals.factors, _deviance(fit, change))
    mean_a, variance = fit.mean_b * np.exp(fit.log_ratio), fit.variance * factor
    variance *= _inflation(change, variance, freedom, fit.share_of_a)
    noises = variance * fit.share_of_a * mean_a, variance * (1 - fit.share_of_a) * fit.mean_b
    found = np.outer(Evidence.of_unseen(), np.ones(sums.wy.shape[1]))
    found[:, seen] = mean_a, fit.mean_b, *noises, freedom
    log_depth = np.log(sums.w_depth / sums.w)
    return Evidence(*found), log_depth[is_first].mean() - log_depth[~is_first].mean()


def _inflation(
    change: np.ndarray, variance: np.ndarray, freedom: np.ndarray, share_of_a: np.ndarray
) -> float:
    """How much more the typical gene differs than its variance allows: genomic control.

    Samples differ in whole programmes of genes. If one happens to follow the groups, hundreds of
    genes err together. It is limited, as the groups may also truly differ in most genes.
    """
    is_clear = variance * np.maximum(share_of_a, 1 - share_of_a) < 0.5
    if is_clear.sum() < _LEAST_GENES_TO_INFLATE:
        return 1.0
    errors = np.abs(change) / np.sqrt(variance) / stdtrit(freedom, 0.75)
    return np.clip((np.median(errors[is_clear]) / _ROOM_FOR_CHANGES) ** 2, 1, _MOST_INFLATION)


def _deviance(fit: _Fit, change: np.ndarray) -> np.ndarray:
    """Of each gene's `change` from none, under the likelihood of `core.fold_changes`."""
    a, b = 1 / (fit.variance * fit.share_of_a), 1 / (fit.variance * (1 - fit.share_of_a))
    return 2 * ((a + b) * np.log((a * np.exp(-change) + b) / (a + b)) + a * change)


def _fit(rows: Replicates, spreads: np.ndarray, scales: np.ndarray) -> _Fit:
    step = max(1, _ENTRIES // rows.columns.size)
    chunks = (slice(start, start + step) for start in range(0, len(spreads), step))
    fits = [_fit_genes(rows, rows.sums.on_genes(genes), spreads[genes], scales) for genes in chunks]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *fits)


def _fit_genes(rows: Replicates, sums: Sums, spreads: np.ndarray, scales: np.ndarray) -> _Fit:
    """A mean's squared coefficient of variation is that of counting, of cells, and of samples."""
    is_first, one_count = rows.is_first[:, None], sums.poisson / scales
    between_cells = (sums.variance_of_mean() - sums.poisson * sums.mean) / sums.per_cell
    squares = ((sums.n - 1) * sums.mean**2).sum(axis=0) + 1e-300
    overdispersion = np.maximum(((sums.n - 1) * between_cells).sum(axis=0) / squares, 0)
    floor = overdispersion * sums.per_cell + spreads

    def of_own_side(values: np.ndarray) -> np.ndarray:
        return np.where(is_first, *((values * side).sum(axis=0) for side in (is_first, ~is_first)))

    y, exposure = sums.mean / scales, of_own_side(1 / one_count)
    y = y + _ADDED_COUNTS / exposure
    mean = of_own_side(y / one_count) / exposure
    for _ in range(_STEPS):
        weights = 1 / (one_count / mean + floor)
        response = np.log(mean) + np.log(np.maximum(y / mean, 3) / 3) + np.minimum(y / mean, 3) - 1
        log_mean, log_ratio, variance = regression.least_squares(
            response, weights, rows.columns, rows.factor
        )
        mean = np.exp(np.clip(log_mean, -60, 60))
    weights = 1 / (one_count / mean + floor)
    total_a, total_b = ((weights * side).sum(axis=0) for side in (is_first, ~is_first))
    # The deviance of a negative binomial with these weights.
    counted, expected, size = y / one_count, mean / one_count, 1 / floor
    deviance = xlogy(counted, y / mean) - (counted + size) * np.log(
        (counted + size) / (expected + size)
    )
    # Rows count by their weight, as those with few counts say little of the spread.
    weight = (weights**2).sum(axis=0) / weights.sum(axis=0)
    n_rows = weights.sum(axis=0) / weight
    deviance = 2 * (weights * deviance).sum(axis=0) / weight
    residuals = spread.Residuals(deviance, n_rows * rows.freedom / len(y), weight, spreads)
    mean_b = (mean / np.exp(is_first * log_ratio)).mean(axis=0)
    share_of_a = total_b / (total_a + total_b)
    return _Fit(log_ratio, variance, mean_b, share_of_a, np.log(y / mean).T, residuals)
