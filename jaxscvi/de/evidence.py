"""From weighed pseudobulks to each group's mean and its uncertainty."""

import numpy as np
from scipy.special import fdtri

from jaxscvi.core import Evidence
from jaxscvi.de.design import Side
from jaxscvi.de.samples import Replicates

# How many cells the model's estimate of the spread is worth.
_BORROWED_CELLS = 10
_LEAST_GENES_TO_CENTRE = 30


def from_cells(first: Side, second: Side) -> Evidence:
    """The evidence when cells are the replicates."""
    (mean_a, noise_a), (mean_b, noise_b) = _mean_and_noise(first), _mean_and_noise(second)
    freedom = min(first.sums.n.sum(), second.sums.n.sum()) - 1 + _BORROWED_CELLS
    return Evidence(mean_a, mean_b, noise_a, noise_b, np.full(len(mean_a), freedom))


def from_samples(first: Side, second: Side, replicates: Replicates) -> Evidence:
    """The evidence when samples are the replicates: never stronger than that of their cells."""
    cells = from_cells(first, second)
    weights, basis = replicates
    sides = ((first, cells.mean_a), (second, cells.mean_b))
    residuals = [_divide(side.sums.mean - mean, np.sqrt(mean)) for side, mean in sides]
    pearson = np.sqrt(weights) * np.vstack(residuals)
    freedom = basis.shape[0] - basis.shape[1]
    spread = ((pearson - basis @ (basis.T @ pearson)) ** 2).sum(axis=0) / freedom
    leverages = np.vstack([first.shares, second.shares]) ** 2 / weights
    leverage_a, leverage_b = map(np.sum, np.split(leverages, [len(first.shares)]))

    # Each gene's spread is pulled towards that of its cells, plus the typical gene's excess.
    mean = (cells.mean_a + cells.mean_b) / 2
    from_cells_alone = (cells.noise_a + cells.noise_b) / (leverage_a + leverage_b)
    abundant = mean >= np.median(mean[mean > 0])
    excess = max(0, np.median((spread - from_cells_alone)[abundant] / mean[abundant]))
    borrowed = from_cells_alone + excess * mean
    worth = _borrowed_samples(spread[abundant] / borrowed[abundant], freedom)
    spread = np.maximum(spread, (freedom * spread + worth * borrowed) / (freedom + worth))
    return cells._replace(
        noise_a=np.maximum(cells.noise_a, spread * leverage_a),
        noise_b=np.maximum(cells.noise_b, spread * leverage_b),
        degrees_of_freedom=np.full(len(mean), freedom + worth),
    )


def _borrowed_samples(ratios: np.ndarray, freedom: int) -> int:
    """How many samples the other genes' spread is worth: from 3, if genes differ widely, to 30.

    It is the F distribution whose upper tail is as long as that of own over borrowed spread.
    Few samples show that tail poorly, so they never borrow more than twice their own worth.
    """
    candidates = np.arange(3, np.clip(2 * freedom, 3, 30) + 1)
    tail = np.quantile(ratios, [0.5, 0.98])
    expected = fdtri(freedom, candidates, 0.98) / fdtri(freedom, candidates, 0.5)
    return int(candidates[np.abs(expected * tail[0] - tail[1]).argmin()])


def centred(evidence: Evidence) -> Evidence:
    """Rescale the groups so that the typical gene is unchanged.

    Shares sum to 1, so without this a few abundant genes that rise would make all others fall.
    """
    mean_a, mean_b, noise_a, noise_b, freedom = evidence
    usable = (mean_a > noise_a) & (mean_b > noise_b)
    if usable.sum() < _LEAST_GENES_TO_CENTRE:
        return evidence
    variance = (noise_a[usable] / mean_a[usable] + noise_b[usable] / mean_b[usable]) + 0.01
    ratios = mean_a[usable] / mean_b[usable]
    ratio = np.quantile(ratios, 0.5, weights=1 / variance, method="inverted_cdf")
    half = np.sqrt(ratio)
    return Evidence(mean_a / half, mean_b * half, noise_a / half, noise_b * half, freedom)


def _mean_and_noise(side: Side) -> tuple[np.ndarray, np.ndarray]:
    """The noise is the larger of what the cells show and what the model expects of such cells."""
    sums, shares = side
    mean = np.maximum((shares * sums.mean).sum(axis=0), 0)
    shown = _divide((shares**2 * sums.variance_of_mean).sum(axis=0), mean)
    first, second = sums.model_mean / sums.w, sums.model_square / sums.w
    square, squared_mean = ((np.abs(shares) * x).sum(axis=0) for x in (second, first**2))
    overdispersion = np.maximum(_divide(square, squared_mean) - 1, 0)
    poisson = (shares**2 * sums.ww_per_depth / sums.w**2).sum()
    per_overdispersion = (shares**2 * sums.ww / sums.w**2).sum()
    return mean, np.maximum(shown, poisson + per_overdispersion * overdispersion * mean)


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)
