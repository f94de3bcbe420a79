"""Putting two groups on one scale. Shares sum to 1, so genes that rise push the others down."""

import numpy as np

from jaxscvi.core import Evidence

LEAST_GENES = 30
_LEAST_SHARE = 0.1  # Of the genes, those that must agree with the totals for these to count.
MOST_GENES_MOVED = (
    "Most genes moved one way. The genes whose counts per cell stayed the same are taken as "
    "unchanged. If the groups differ in depth instead, those are the ones that changed."
)


def typical(log_ratios: np.ndarray, variances: np.ndarray) -> float:
    """The median of `log_ratios`, in which a gene counts by its precision, up to a limit."""
    weights = 1 / (variances + 0.01)
    return np.quantile(log_ratios, 0.5, weights=weights, method="inverted_cdf")


def centred(
    evidence: Evidence, log_depth_ratio: float | None, least_genes: int = LEAST_GENES
) -> tuple[Evidence, str]:
    """Rescale the groups so that the typical gene is unchanged. The text is any caveat.

    That is wrong if most genes moved one way. The cells' totals show it: the other genes then stand
    out as a peak, just where their counts per cell are equal.
    """
    mean_a, mean_b, noise_a, noise_b, freedom = evidence
    usable = (mean_a > noise_a) & (mean_b > noise_b)
    if usable.sum() < least_genes:
        return evidence, ""
    variances = noise_a[usable] / mean_a[usable] + noise_b[usable] / mean_b[usable]
    log_ratios, caveat = np.log(mean_a[usable] / mean_b[usable]), ""
    centre = typical(log_ratios, variances)
    if log_depth_ratio is not None:
        peak = _peak_at(-log_depth_ratio, log_ratios, variances, centre)
        centre, caveat = (centre, "") if peak is None else (peak, MOST_GENES_MOVED)
    half = np.exp(centre / 2)
    return Evidence(mean_a / half, mean_b * half, noise_a / half, noise_b * half, freedom), caveat


def _peak_at(
    place: float, log_ratios: np.ndarray, variances: np.ndarray, centre: float
) -> float | None:
    """The middle of a peak of genes at `place`, if there is one and it is not that at `centre`."""
    n_best = min(len(variances), max(100, int((variances < 0.01).sum())))
    best = variances.argsort()[:n_best]
    log_ratios, variances = log_ratios[best], variances[best]
    reach = max(0.08, 1.2 * np.sqrt(np.median(variances)))
    if not (is_near := np.abs(log_ratios - place) < reach).any():
        return None
    place = typical(log_ratios[is_near], variances[is_near])
    sizes = [(np.abs(log_ratios - place - step * reach) < reach).sum() for step in (-2, 0, 2)]
    flank = max(sizes[0], sizes[2])
    is_clear = sizes[1] >= max(_LEAST_SHARE * n_best, flank + 2 * np.sqrt(sizes[1] + flank))
    return place if is_clear and abs(place - centre) > 2 * reach else None
