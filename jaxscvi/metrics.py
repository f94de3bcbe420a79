"""The measures of Lopez et al. 2018."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike
from scipy import sparse, stats
from scipy.special import expit, logit, ndtr
from sklearn import cluster, metrics, neighbors

from jaxscvi.data.counts import read_counts
from jaxscvi.support.messages import require_between, require_choice, require_whole


class Entries(NamedTuple):
    """Places in a matrix and their original counts, each of shape (entries,)."""

    rows: np.ndarray
    columns: np.ndarray
    counts: np.ndarray


def corrupt(
    adata: AnnData, method: str = "uniform", rate: float = 0.1, seed: int = 0
) -> tuple[AnnData, Entries]:
    """Hide some of the counts in ``adata.X``.

    Parameters
    ----------
    method, rate
        "uniform" picks a share `rate` of the non-zero entries and zeroes nine in ten of those.
        "binomial" picks that share of all entries and keeps each molecule with probability 0.2.

    Returns
    -------
    New data with the same `obs` and `var`, and the entries that were picked.
    """
    require_choice("method", method, ("uniform", "binomial"))
    require_between("rate", rate, 0, 1, "(]")
    counts, rng = read_counts(adata, None), np.random.default_rng(seed)
    n = counts.nnz if method == "uniform" else adata.n_obs * adata.n_vars
    picked = rng.choice(n, max(1, round(rate * n)), replace=False)
    if method == "uniform":
        rows, columns = (axis[picked] for axis in counts.tocoo().coords)
    else:
        rows, columns = np.divmod(picked, adata.n_vars)
    truth = counts[rows, columns]
    if method == "uniform":
        lost = truth * (rng.random(len(truth)) < 0.9)
    else:
        lost = truth - rng.binomial(np.rint(truth).astype(int), 0.2)
    left = counts - sparse.csr_array((lost, (rows, columns)), counts.shape, dtype=np.float32)
    corrupted = AnnData(sparse.csr_matrix(left), adata.obs.copy(), adata.var.copy())
    return corrupted, Entries(rows, columns, truth)


def imputation_error(imputed: ArrayLike, entries: Entries) -> float:
    """The median absolute error of `imputed`, of shape (cells, genes), at the `entries`."""
    found = np.asarray(imputed)[entries.rows, entries.columns]
    return float(np.median(np.abs(found - entries.counts)))


def silhouette(
    embedding: ArrayLike, labels: ArrayLike, n_cells: int | None = 10_000, seed: int = 0
) -> float:
    """The mean silhouette width of `labels` (cells,) in `embedding` (cells, dimensions).

    The mean is over `n_cells` random cells, each measured against every cell. None takes all.
    """
    codes, points = _codes(labels, embedding), np.asarray(embedding)
    sizes, chosen = np.bincount(codes), _sample(len(codes), n_cells, seed)
    if not 1 < len(sizes) < len(codes):
        raise ValueError(f"A silhouette needs 2 to {len(codes) - 1} labels, not {len(sizes)}.")
    points, own = points - points.mean(axis=0), (np.arange(len(chosen)), codes[chosen])
    by_label, starts = points[np.argsort(codes)], np.cumsum(sizes) - sizes
    chunks = metrics.pairwise_distances_chunked(points[chosen], by_label, working_memory=32)
    sums = np.vstack([np.add.reduceat(chunk, starts, axis=1) for chunk in chunks])
    n_mates, means = sizes[codes[chosen]] - 1, sums / sizes
    means[own] = np.inf
    within, between = sums[own] / np.maximum(n_mates, 1), means.min(axis=1)
    widths = (between - within) / np.maximum(within, between).clip(1e-30)
    return float(np.mean(widths * (n_mates > 0)))


def clustering_scores(
    embedding: ArrayLike, labels: ArrayLike, n_starts: int = 200, seed: int = 0
) -> dict[str, float]:
    """The "ari" and "nmi" of k-means on `embedding` (cells, dimensions) against `labels` (cells,).

    k is the number of labels, and NMI is over the geometric mean of the two entropies.
    """
    codes = _codes(labels, embedding)
    k_means = cluster.KMeans(codes.max() + 1, n_init=n_starts, random_state=seed)
    found = k_means.fit_predict(embedding)
    nmi = metrics.normalized_mutual_info_score(codes, found, average_method="geometric")
    return {"ari": float(metrics.adjusted_rand_score(codes, found)), "nmi": float(nmi)}


def batch_mixing_entropy(
    embedding: ArrayLike,
    batches: ArrayLike,
    n_neighbours: int = 50,
    n_cells: int | None = 100,
    seed: int = 0,
) -> float:
    """The entropy of `batches` (cells,) among a cell's neighbours, in nats.

    It is the mean over `n_cells` random cells of `embedding` (cells, dimensions); None takes all.
    """
    codes, points = _codes(batches, embedding), np.asarray(embedding)
    near = _neighbours(points, _sample(len(codes), n_cells, seed), n_neighbours)
    return float(np.mean([stats.entropy(np.bincount(row)) for row in codes[near]]))


def protein_enrichment(
    embedding: ArrayLike,
    proteins: ArrayLike,
    n_neighbours: int = 100,
    n_cells: int | None = 10_000,
    seed: int = 0,
) -> float:
    """How many times more than by chance two cells are neighbours by both RNA and protein.

    Parameters
    ----------
    embedding, proteins
        Shapes (cells, dimensions) and (cells, proteins). The protein counts get a centred log.
    n_cells
        How many random cells to look at the neighbours of. None takes all.
    """
    logged = np.log1p(np.asarray(proteins, float))
    spaces = np.asarray(embedding), logged - logged.mean(axis=1)[:, None]
    if len(spaces[0]) != len(logged):
        raise ValueError(f"There are {len(spaces[0]):,} cells, but proteins of {len(logged):,}.")
    chosen = _sample(len(logged), n_cells, seed)
    both = np.sort(np.hstack([_neighbours(points, chosen, n_neighbours) for points in spaces]))
    n_shared = (np.diff(both) == 0).sum(axis=1).mean()
    return float(n_shared * (len(logged) - 1) / n_neighbours**2)


def de_auroc(scores: ArrayLike, adjusted_p: ArrayLike, alpha: float = 0.05) -> float:
    """How well ``|scores|`` finds the genes with `adjusted_p` under `alpha`. Both are (genes,)."""
    return float(metrics.roc_auc_score(np.asarray(adjusted_p) < alpha, np.abs(scores)))


def idr(first: ArrayLike, second: ArrayLike, n_iterations: int = 200) -> float:
    """The share of genes that two rankings reproduce (Li et al. 2011).

    It fits their copula: a mixture of independent standard normals, and a correlated pair with a
    higher mean. `first` and `second` have shape (genes,), with higher values for stronger genes.
    """
    scores = np.array([first, second], float)
    if not np.isfinite(scores).all():
        raise ValueError("The scores must be finite.")
    quantiles = stats.rankdata(scores, axis=1) / (scores.shape[1] + 1)
    share, mean, spread, correlation = 0.5, 2.0, 1.0, 0.6
    for _ in range(n_iterations):
        grid = np.linspace(min(-5, mean - 5 * spread), max(5, mean + 5 * spread), 2000)
        cdf = share * ndtr((grid - mean) / spread) + (1 - share) * ndtr(grid)
        z = np.interp(quantiles, cdf, grid)
        covariance = spread**2 * np.array([[1, correlation], [correlation, 1]])
        signal = stats.multivariate_normal([mean, mean], covariance).logpdf(z.T)
        weights = expit(logit(share) + signal - stats.norm.logpdf(z).sum(axis=0)) + 1e-12
        share = float(np.clip(weights.mean(), 1e-4, 1 - 1e-4))
        mean = np.average(z.mean(axis=0), weights=weights)
        variance = max(np.average(((z - mean) ** 2).mean(axis=0), weights=weights), 1e-4)
        product = np.average((z - mean).prod(axis=0), weights=weights)
        spread, correlation = np.sqrt(variance), np.clip(product / variance, 0, 0.999)
    return share


def _sample(n_all: int, n_cells: int | None, seed: int) -> np.ndarray:
    if n_cells is not None:
        require_whole("n_cells", n_cells)
    return np.random.default_rng(seed).permutation(n_all)[:n_cells]


def _neighbours(points: np.ndarray, chosen: np.ndarray, n_neighbours: int) -> np.ndarray:
    """The nearest other cells of each `chosen` one: shape (chosen, n_neighbours)."""
    search = neighbors.NearestNeighbors(n_neighbors=n_neighbours + 1, algorithm="brute")
    near = search.fit(points).kneighbors(points[chosen], return_distance=False)
    # Among identical cells, a cell need not come first in its own list.
    itself_last = np.argsort(near == chosen[:, None], kind="stable")
    return np.take_along_axis(near, itself_last, axis=1)[:, :-1]


def _codes(labels: Any, embedding: Any) -> np.ndarray:
    codes = pd.factorize(pd.Series(labels))[0]
    if len(codes) != len(embedding) or (codes < 0).any():
        raise ValueError(
            f"Each of the {len(embedding):,} cells needs a label, but there are {len(codes):,} "
            f"labels, of which {(codes < 0).sum():,} are missing."
        )
    return codes
